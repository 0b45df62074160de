"""Simulates any channel: the real adapter parses, validates and renders, and a simulated platform takes the calls."""

from functools import partial
from inspect import iscoroutinefunction

from msgspec.structs import replace

from ...adapters import Adapter, Call, Frame, NativeStream
from ...adapters.native_stream import CancelReason
from ...adapters.qa import QA, PostedMessage
from ...adapters.support.previews import INTERRUPTED
from ...domain.batch import Unit
from ...domain.content import Attachment
from ...domain.receipt import ReceiptPart, Verdict
from ...domain.target import Target
from .platform import SimulatedPlatform
from .receiver import SimulatedReceiver

_DELEGATED_MEMBERS = (
    "capabilities",
    "options",
    "secrets",
    *(
        name
        for name, member in vars(Adapter).items()
        if not (name.startswith("_") or iscoroutinefunction(member) or isinstance(member, property))
        and name not in ("receiver", "stream")
    ),
    "type",
)
"""Every member of `Adapter` that makes a platform call is async, and none of those is delegated."""


class SimulatedAdapter(QA):
    platform: SimulatedPlatform

    def __init__(self, channel: str, real: Adapter, platform: SimulatedPlatform) -> None:
        super().__init__(platform=platform)
        vars(self).update({name: getattr(real, name) for name in _DELEGATED_MEMBERS})
        self._channel = channel
        self.real = real
        self.receiver = real.receiver and SimulatedReceiver(channel, real.receiver, platform)
        self.stream = None
        if real.stream is not None:
            is_draft = type(real.stream).finalize is NativeStream.finalize
            self.stream = (_DraftStream if is_draft else _MessageStream)(self, real.stream)

    async def edit(self, call: Call, subject: ReceiptPart) -> None:
        unit, previous = call.unit, self.platform.get_message(subject.platform_id)
        text = self._get_visible_text(unit, previous)
        edit = partial(self.platform.change, subject.platform_id, text=text, markup=unit.text, buttons=unit.buttons)
        await self.platform.serve("edit", self._get_chat(call.target), edit)

    async def reconcile(self, call: Call) -> Verdict:
        verdict = await super().reconcile(call)
        return verdict if verdict.outcome == "sent" or self.capabilities.proves_absence else Verdict("unresolved")

    async def show_draft(self, call: Call) -> None:
        draft = replace(await self._build_message(call, None), key=f"{call.message_id}/draft")
        await self.platform.serve("edit", draft.chat, partial(self.platform.show_draft, draft))

    async def _build_message(self, call: Call, attachment: Attachment | None) -> PostedMessage:
        message, unit = await super()._build_message(call, attachment), call.unit
        markup = unit.text if attachment is unit.attachment else ""
        return replace(message, text=self._get_visible_text(unit, None), markup=markup, native=unit.native)

    def _get_visible_text(self, unit: Unit, previous: PostedMessage | None) -> str:
        # A recovered preview is edited from its stored markup, without its plain text.
        if unit.plain is None and previous is not None and previous.markup is not None:
            if unit.text == previous.markup:
                return previous.text
            if unit.text == self.append_interrupted_marker(previous.markup):
                return f"{previous.text}\n{INTERRUPTED}"
        return unit.text if unit.plain is None else unit.plain

    def _get_chat(self, target: Target) -> str:
        return self.platform.format_address(self._channel, target)

    def _check_length(self, unit: Unit) -> None:
        """The real renderer has applied the limit, which not every platform measures on the markup."""


class _SimulatedStream(NativeStream):
    def __init__(self, adapter: SimulatedAdapter, real: NativeStream) -> None:
        self.append_only, self.rolls_over = real.append_only, real.rolls_over
        self._adapter, self._real = adapter, real

    def supports(self, target: Target, thread: str | None) -> bool:
        return self._real.supports(target, thread)


class _DraftStream(_SimulatedStream):
    """For a real stream without `finalize`: its preview has no message id, and the final is an ordinary send."""

    async def begin(self, call: Call, frame: Frame) -> ReceiptPart:
        await self._adapter.show_draft(call)
        return ReceiptPart()

    async def update(self, call: Call, stream: ReceiptPart, frame: Frame) -> None:
        await self._adapter.show_draft(call)


class _MessageStream(_SimulatedStream):
    async def begin(self, call: Call, frame: Frame) -> ReceiptPart:
        posted = await self._adapter.send(call)
        assert isinstance(posted, ReceiptPart)
        return posted

    async def update(self, call: Call, stream: ReceiptPart, frame: Frame) -> None:
        await self._adapter.edit(call, stream)

    async def finalize(self, call: Call, stream: ReceiptPart) -> None:
        await self._adapter.edit(call, stream)

    async def cancel(self, call: Call, stream: ReceiptPart, reason: CancelReason) -> None:
        await (self._adapter.delete if reason == "removed" else self._adapter.edit)(call, stream)
