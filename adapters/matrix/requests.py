"""Builds the content of room events."""

import re

import msgspec

from ...domain.content import Attachment, AttachmentKind
from ...domain.receipt import ReceiptPart
from ...domain.value import Json
from ..call import Call
from .dialect import hide_spoilers, list_mentioned_users, strip_html
from .targets import USER_ID

MARKER = "org.sendledger.key"
ORIGIN = "org.sendledger.origin"
VOICE = "org.matrix.msc3245.voice"
RELATION = "m.relates_to"

TEXT_BYTES = 10_000
"""An event has at most 65,536 bytes. It has two copies of the text, JSON can double each, and encryption adds 1/3."""
MEDIA_TYPES: dict[AttachmentKind, str] = {
    "image": "m.image",
    "video": "m.video",
    "audio": "m.audio",
    "voice": "m.audio",
    "file": "m.file",
}

_EDIT_FALLBACK_LENGTH = 300
_ROOM_MENTION = re.compile(r"(?<!\w)@room(?![\w-]|[:.]\w)")


def build_message(call: Call, file: Json | None, *, notices: bool) -> Json:
    content = _build_content(call, file, notices)
    reply, relation = call.reply, {}
    if call.thread:
        # The reply is the fallback for clients without threads.
        relation = {"rel_type": "m.thread", "event_id": call.thread, "is_falling_back": reply is None}
    if parent := (reply.reply_to if reply else call.thread):
        content[RELATION] = relation | {"m.in_reply_to": {"event_id": parent}}
    return content


def build_replacement(call: Call, subject: ReceiptPart, *, notices: bool) -> Json:
    new_content = _build_content(call, subject.raw, notices)
    text = new_content["body"]
    return {
        # The fallback for clients without edits. It is truncated so that a long edit fits in one event.
        "msgtype": "m.notice" if new_content["msgtype"] == "m.notice" else "m.text",
        "body": f"* {text[:_EDIT_FALLBACK_LENGTH]}{'…' * (len(text) > _EDIT_FALLBACK_LENGTH)}",
        "m.mentions": {},
        "m.new_content": new_content,
        RELATION: {"rel_type": "m.replace", "event_id": subject.platform_id},
        **_build_markers(call),
    }


def build_file_info(attachment: Attachment, size: int) -> Json:
    info = {"mimetype": attachment.content_type, "size": size}
    content = {"msgtype": MEDIA_TYPES[attachment.kind], "filename": attachment.name or attachment.kind, "info": info}
    return content | ({VOICE: {}} if attachment.kind == "voice" else {})


def _build_content(call: Call, file: Json | None, notices: bool) -> Json:
    markup = call.unit.text
    text = call.unit.plain or strip_html(markup)
    is_notice = notices or call.intent.body.silent or (call.origin is not None and call.origin.source == "gateway")
    body = hide_spoilers(markup) or text  # Notifications display `body`.
    content: Json = {"msgtype": "m.notice" if is_notice else "m.text", "body": body}
    if file is not None:
        content |= file | {"body": body or file["filename"]}
    if text != markup:
        content |= {"format": "org.matrix.custom.html", "formatted_body": markup}
    # Even an empty `m.mentions` disables the server's text-based push rules for mentions.
    mentions = {} if call.is_preview else _build_mentions(markup, text if call.intent.body.mentions else "")
    return content | {"m.mentions": mentions} | _build_markers(call)


def _build_markers(call: Call) -> Json:
    return {MARKER: call.key} | ({ORIGIN: msgspec.to_builtins(call.origin)} if call.origin else {})


def _build_mentions(markup: str, text: str) -> Json:
    """Notify the users that `markup` links to, and the user ids and `@room` in `text`."""
    users = list(dict.fromkeys([*list_mentioned_users(markup), *USER_ID.findall(text)]))
    return ({"user_ids": users} if users else {}) | ({"room": True} if _ROOM_MENTION.search(text) else {})
