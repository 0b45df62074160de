"""The content of a message."""

import re
from typing import Literal

from .value import Json, Value

type AttachmentKind = Literal["image", "video", "audio", "voice", "file"]

BUTTON_REFERENCE_PREFIX = "sl:"


class Attachment(Value, frozen=True):
    """A file, identified by the `digest` of its stored bytes, by `url`, or by the platform's `reference`."""

    kind: AttachmentKind
    name: str
    content_type: str = "application/octet-stream"
    size: int | None = None
    digest: str | None = None
    url: str | None = None
    reference: Json | None = None


class Button(Value, frozen=True):
    """Opens `url` if that is set. Otherwise a click reports `value`, which defaults to `label`."""

    label: str
    value: str | None = None
    url: str | None = None


type ButtonRows = tuple[tuple[Button, ...], ...]


class Poll(Value, frozen=True):
    """A poll with a `question` and its `options`. With `multiple`, a user can choose several."""

    question: str
    options: tuple[str, ...]
    multiple: bool = False
    anonymous: bool = True


class Reaction(Value, frozen=True):
    """A reaction that the bot adds or removes."""

    emoji: str
    """A Unicode emoji, or a custom emoji in the platform's own syntax."""
    author_id: str | None = None
    """The sender of the message that is reacted to. None if that is the bot or is unknown."""


class Command(Value, frozen=True):
    """A bot command, as it is registered with the platform."""

    name: str
    """Without the leading slash."""
    description: str


class Body(Value, frozen=True):
    """The content of a message. `text` is Markdown unless `plain` is set."""

    text: str = ""
    plain: bool = False
    """The text is literal rather than Markdown."""
    attachments: tuple[Attachment, ...] = ()
    buttons: ButtonRows = ()
    poll: Poll | None = None
    native: Json | None = None
    """Platform-specific fields (a keyboard, a card, a template), passed to the adapter unchanged."""
    silent: bool = False
    """Deliver without a notification sound."""
    mentions: bool = False
    """Allow mass mentions, such as `@everyone`."""
    anchored: bool = False
    """Post a placeholder and edit the text in, so that it appears exactly once on a channel without reconciliation."""
    attach_media_tags: bool = False
    """Attach the URLs in the channel's own media tags, such as QQ's `<qqimg>`. Set by the `attach_images` option."""
    visible_to: str | None = None
    """The id of the only user who may see the message, which is then ephemeral."""


def get_attachment_kind(content_type: str) -> AttachmentKind:
    media_kinds: tuple[AttachmentKind, ...] = ("image", "video", "audio")
    return next((kind for kind in media_kinds if content_type.startswith(f"{kind}/")), "file")


def format_button_reference(message_id: str, index: int) -> str:
    """Return a short substitute for a button value that is too long for the platform. `index` counts across rows."""
    return f"{BUTTON_REFERENCE_PREFIX}{message_id}:{index}"


def parse_button_reference(value: str) -> tuple[str, int] | None:
    match = re.fullmatch(rf"{BUTTON_REFERENCE_PREFIX}([0-9a-f]+):([0-9]{{1,4}})", value)
    return None if match is None else (match[1], int(match[2]))
