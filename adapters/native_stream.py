"""The `NativeStream` base class, for a platform's own API for streaming a reply."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

from ..domain.receipt import ReceiptPart
from ..domain.target import Target
from .call import Call

type CancelReason = Literal["removed", "interrupted"]


class Frame(NamedTuple):
    """The state that accompanies `call.unit.text`, which is all the markup so far."""

    confirmed_markup: str
    """The markup that the platform last confirmed."""
    progress: str | None
    """A status line, if the channel declares `progress`. Otherwise the line is part of the text."""


class NativeStream(ABC):
    """A platform's own API for streaming a reply. Each method that takes a `Call` may raise `PlatformError`."""

    append_only = False
    """Whether each frame's text must extend the previous one's. No frame then follows one with an unknown outcome."""
    rolls_over = True
    """Whether text beyond the limit starts another stream. If False, the one stream shows the last page."""

    def supports(self, target: Target, thread: str | None) -> bool:
        """Return whether `thread` of `target` can stream. If not, or if `begin` is rejected, previews are edits."""
        return True

    @abstractmethod
    async def begin(self, call: Call, frame: Frame) -> ReceiptPart:
        """Start a stream with `frame` and return its receipt. With no platform id, the final is an ordinary send."""

    @abstractmethod
    async def update(self, call: Call, stream: ReceiptPart, frame: Frame) -> None:
        """Show `call.unit.text` and `frame` in `stream`, the receipt that `begin` returned."""

    async def finalize(self, call: Call, stream: ReceiptPart) -> None:
        """End `stream` with exactly `call.unit` as its content. Must be idempotent, also after the stream ends."""
        raise NotImplementedError

    async def cancel(self, call: Call, stream: ReceiptPart, reason: CancelReason) -> None:  # noqa: B027
        """End `stream` idempotently. Delete its message if `reason` is `removed`, else leave `call.unit.text`."""
