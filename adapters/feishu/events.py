"""Translation of Feishu events to `Incoming`."""

from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from ...domain.content import Body
from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.target import Target
from ...domain.value import Json
from ..receiver import build_unsupported, find_id
from ..support.inbound_events import parse_command
from . import content
from .buttons import ButtonValue
from .content import ForwardedItem, Id
from .reactions import format_emoji

MESSAGE_EVENT_TYPE = "im.message.receive_v1"
COMMENT_EVENT_TYPE = "drive.notice.comment_add_v1"
REACTION_EVENT_TYPES = ("im.message.reaction.created_v1", "im.message.reaction.deleted_v1")
_ACTION_EVENT_TYPE = "card.action.trigger"
_INPUT_FIELDS = ("form_value", "input_value", "option", "options")


class Header(Struct):
    event_id: str
    event_type: str


class Envelope(Struct):
    header: Header
    event: Json
    # The receiver fetches and adds these fields, because the events omit them.
    comment_text: str | None = None
    forwarded_items: tuple[ForwardedItem, ...] = ()
    reaction_target: Target | None = None


class _UserId(Struct):
    open_id: str = ""
    union_id: str | None = None

    @property
    def aliases(self) -> tuple[str, ...]:
        """The ids by which an address can name the user's direct chat, whose events have an `oc_` id."""
        return tuple(filter(None, (self.open_id, self.union_id)))


class _EventSender(Struct):
    sender_id: _UserId
    sender_type: str


class _Mention(Struct):
    key: str
    id: _UserId
    name: str = ""


class _Message(Struct):
    message_id: Id
    chat_id: Annotated[Id, Meta(min_length=4)]
    chat_type: str
    message_type: str
    content: str
    create_time: Annotated[str, Meta(pattern=r"\A[0-9]{1,13}\Z")]
    root_id: str | None = None
    parent_id: str | None = None
    thread_id: str | None = None
    mentions: list[_Mention] | None = None


class MessageEvent(Struct):
    sender: _EventSender
    message: _Message


class _ReactionType(Struct):
    emoji_type: str


class ReactionEvent(Struct):
    message_id: Id
    reaction_type: _ReactionType
    operator_type: str = "user"
    user_id: _UserId | None = None


class _ActionContext(Struct):
    open_chat_id: Annotated[Id, Meta(min_length=4)]
    open_message_id: Id


class _ActionEvent(Struct):
    operator: _UserId
    action: Json
    context: _ActionContext


class _NoticeMeta(Struct):
    file_type: Id
    file_token: Id
    from_user_id: _UserId
    from_user_type: str | None = None


class Comment(Struct):
    notice_meta: _NoticeMeta
    comment_id: Id
    reply_id: str | None = None
    is_mentioned: bool = False

    @property
    def target(self) -> Target:
        return Target("thread", f"doc/{self.notice_meta.file_type}/{self.notice_meta.file_token}", self.comment_id)


def translate_event(raw: Json, bot_id: str) -> Incoming:
    envelope = msgspec.convert(raw, Envelope)
    if envelope.header.event_type == MESSAGE_EVENT_TYPE:
        return _translate_message(envelope, bot_id, raw)
    if envelope.header.event_type == _ACTION_EVENT_TYPE and _find_target(envelope.event):
        return _translate_action(envelope, raw)
    if envelope.reaction_target is not None:
        return _translate_reaction(envelope, envelope.reaction_target, raw)
    if envelope.header.event_type != COMMENT_EVENT_TYPE or envelope.comment_text is None:
        return build_unsupported(envelope.header.event_id, _find_target(envelope.event), raw)
    comment = msgspec.convert(envelope.event, Comment)
    id, notice = comment.reply_id or comment.comment_id, comment.notice_meta
    sender = Sender(notice.from_user_id.open_id, is_bot=notice.from_user_type not in (None, "", "user"))
    body, is_own = Body(envelope.comment_text, plain=True), sender.id == bot_id
    is_mentioned = comment.is_mentioned
    return Incoming(id, "message", comment.target, sender, body, id, mentioned=is_mentioned, own=is_own, raw=raw)


def _find_target(event: Json) -> Target | None:
    with suppress(ValueError):
        return msgspec.convert(event, Comment).target
    chat_id = find_id(event, "chat_id", "message.chat_id", "context.open_chat_id")
    return Target("group", chat_id) if chat_id else None


def _translate_action(envelope: Envelope, raw: Json) -> Incoming:
    event = msgspec.convert(envelope.event, _ActionEvent)
    action, target = event.action, Target("group", event.context.open_chat_id)
    value = action.get("value") or action.get("name") or action.get("tag")
    with suppress(ValueError):  # A card that another program of the app posted has a value of any shape.
        button = msgspec.convert(value, ButtonValue)
        value, target = button.value, replace(target, kind=button.chat_kind, thread=button.topic)
    inputs = {name: action[name] for name in _INPUT_FIELDS if action.get(name)}
    if action.get("tag") == "checker":
        inputs["checked"] = bool(action.get("checked"))
    return Incoming(
        envelope.header.event_id,
        "action",
        target,
        Sender(event.operator.open_id),
        Body(msgspec.json.encode(inputs).decode() if inputs else "", plain=True),
        event.context.open_message_id,
        value=value if isinstance(value, str) else msgspec.json.encode(value).decode(),
        raw=raw,
        sender_aliases=event.operator.aliases,
    )


def _translate_reaction(envelope: Envelope, target: Target, raw: Json) -> Incoming:
    event = msgspec.convert(envelope.event, ReactionEvent)
    is_added = envelope.header.event_type == REACTION_EVENT_TYPES[0]
    return Incoming(
        envelope.header.event_id,
        "reaction",
        target,
        Sender(event.user_id.open_id) if event.user_id else None,
        platform_id=event.message_id,
        value=format_emoji(event.reaction_type.emoji_type) if is_added else None,
        raw=raw,
    )


def _translate_message(envelope: Envelope, bot_id: str, raw: Json) -> Incoming:
    event = msgspec.convert(envelope.event, MessageEvent)
    message, sender_id = event.message, event.sender.sender_id.open_id
    mentions = message.mentions or []
    names = {user.key: "" if user.id.open_id == bot_id else f"@{user.name}" for user in mentions}
    attachments = content.list_attachments(message.message_id, message.message_type, message.content)
    text = content.format_text(message.message_type, message.content, names)
    if message.message_type == content.FORWARD_TYPE:
        text = content.format_bundle(message.message_id, envelope.forwarded_items)
    if text is not None:
        # A message that only mentions the bot keeps the mention, so that it is not empty.
        text = text.strip() or ("" if attachments else " ".join(f"@{user.name}" for user in mentions))
    # A topic is identified by its root message, because a reply to the topic must reference that message.
    topic = (message.root_id or message.message_id) if message.thread_id else None
    incoming = Incoming(
        message.message_id,
        "other" if text is None else "message",
        Target("direct" if message.chat_type == "p2p" else "group", message.chat_id, topic),
        Sender(sender_id, is_bot=event.sender.sender_type != "user"),
        Body(text or "", plain=True, attachments=attachments),
        message.message_id,
        message.parent_id or None,
        timestamp=int(message.create_time) / 1000,
        mentioned="" in names.values(),
        own=sender_id == bot_id,
        raw=raw,
        sender_aliases=event.sender.sender_id.aliases,
    )
    return parse_command(incoming)
