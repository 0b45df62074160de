"""The QA platform's log entries other than posted messages."""

from typing import cast

import msgspec

from ...domain.content import Attachment, Command
from ...domain.options import AckPolicy
from ...domain.origin import Origin
from ...domain.value import Json, Value


class Update(Value, frozen=True, tag="update", tag_field="entry"):
    """An event that the platform delivers to accounts."""

    id: str
    chat: str
    sender: str
    kind: str = "message"
    """`message`, `edit`, `reaction` or `action`. Any other kind is unsupported."""
    text: str = ""
    message: str | None = None
    """The id of the message that the update creates or refers to."""
    value: str | None = None
    thread: str | None = None
    reply_to: str | None = None
    bot: bool = False
    attachments: tuple[Attachment, ...] = ()
    album: str | None = None
    origin: Origin | None = None
    to: str | None = None
    """The only account that receives the update. None for all accounts."""
    ack: AckPolicy = "after_record"
    at: float = 0.0

    @property
    def raw(self) -> Json:
        """The JSON form, for `messages.receive` or as a webhook's body."""
        return cast(Json, msgspec.json.decode(msgspec.json.encode(self)))


class Upload(Value, frozen=True, tag="upload", tag_field="entry"):
    id: str
    data: bytes


class Confirmation(Value, frozen=True, tag="confirmation", tag_field="entry"):
    """An account has confirmed the first `count` entries of the feed, which are not delivered to it again."""

    account: str
    count: int


class ReactionChange(Value, frozen=True, tag="reaction", tag_field="entry"):
    """An account has added or removed its reaction."""

    message: str
    account: str
    emoji: str
    is_added: bool


class Toast(Value, frozen=True, tag="toast", tag_field="entry"):
    text: str


class CommandList(Value, frozen=True, tag="commands", tag_field="entry"):
    account: str
    commands: tuple[Command, ...]
