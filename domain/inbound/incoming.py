"""The platform-independent form of an inbound event."""

from typing import Literal

from msgspec import field

from ..content import Body
from ..message import Sender
from ..options import AckPolicy, AckReason
from ..origin import Origin
from ..outbound.delivery_reports import Report
from ..target import Target
from ..value import Json, Value

type IncomingKind = Literal["message", "command", "edit", "reaction", "action", "other"]

NO_TARGET = Target("direct", "-")
"""The target of an event that belongs to no chat."""


class Incoming(Value, frozen=True):
    """An inbound event in its platform-independent form, as an adapter parses it."""

    event_id: str
    """The same on every redelivery, and unique within its chat."""
    kind: IncomingKind = "other"
    target: Target = NO_TARGET
    """The target of a reply."""
    sender: Sender | None = None
    body: Body = Body()
    platform_id: str | None = None
    """The id of the message itself, or of the message that was edited, reacted to or whose button was clicked."""
    reply_to: str | None = None
    thread: str | None = None
    """The thread to reply in, if the thread is not a separate conversation."""
    timestamp: float | None = None
    value: str | None = None
    """A command's name, a button's value, or a reaction."""
    arguments: str = ""
    """The text after a command's name."""
    album: str | None = None
    """Shared by the messages of one album, which are handled as one turn."""
    mentioned: bool = False
    """The message mentions the bot's account, or replies to it."""
    own: bool = False
    """The bot's account sent the message."""
    origin: Origin | None = None
    rejection_reason: str | None = field(default=None, name="refusal")
    """The adapter's reason to drop the event, such as a command addressed to another bot."""
    ack: AckPolicy = "after_record"
    ack_reason: AckReason | None = None
    cursor: str | None = None
    """The position to resume from, once this event and all earlier ones are acked."""
    context: Json | None = None
    """Data that the adapter needs to reply, such as a reply token. It is passed back as `Reply.context`."""
    report: Report | None = None
    """For the kind `other`: a delivery report on an outbound message."""
    raw: Json | None = None
    sender_aliases: tuple[str, ...] = ()
    """Other ids of the sender. Each also addresses their direct chat, and counts for allow lists and questions."""
    stable_sender_id: str | None = None
    """The id that every event of the sender has, where `sender.id` varies. Their events then get one `sender.id`."""

    @property
    def sender_ids(self) -> tuple[str, ...]:
        return () if self.sender is None else (self.sender.id, *self.sender_aliases)

    @property
    def chat_ids(self) -> tuple[str, ...]:
        return (self.target.id,) if self.is_group_chat else (self.target.id, *self.sender_aliases)

    @property
    def from_bot(self) -> bool:
        return self.sender is not None and self.sender.is_bot

    @property
    def is_group_chat(self) -> bool:
        return self.target.kind != "direct"

    @property
    def is_album_item(self) -> bool:
        return self.album is not None and self.is_message_or_command

    @property
    def is_message_or_command(self) -> bool:
        return self.kind in ("message", "command")
