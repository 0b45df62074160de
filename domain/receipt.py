"""Receipts: the platform's confirmations of posted messages."""

from collections.abc import Iterable
from typing import Literal

from .target import Target
from .value import Json, Value

type UnitKind = Literal["text", "media", "voice", "card", "preview", "unknown"]
type ReactionAction = Literal["add_reaction", "remove_reaction"]
type Action = Literal["send", "edit", "delete", "add_reaction", "remove_reaction"]

REACTION_ACTIONS = ("add_reaction", "remove_reaction")


class ReceiptPart(Value, frozen=True):
    """One platform message. The adapter sets the fields up to `raw`, and the engine sets the rest."""

    platform_id: str | None = None
    """None if the platform confirms without an id."""
    thread: str | None = None
    reply_to: str | None = None
    edit_token: str | None = None
    delete_token: str | None = None
    url: str | None = None
    raw: Json | None = None
    kind: UnitKind = "text"
    index: int = 0
    """The index of the unit that produced this part."""
    attempt: int = 1
    action: Action = "send"
    captioned: bool = False
    """True for media whose caption holds the message's text."""
    is_attachment_link: bool = False
    """True for a text that replaces an attachment, which an edit keeps."""
    has_controls: bool = False
    """True for a card or uncaptioned media with buttons or a native payload, which an edit removes. Not for a poll."""

    @property
    def has_body_text(self) -> bool:
        """Whether it shows a part of the message's text, which an edit replaces."""
        return (self.kind == "text" or self.captioned) and not self.is_attachment_link


class Receipt(Value, frozen=True):
    """The platform's confirmation of the message `message_id`, with one part for each platform message."""

    message_id: str
    channel: str
    target: Target
    parts: tuple[ReceiptPart, ...]
    sent_at: float
    visible_to: str | None = None
    """The only user who sees the message, if it is ephemeral."""

    @property
    def platform_ids(self) -> tuple[str, ...]:
        """The ids of the parts that have one."""
        return tuple(part.platform_id for part in self.parts if part.platform_id is not None)

    @property
    def primary(self) -> ReceiptPart:
        """The first part with an id. Its thread, tokens and URL represent the whole message."""
        return next((part for part in self.parts if part.platform_id is not None), self.parts[0])

    @property
    def primary_id(self) -> str | None:
        """The platform id to reply to, if any part has one."""
        return self.primary.platform_id


class Verdict(Value, frozen=True):
    """The result of reconciliation. Return `not_sent` only if the platform guarantees that the unit is absent."""

    outcome: Literal["sent", "not_sent", "unresolved"]
    parts: tuple[ReceiptPart, ...] = ()
    detail: str = ""
    is_final: bool = False
    """For `unresolved`: a further check would have the same result."""
    needs_placeholder: bool = False
    """For `unresolved`: the next check starts at once, and may post a placeholder."""


def get_visible_parts(parts: Iterable[ReceiptPart]) -> list[ReceiptPart]:
    """Return the parts that remain in the chat. `parts` are a message's own, then those of its revisions in order."""
    parts_by_id: dict[str | None, ReceiptPart] = {}
    for part in parts:
        if part.action == "delete":
            parts_by_id.pop(part.platform_id, None)
        elif part.platform_id is not None:
            parts_by_id[part.platform_id] = part
    return list(parts_by_id.values())
