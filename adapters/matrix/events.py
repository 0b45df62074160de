"""Translates room events into incoming events."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from ...domain.content import Attachment, Body
from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.origin import Origin
from ...domain.target import Target
from ...domain.value import Json
from ..support.inbound_events import parse_command
from ..support.inbound_text import format_action, format_location, format_poll, format_sticker, join_lines
from .dialect import list_labelled_urls, list_mentioned_users, parse_user_link
from .requests import MARKER, MEDIA_TYPES, ORIGIN, RELATION, VOICE
from .targets import USER_ID

POLL_TYPES = ("m.poll.start", "org.matrix.msc3381.poll.start")

_GEO_URI = re.compile(r"geo:(-?[\d.]+),(-?[\d.]+)")
_HTML_QUOTED_PARENT = re.compile(r"\A<mx-reply>.*</mx-reply>", re.DOTALL)
_MARKDOWN_LINK = re.compile(r"\[([^\[\]]*)\]\(([^\s()\[]*)\)")
_QUOTED_PARENT = re.compile(r"\A> (?:\* )?<@.*\n(?:>.*\n)*\n?")
_VERIFICATION_REQUEST = "m.key.verification.request"
_KIND_BY_MSGTYPE = {msgtype: kind for kind, msgtype in MEDIA_TYPES.items() if kind != "voice"}


class RoomContext(NamedTuple):
    """Data about an event that requires further requests to the homeserver."""

    members: Mapping[str, str | None] = {}
    """Display names, by user id."""
    parent: Json | None = None
    """The event that it edits, reacts to or replies to."""


class _InReplyTo(Struct, frozen=True):
    event_id: str | None = None


class Relation(Struct, frozen=True):
    rel_type: str | None = None
    event_id: str | None = None
    key: str | None = None
    is_falling_back: bool = False
    in_reply_to: _InReplyTo = field(name="m.in_reply_to", default=_InReplyTo())

    @property
    def thread(self) -> str | None:
        return self.event_id if self.rel_type == "m.thread" else None

    @property
    def reply_to(self) -> str | None:
        return None if self.thread and self.is_falling_back else self.in_reply_to.event_id

    @property
    def target_id(self) -> str | None:
        return self.event_id if self.rel_type in ("m.replace", "m.annotation") else None


class _Info(Struct, frozen=True):
    mimetype: str | None = None
    size: int | None = None


class _Mentions(Struct, frozen=True):
    user_ids: tuple[str, ...] = ()


class _Message(Struct):
    body: str
    msgtype: str = "m.image"  # A sticker has none.
    formatted_body: str | None = None
    geo_uri: str | None = None
    itemtypes: tuple[Json, ...] = ()
    """The files of a gallery (MSC4274)."""
    filename: str | None = None
    url: str | None = None
    file: Json | None = None
    info: _Info | None = None
    voice: Json | None = field(name=VOICE, default=None)
    mentions: _Mentions = field(name="m.mentions", default=_Mentions())


class _Event(Struct):
    event_id: str
    room_id: str
    sender: str
    type: str
    origin_server_ts: int
    content: Json


def parse_relation(event: Json | None) -> Relation:
    try:
        return msgspec.convert((event or {}).get("content", {}).get(RELATION, {}), Relation)
    except msgspec.ValidationError, UnicodeError:
        return Relation()


def translate(raw: Json, user_id: str, context: RoomContext) -> Incoming:
    """Raises `ValueError` if `raw` is not a room event. An event with malformed content has the kind `other`."""
    event = msgspec.convert(raw, _Event)
    content, relation = event.content, parse_relation(raw)
    thread = (parse_relation(context.parent) if relation.target_id else relation).thread
    is_direct = len(context.members) == 2
    # Matrix has no bot flag. Bots use `m.notice` by convention, and a marker identifies another sendledger.
    is_bot = content.get("msgtype") in ("m.notice", "m.server_notice") or MARKER in content
    incoming = Incoming(
        event.event_id,
        target=Target("direct" if is_direct else "thread" if thread else "group", event.room_id, thread=thread),
        sender=Sender(event.sender, context.members.get(event.sender), event.sender, is_bot),
        platform_id=relation.target_id or event.event_id,
        timestamp=event.origin_server_ts / 1000,
        own=event.sender == user_id,
        origin=_parse_origin(content),
        raw=raw,
    )
    if event.type == "m.reaction" and relation.key is not None:
        return replace(incoming, kind="reaction", value=relation.key)
    if event.type in ("m.room.message", "m.sticker", *POLL_TYPES) and content.get("msgtype") != _VERIFICATION_REQUEST:
        with suppress(msgspec.ValidationError, UnicodeError):
            return _translate_message(incoming, event, relation, user_id, context)
    return incoming


def _translate_message(
    incoming: Incoming, event: _Event, relation: Relation, user_id: str, context: RoomContext
) -> Incoming:
    is_edit, parent_sender = relation.rel_type == "m.replace", (context.parent or {}).get("sender")
    content = event.content.get("m.new_content") if is_edit else event.content
    message = msgspec.convert(_convert_poll(content) if event.type in POLL_TYPES else content, _Message)
    if relation.reply_to:
        message.body = _QUOTED_PARENT.sub("", message.body)
    markup = _HTML_QUOTED_PARENT.sub("", message.formatted_body or "")
    attachments = _create_attachments(message)
    text = _format_text(message, markup, event, context.members.get(event.sender) or event.sender)
    is_mentioned = user_id in (*message.mentions.user_ids, *list_mentioned_users(markup)) or (
        user_id in text and user_id in USER_ID.findall(text)
    )
    incoming = replace(incoming, body=Body(text, plain=True, attachments=attachments), mentioned=is_mentioned)
    if is_edit:
        # The server does not check that an edit is from the original sender.
        rejection_reason = (
            None if parent_sender == event.sender else "the edit is not known to be from the original's sender"
        )
        return replace(incoming, kind="edit", rejection_reason=rejection_reason)
    is_mentioned = is_mentioned or parent_sender == user_id
    incoming = replace(incoming, kind="message", reply_to=relation.reply_to, mentioned=is_mentioned)
    # A client writes a mention as the user's id or display name, and adds a colon at the start of a message.
    name = next((name for name in (user_id, context.members.get(user_id)) if name and text.startswith(name)), None)
    return parse_command(incoming, name, ":") if name and is_mentioned else parse_command(incoming)


def _format_text(message: _Message, markup: str, event: _Event, sender_name: str) -> str:
    if event.type == "m.sticker":
        return format_sticker(message.body)
    if message.msgtype == "m.location" and (position := _GEO_URI.match(message.geo_uri or "")):
        return format_location(position[1], position[2], None if position[0] in message.body else message.body)
    if _has_file(message) and message.filename in (None, message.body):
        return ""
    text = _MARKDOWN_LINK.sub(lambda link: link[1] if parse_user_link(link[2]) else link[0], message.body)
    # The plain body can have only a link's label.
    urls = [url for url in dict.fromkeys(list_labelled_urls(markup)) if url not in text and not parse_user_link(url)]
    return join_lines(format_action(sender_name, text) if message.msgtype == "m.emote" else text, *urls)


def _convert_poll(content: object) -> Json | None:
    """Return the content of a text message that describes the poll in `content`, or None if it is malformed."""
    match content:
        case {"m.poll": poll} | {"org.matrix.msc3381.poll.start": poll}:
            match poll:
                case {"question": question, "answers": list(answers)}:
                    return {"msgtype": "m.text", "body": format_poll(_get_label(question), map(_get_label, answers))}
    return None


def _get_label(block: object) -> str:
    match block:
        case {"org.matrix.msc1767.text": str(text)} | {"m.text": [*_, {"body": str(text)}]}:
            return text
    return ""


def _has_file(message: _Message) -> bool:
    return message.msgtype in _KIND_BY_MSGTYPE and bool(message.file or message.url)


def _create_attachments(message: _Message) -> tuple[Attachment, ...]:
    items = [msgspec.convert(item | {"msgtype": item.get("itemtype")}, _Message) for item in message.itemtypes]
    return tuple(_create_attachment(item) for item in (message, *items) if _has_file(item))


def _create_attachment(message: _Message) -> Attachment:
    kind = "voice" if message.voice is not None else _KIND_BY_MSGTYPE[message.msgtype]
    info, reference = message.info or _Info(), {"file": message.file} if message.file else {"url": message.url}
    name, content_type = message.filename or message.body, info.mimetype or "application/octet-stream"
    return Attachment(kind, name, content_type, info.size, reference=reference)


def _parse_origin(content: Json) -> Origin | None:
    try:
        return msgspec.convert(content[ORIGIN], Origin) if ORIGIN in content else None
    except msgspec.ValidationError, UnicodeError:
        return None
