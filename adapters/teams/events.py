"""Translates Teams activities into incoming events."""

from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from ...domain.errors import InvalidMessage
from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.target import Target, TargetKind
from ...domain.value import Json
from ..receiver import hash_payload
from ..support.inbound_events import parse_command
from .content import ActivityAttachment, extract_body
from .reactions import parse_reaction_id
from .requests import BUTTON_FIELD
from .targets import parse_target

CARD_ACTION = "adaptiveCard/action"
_TARGET_KINDS: dict[str, TargetKind] = {"personal": "direct", "groupChat": "group", "channel": "channel"}
_SUBMISSION_FIELDS = {
    None: None,
    "suggestedActions/submit": None,
    CARD_ACTION: "action",
    "task/submit": "data",
    "composeExtension/submitAction": "data",
    "message/submitAction": "actionValue",
}
"""The names of the invokes that submit data, and the field of `value` that has it. None is `value` itself."""


class _Account(Struct, rename="camel"):
    id: str
    name: str | None = None
    conversation_type: str = ""
    is_targeted: bool | None = None


class _QuotedReply(Struct, rename="camel"):
    message_id: str
    sender_id: str | None = None


class _Entity(Struct, rename="camel"):
    text: str = ""
    mentioned: _Account | None = None
    quoted_reply: _QuotedReply | None = None


class _Reaction(Struct):
    type: str


class _ExecuteAction(Struct):
    verb: str | None = None
    data: Any = None


class _Activity(Struct, rename="camel"):
    type: str
    id: str
    conversation: _Account
    author: _Account = field(name="from")
    recipient: _Account | None = None
    timestamp: datetime | None = None
    name: str | None = None
    text: str | None = None
    reply_to_id: str | None = None
    value: Any = None
    entities: list[_Entity] | None = None
    attachments: list[ActivityAttachment] | None = None
    reactions_added: list[_Reaction] | None = None


def translate(raw: Json, bot_id: str, service_url: str | None = None) -> Incoming:
    """Pass `service_url` only for a verified activity, because replies send the token to it."""
    activity = msgspec.convert(raw, _Activity)
    # An edit has the id of its message, so the timestamp distinguishes edits.
    event_id = f"{activity.type}:{activity.id}" + ("" if activity.type == "message" else f":{activity.timestamp}")
    try:
        target = _create_target(activity.conversation, service_url)
    except InvalidMessage:
        return Incoming(hash_payload(raw))  # No payload: without an address, `erase` could not find it.
    author, bot_ids = activity.author, {bot_id, activity.recipient.id if activity.recipient else bot_id}
    sender = Sender(author.id, author.name, is_bot=author.id.startswith("28:"))
    timestamp = activity.timestamp.timestamp() if activity.timestamp else None
    incoming = Incoming(event_id, target=target, sender=sender, timestamp=timestamp, own=author.id in bot_ids, raw=raw)
    if activity.type == "messageReaction":
        added = parse_reaction_id(activity.reactions_added[0].type) if activity.reactions_added else None
        return replace(incoming, kind="reaction", platform_id=activity.reply_to_id, value=added)
    if (data := _find_submitted_data(activity)) is not None:
        return replace(incoming, kind="action", platform_id=activity.reply_to_id, value=_format_action_value(data))
    if activity.recipient and activity.recipient.is_targeted:
        return replace(incoming, rejection_reason="the message is private, but the chat's session is shared")
    has_content = activity.text is not None or activity.attachments
    is_message = activity.type in ("message", "messageUpdate") and has_content
    return _translate_message(incoming, activity, bot_ids) if is_message else incoming


def _find_submitted_data(activity: _Activity) -> object:
    value = activity.value
    if activity.type == "message":
        # A `messageBack` button may have only a text.
        return value if isinstance(value, dict) or not activity.text else None
    if activity.type != "invoke" or activity.name not in _SUBMISSION_FIELDS:
        return None
    if (field_name := _SUBMISSION_FIELDS[activity.name]) is None:
        return value
    value = msgspec.convert(value, Json)
    if activity.name != CARD_ACTION:
        return value.get(field_name)
    if value.get("trigger") == "automatic":  # The client refreshes the card.
        return None
    action = msgspec.convert(value.get(field_name), _ExecuteAction)
    if not action.data:
        return action.verb or {}
    data = action.data if isinstance(action.data, dict) else {"data": action.data}
    return {"verb": action.verb} | data if action.verb else data


def _format_action_value(data: object) -> str:
    value = data.get(BUTTON_FIELD) if isinstance(data, dict) else data
    return value if isinstance(value, str) else msgspec.json.encode(data).decode()


def _create_target(conversation: _Account, service_url: str | None) -> Target:
    target = parse_target(conversation.id)
    kind = "thread" if target.thread else _TARGET_KINDS.get(conversation.conversation_type, target.kind)
    return replace(target, kind=kind, label=conversation.name, native_channel=service_url)


def _translate_message(incoming: Incoming, activity: _Activity, bot_ids: set[str]) -> Incoming:
    entities = activity.entities or []
    bot_mentions = [
        entity.text or f"<at>{entity.mentioned.name}</at>"
        for entity in entities
        if entity.mentioned and entity.mentioned.id in bot_ids
    ]
    quotes = [entity.quoted_reply for entity in entities if entity.quoted_reply]
    body = extract_body(activity.text or "", activity.attachments or (), bot_mentions, incoming.target.native_channel)
    incoming = replace(
        incoming,
        kind="message" if activity.type == "message" else "edit",
        body=body,
        platform_id=activity.id,
        reply_to=quotes[0].message_id if quotes else activity.reply_to_id,
        mentioned=bool(bot_mentions) or any(quote.sender_id in bot_ids for quote in quotes),
    )
    return parse_command(incoming)
