"""Reads the text and files of an inbound message from its mrkdwn, blocks and attachments."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from ...domain.content import Attachment, Body
from ...domain.value import Json
from ..markdown.spans import format_url_suffix
from ..support.emoji_names import find_emoji
from ..support.inbound_events import create_remote_attachment
from ..support.inbound_text import format_content, format_forwarded, join_lines
from .dialect import SOFT_HYPHEN, unescape
from .payloads import File, Message, MessageAttachment

_TOKEN = re.compile(r"<([^<>|]+)(?:\|([^<>]*))?>")
_ESCAPED_MARKER = re.compile(rf"{SOFT_HYPHEN}([*_~`]){SOFT_HYPHEN}")
_EMOJI = re.compile(r":([^\s:]+(?:::skin-tone-[2-6])?):")
_INLINE_FORMATS = {
    "user": ("<@{}>", "user_id"),
    "channel": ("<#{}>", "channel_id"),
    "usergroup": ("@{}", "usergroup_id"),
    "broadcast": ("@{}", "range"),
    "color": ("{}", "value"),
    "team": ("{}", "team_id"),
}
"""For each rich text element without a `text`: its format, and the field that fills it."""
_INLINE_CONTAINERS = ("rich_text_section", "rich_text_preformatted", "rich_text_quote")
_CONTENT_FIELDS = (
    *("title", "subtitle", "text", "body", "subtext", "label", "description", "details", "output", "caption"),
    *("fields", "elements", "child_blocks", "tasks", "sources", "accessory", "hero_image"),
    *("title_url", "video_url", "url"),
)
"""The fields in which layout blocks keep text, URLs and other blocks, in display order."""


def read_body(message: Message) -> Body:
    """Return the message's own text, followed by that of its attachments and external files."""
    text = _read_own_text(message)
    # Slack adds a preview for a link in the text. That is the content of the web page, and not the sender's.
    attachments = [item for item in message.attachments if not (text and item.is_link_preview)]
    files = [*message.files, *(file for item in attachments for file in item.files)]
    links = [file.url_private for file in files if file.is_external and (file.url_private or "") not in text]
    text = join_lines(text, *map(_read_attachment, attachments), *links)
    return Body(text, plain=True, attachments=create_attachments(file for file in files if not file.is_external))


def _read_own_text(message: Message) -> str:
    """`text` repeats the rich text blocks, but omits tables, and is only a summary of an app's layout blocks."""
    text = _replace_emoji(decode_mrkdwn(message.text), message.blocks)
    others = [read_block(block) for block in message.blocks if not (text and block.get("type") == "rich_text")]
    others = [other for other in others if other not in text]
    return join_lines(None if any(text in other for other in others) else text, *others)


def has_mention(message: Message, user_id: str) -> bool:
    """A mention in a forwarded message does not count, and neither does typed text that only resembles one."""
    return (
        f"<@{user_id}>" in message.text
        or f"<@{user_id}|" in message.text
        or any(
            element.get("user_id") == user_id
            or (element.get("type") == "mrkdwn" and f"<@{user_id}>" in read_block(element))
            for element in _iter_elements(message.blocks)
        )
    )


def decode_mrkdwn(text: str) -> str:
    """Decode entities and tokens. A user or channel without a name keeps its token, which a reply can reuse."""
    return unescape(_TOKEN.sub(_decode_token, _ESCAPED_MARKER.sub(r"\1", text)))


def create_attachments(files: Iterable[File]) -> tuple[Attachment, ...]:
    return tuple(map(_create_attachment, files))


def read_block(block: Any) -> str:
    """Return the text of any block or element. An unknown type is read by `_CONTENT_FIELDS`."""
    match block:
        case str():
            return block
        case list():
            return join_lines(*map(read_block, block))
        case {"type": "mrkdwn", "text": str(text)}:
            return decode_mrkdwn(text)
        case {"type": "link", "url": str(url)}:
            return _format_link(read_block(block.get("text")), url)
        case {"type": "emoji", "name": str(name)}:
            return find_emoji(_get_emoji_name(block)) or f":{name}:"
        case {"type": "date"}:
            return str(block.get("fallback") or block.get("timestamp", ""))
        case {"type": "image"}:
            return format_content("Image", block.get("alt_text"), block.get("image_url"))
        case {"type": "actions" | "context_actions" | "button"}:
            return ""
        case {"type": str(kind)} if kind in _INLINE_FORMATS:
            template, field = _INLINE_FORMATS[kind]
            return template.format(block.get(field, ""))
        case {"type": kind, "elements": list(elements)} if kind in _INLINE_CONTAINERS:
            return "".join(map(read_block, elements))
        case {"type": "rich_text_list", "elements": list(items)}:
            return join_lines(*(f"• {read_block(item)}" for item in items))
        case {"rows": list(rows)}:
            lines = (" | ".join(map(read_block, row)) for row in rows if isinstance(row, list))
            return join_lines(read_block(block.get("caption")), *lines)
        case dict():
            return join_lines(*(read_block(block.get(name)) for name in _CONTENT_FIELDS)) or str(block.get("value", ""))
    return ""


def _decode_token(token: re.Match[str]) -> str:
    target, label = token[1], token[2] or ""
    if target.startswith("@"):
        return f"<{target}>"
    if target.startswith("#"):
        return f"#{label}" if label else f"<{target}>"
    if target.startswith("!date^"):
        return label or target.split("^")[1]
    if target.startswith("!"):
        return "@" + (label or target[1:].removeprefix("subteam^")).removeprefix("@")
    return _format_link(label, target) if ":" in target else token[0]


def _format_link(label: str, url: str) -> str:
    """Slack links a typed domain or phone number by adding a scheme, which the sender did not write."""
    if url in (f"http://{label}", f"tel:{label}"):
        return label
    return label + format_url_suffix(label, url) if label else url


def _replace_emoji(text: str, blocks: Iterable[Json]) -> str:
    """Replace only the names that `blocks` mark as emoji, so that text such as `a:b:c` is unchanged."""
    names = {_get_emoji_name(element) for element in _iter_elements(blocks) if element.get("type") == "emoji"}
    return _EMOJI.sub(lambda match: (match[1] in names and find_emoji(match[1])) or match[0], text) if names else text


def _get_emoji_name(element: Json) -> str:
    skin_tone = element.get("skin_tone")
    return f"{element.get('name')}::skin-tone-{skin_tone}" if skin_tone else str(element.get("name"))


def _iter_elements(value: object) -> Iterator[Json]:
    """Yield every JSON object in `value`, at any depth."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for child in value if isinstance(value, list | tuple) else ():
        yield from _iter_elements(child)


def _read_attachment(item: MessageAttachment) -> str:
    text = join_lines(
        decode_mrkdwn(item.pretext or ""),
        _format_link(decode_mrkdwn(item.title or ""), item.title_link or ""),
        _read_own_text(Message(text=item.text or "", blocks=item.blocks)),
        *(decode_mrkdwn(": ".join(filter(None, (field.title, str(field.value or ""))))) for field in item.fields),
        item.image_url and format_content("Image", item.image_url),
    )
    if item.is_shared_message:
        text = text or join_lines(*(_read_own_text(shared.message) for shared in item.message_blocks))
        return format_forwarded(text, item.author_name or item.author_id)
    return join_lines(text or decode_mrkdwn(item.fallback or ""), decode_mrkdwn(item.footer or ""))


def _create_attachment(file: File) -> Attachment:
    # `url_private` can redirect to a viewer. A file of another organisation has no URL until `files.info` is called.
    url = file.url_private_download or file.url_private
    reference = {"url": url} if url else {"id": file.id}
    attachment = create_remote_attachment(file.name or file.id, file.mimetype, file.size, reference)
    return replace(attachment, kind="voice") if file.subtype == "slack_audio" else attachment
