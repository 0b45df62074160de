"""The keyword arguments of each sending method. A method's type is also what it accepts at run time."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Required, TypedDict, cast

from ..domain.batch import Atomicity
from ..domain.content import Button, Poll
from ..domain.errors import InvalidMessage
from ..domain.origin import Origin
from ..domain.relation import Broadcast, Relation
from ..domain.settings import format_suggestion
from ..domain.value import Json
from .attachments import Attachable

type Buttons = Sequence[Button | str | Sequence[Button | str]]
"""One row of buttons, or a list of rows. A string is a button's label and value."""


class TextOptions(TypedDict, total=False):
    """The options that every sending and editing method accepts."""

    plain: bool
    """The text is literal rather than Markdown."""
    buttons: Buttons
    """The buttons below the text."""
    native: Json | None
    """Platform-specific fields, which are passed to the adapter unchanged."""
    silent: bool
    """Post without a notification sound. For an edit, this applies to the parts that it adds."""
    mentions: bool
    """Allow mass mentions, such as `@everyone`."""
    tags: Iterable[str]
    """Labels to search by."""
    expire_after: float | timedelta | None
    """How long the message may wait once it is due, as seconds or a `timedelta`. Defaults to the channel's option."""
    atomicity: Atomicity
    """Whether a rejected part ends the message (the default), or is skipped."""


class PostOptions(TextOptions, total=False):
    """The options of every method that posts a new message, in addition to `TextOptions`."""

    attachments: Iterable[Attachable]
    """Each is a `File`, a `Path` or a URL."""
    attach_images: bool
    """Convert the text's Markdown images to attachments."""
    poll: Poll | None
    """A poll to post."""
    anchored: bool
    """Post a placeholder and edit the text in, so that it appears exactly once on a channel without reconciliation."""
    origin: Origin | None
    """Marks operational output, as `gateway_failure` does."""


class LiveReplyOptions(PostOptions, total=False):
    """The options of `InboundMessage.live`, and of `reply` with a stream, in addition to `PostOptions`."""

    reply_to: str | None
    """The platform id of the message that this one is displayed as a reply to."""
    visible_to: str | None
    """The id of the only user who may see the message."""


class ReplyOptions(LiveReplyOptions, total=False):
    """The options of `InboundMessage.reply` with a string, and of a `Turn`, in addition to `LiveReplyOptions`."""

    send_at: datetime | timedelta | None
    """When the reply is due: a `datetime` with a time zone, or a delay."""


class LiveOptions(LiveReplyOptions, total=False):
    """The options of `Messages.live`, in addition to `LiveReplyOptions`."""

    key: str | None
    """The idempotency key, which is scoped to the address."""
    relation: Relation | None
    """The message's cause. It excludes `reply_to`."""


class SendOptions(LiveOptions, total=False):
    """The options of `Messages.send`, `enqueue`, `draft` and `send_context`, in addition to `LiveOptions`."""

    send_at: datetime | timedelta | None
    """When the message is due: a `datetime` with a time zone, or a delay."""


class FinalOptions(PostOptions, total=False):
    """The options of `LiveMessage.finish`, in addition to `PostOptions`. They override those it was opened with."""

    reply_to: str | None
    """Another message to reply to. The final is then a new message."""
    relation: Relation | None
    """Another relation, with the same cause. The final is then a new message."""


class BroadcastOptions(PostOptions, total=False):
    """The options of `Messages.broadcast`, in addition to `PostOptions`."""

    key: Required[str]
    """Identifies the broadcast. The same key resumes it."""
    relation: Broadcast | None
    """Gives the broadcast's reason."""
    send_at: datetime | timedelta | None
    """When the messages are due: a `datetime` with a time zone, or a delay."""


class ClickEditOptions(TextOptions, total=False):
    """The options of `InboundMessage.edit_message`, in addition to `TextOptions`."""

    send_at: datetime | timedelta | None
    """When the edit is due: a `datetime` with a time zone, or a delay."""


class EditOptions(ClickEditOptions, total=False):
    """The options of `Messages.edit` and `enqueue_edit`, in addition to `ClickEditOptions`."""

    key: str | None
    """The idempotency key of the edit itself."""
    relation: Relation | None
    """The edit's own relation, which selects its priority and its `on_unknown` policy."""
    origin: Origin | None
    """Marks the parts that the edit adds as operational output."""


SEND_OPTION_NAMES = frozenset(SendOptions.__annotations__)


def check_options(method: str, options: Mapping[str, object], options_type: type) -> SendOptions:
    """Return `options` as those of a send. Raises `InvalidMessage` for a name that `options_type` lacks."""
    for name in options:
        if name not in (accepted_names := options_type.__annotations__):
            if name not in SEND_OPTION_NAMES:
                raise InvalidMessage(f"unknown option {name!r}: {format_suggestion(name, accepted_names)}")
            choices = ", ".join(sorted(accepted_names))
            raise InvalidMessage(f"{method} does not accept the option {name!r}: its options are {choices}")
    return cast(SendOptions, options)
