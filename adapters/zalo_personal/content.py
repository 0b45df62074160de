"""Extracts the text and the files of a Zalo Web message, whose content has a different shape for each type."""

from mimetypes import guess_file_type

import msgspec

from ...domain.content import Body
from ...domain.value import Json
from ..support.inbound_events import create_remote_attachment
from ..support.inbound_text import format_contact, format_location, format_poll, format_sticker, join_lines

_MIME_TYPES = {
    "chat.photo": "image/jpeg",
    "chat.doodle": "image/jpeg",
    "chat.gif": "image/gif",
    "chat.video.msg": "video/mp4",
    "chat.voice": "audio/aac",
}
# The spelling is Zalo's.
_CONTACT_ACTIONS = ("recommened.user", "recommened.vip")
_CALL_ACTIONS = ("recommened.misscall", "recommened.calltime")


def extract_body(message_id: str, message_type: str, content: str | Json) -> Body:
    """Return an empty body for content that the sender did not write, such as the record of a call."""
    if isinstance(content, str):
        return Body(content, plain=True)
    title, href = str(content.get("title") or ""), str(content.get("href") or "")
    if href and message_type == "share.file":
        name, content_type, caption = title, guess_file_type(title)[0], ""
    elif href and message_type in _MIME_TYPES:
        name, content_type, caption = message_id, _MIME_TYPES[message_type], title
    else:
        return Body(_format_text(message_type, content, title, href), plain=True)
    return Body(caption, plain=True, attachments=(create_remote_attachment(name, content_type, None, {"href": href}),))


def find_album_id(content: str | Json) -> str | None:
    params = {} if isinstance(content, str) else _parse_object(content.get("params"))
    return str(id) if params.get("is_group_layout") and (id := params.get("group_layout_id")) else None


def _format_text(message_type: str, content: Json, title: str, href: str) -> str:
    description, params = str(content.get("description") or ""), _parse_object(content.get("params"))
    if message_type == "chat.sticker":
        return format_sticker()
    if message_type == "chat.location.new":
        return format_location(params.get("latitude"), params.get("longitude"), title, description)
    if message_type == "group.poll":
        return format_poll(str(params.get("question") or title), ())
    if content.get("action") in _CONTACT_ACTIONS:
        return format_contact(title, [str(_parse_object(description).get("phone") or "")])
    if content.get("action") in _CALL_ACTIONS:
        return ""
    return join_lines(title, None if href in title else href) or description


def _parse_object(encoded: object) -> Json:
    """Return the JSON object in the string `encoded`, or an empty one for any other value."""
    try:
        return msgspec.json.decode(str(encoded), type=Json)
    except ValueError:
        return {}
