"""The text and the files of an inbound message, for each `msg_type`."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ...domain.content import Attachment, AttachmentKind
from ...domain.value import Json
from ..support.inbound_text import (
    format_contact,
    format_content,
    format_forwarded,
    format_location,
    format_poll,
    format_sticker,
    join_lines,
)
from .reactions import format_emoji

Id = Annotated[str, Meta(pattern=r"\A[\w-]{1,128}\Z")]  # Restricted because ids are used in request paths.

FORWARD_TYPE = "merge_forward"
_ATTACHMENT_KINDS: dict[str, AttachmentKind] = {"file": "file", "audio": "voice", "media": "video"}
_RICH_TEXT_TYPES = ("text", "post", "image", *_ATTACHMENT_KINDS)
_CARD_TEXT_FIELDS = frozenset({"title", "text", "content", "placeholder", "href", "url", "default_url"})
_CARD_SKIPPED_FIELDS = frozenset({"config", "value", "confirm"})


class _Node(Struct):
    text: str = ""
    href: str = ""
    user_id: str = ""
    emoji_type: str = ""
    image_key: Id | None = None
    file_key: Id | None = None

    @property
    def display_text(self) -> str:
        if self.text and self.href and self.text != self.href:
            return f"{self.text} ({self.href})"
        return self.text or self.href or self.user_id or (self.emoji_type and format_emoji(self.emoji_type))


class _RichText(_Node):
    title: str | None = None
    content: list[list[_Node]] = []
    file_name: str = ""


class _ForwardedBody(Struct, frozen=True):
    content: str = ""


class _ForwardedSender(Struct, frozen=True):
    id: str = ""
    sender_name: str = ""


class _ForwardedMention(Struct):
    key: str
    name: str = ""


class ForwardedItem(Struct):
    message_id: str
    msg_type: str
    upper_message_id: str | None = None
    body: _ForwardedBody = _ForwardedBody()
    sender: _ForwardedSender = _ForwardedSender()
    mentions: list[_ForwardedMention] | None = None


def _format_rich_text(content: Json) -> str:
    rich_text = msgspec.convert(content, _RichText)
    lines = ["".join(node.display_text for node in line) for line in rich_text.content]
    return "\n".join([rich_text.title or rich_text.text, *lines])


def _iter_card_texts(value: Any, field_name: str = "") -> Iterator[str]:
    """A card's elements vary with its schema version, so this selects fields by name at any depth."""
    if isinstance(value, str) and field_name in _CARD_TEXT_FIELDS:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _iter_card_texts(item, field_name)
    elif isinstance(value, dict):
        for name, item in value.items():
            if name not in _CARD_SKIPPED_FIELDS:
                yield from _iter_card_texts(item, name)


def _format_task(content: Json) -> str:
    summary = content.get("summary")
    return format_content("Task", _format_rich_text(summary).strip() if isinstance(summary, dict) else summary)


def _create_formatter(label: str, field_name: str) -> Callable[[Json], str]:
    return lambda content: format_content(label, content.get(field_name))


_FORMATTERS: dict[str, Callable[[Json], str]] = {
    **dict.fromkeys(_RICH_TEXT_TYPES, _format_rich_text),
    **dict.fromkeys(("calendar", "general_calendar", "share_calendar_event"), _create_formatter("Event", "summary")),
    "interactive": lambda content: join_lines(*_iter_card_texts(content)) or format_content("Card"),
    "location": lambda content: format_location(content.get("latitude"), content.get("longitude"), content.get("name")),
    "sticker": lambda _: format_sticker(),
    "share_user": lambda content: format_contact(content.get("user_id")),
    "share_chat": _create_formatter("Chat", "chat_id"),
    "folder": _create_formatter("Folder", "file_name"),
    "hongbao": _create_formatter("Red packet", "text"),
    "video_chat": _create_formatter("Video call", "topic"),
    "vote": lambda content: format_poll(content.get("topic", ""), content.get("options") or ()),
    "todo": _format_task,
}


def format_text(message_type: str, content: str, mention_texts: Mapping[str, str]) -> str | None:
    """Return None for an ignored `message_type`. `mention_texts` replace the keys of mentions."""
    if (formatter := _FORMATTERS.get(message_type)) is None:
        return None
    text = formatter(msgspec.json.decode(content, type=dict))
    return re.sub(r"@_(?:user_\d+|all\b)", lambda key: mention_texts.get(key[0], key[0].replace("_all", "all")), text)


def format_bundle(message_id: str, items: Sequence[ForwardedItem]) -> str:
    """Return the text of the forwarded messages in `items`, which include those of nested bundles."""
    children: defaultdict[str | None, list[ForwardedItem]] = defaultdict(list)
    for item in items:
        children[item.upper_message_id].append(item)

    def iter_texts(parent_id: str) -> Iterator[str]:
        for item in children.pop(parent_id, ()):
            if item.msg_type == FORWARD_TYPE:
                yield from iter_texts(item.message_id)
            else:
                yield format_forwarded(_format_item(item), item.sender.sender_name or item.sender.id)

    return join_lines(*iter_texts(message_id)) or format_forwarded("")


def list_attachments(message_id: str, message_type: str, content: str) -> tuple[Attachment, ...]:
    if message_type not in _RICH_TEXT_TYPES:
        return ()
    rich_text = msgspec.json.decode(content, type=_RichText)
    # The only files in a rich-text post are videos. The `image_key` of a video is its cover.
    kind, reference = _ATTACHMENT_KINDS.get(message_type, "video"), {"message": message_id}
    return tuple(
        Attachment(kind if node.file_key else "image", rich_text.file_name or key, reference=reference | {"key": key})
        for node in (rich_text, *(node for line in rich_text.content for node in line))
        if (key := node.file_key or node.image_key)
    )


def _format_item(item: ForwardedItem) -> str:
    """The files of a forwarded message cannot be downloaded, so only their names are given."""
    mention_texts = {mention.key: f"@{mention.name}" for mention in item.mentions or ()}
    try:
        text = format_text(item.msg_type, item.body.content, mention_texts) or ""
        files = list_attachments(item.message_id, item.msg_type, item.body.content)
    except ValueError:  # The content of a recalled message is not JSON.
        return item.body.content
    return join_lines(text.strip(), *(format_content(file.kind.title(), file.name) for file in files))
