"""Rendered units: the platform calls of one send, fixed before the first attempt."""

from typing import Literal

from msgspec import field

from .content import Attachment, ButtonRows, Poll
from .receipt import Action, ReceiptPart, UnitKind
from .value import Json, Value

type Atomicity = Literal["all_or_retry_remaining", "best_effort_parts"]
type Substituted = Literal["attachment", "buttons"]


class Unit(Value, frozen=True):
    """The payload of one platform call."""

    kind: UnitKind = "text"
    text: str = ""
    """The text in the channel's markup. For media, this is the caption."""
    plain: str | None = None
    """`text` without markup, for a fallback. None if it equals `text`."""
    attachment: Attachment | None = None
    buttons: ButtonRows = ()
    poll: Poll | None = None
    native: Json | None = None
    action: Action = "send"
    target_part: ReceiptPart | None = field(default=None, name="subject")
    """The platform message to edit or delete."""
    index: int = 0
    required: bool = True
    fallback: bool = False
    """This unit replaces one that the platform rejected, and is not simplified again."""
    split_count: int = 0
    """How many times a rejected unit was split to produce this one."""
    is_idempotent: bool = field(default=False, name="repeatable")
    """The call is safe to make twice, even concurrently: it posts a placeholder, or is a message's last edit."""
    prepared: Json | None = None
    """The result of the adapter's `prepare` step."""
    album: tuple[Attachment, ...] = ()
    """The attachments that the same call posts after `attachment`."""
    substitute_for: Substituted | None = None
    """What `text` replaces, as links or labels, if it is not the message's own text."""
    is_restored: bool = False
    """It belongs to a restored live message, whose lost batch may have used this index for another payload."""

    @property
    def attachments(self) -> tuple[Attachment, ...]:
        return () if self.attachment is None else (self.attachment, *self.album)


class Batch(Value, frozen=True):
    """The rendered form of a message: one unit for each platform call."""

    key: str
    units: tuple[Unit, ...]
    atomicity: Atomicity = "all_or_retry_remaining"


def get_unit_key(message_id: str, unit: Unit) -> str:
    """Return the idempotency key of `unit`: the same on every attempt, and shared with no other payload."""
    split_suffix = f"-{unit.split_count}" if unit.split_count else ""
    return f"{message_id}-{unit.index}{'f' if unit.fallback else ''}{split_suffix}{'r' if unit.is_restored else ''}"
