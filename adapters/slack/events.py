"""Translates Slack's payloads into incoming events."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...domain.content import Body
from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.value import Json
from ..receiver import build_unsupported, hash_payload
from ..support.emoji_names import find_emoji
from ..support.inbound_events import parse_command
from ..support.message_metadata import read_origin
from .content import has_mention, read_body
from .interactions import INTERACTION_TYPES, translate_command, translate_interaction
from .payloads import Identity, Message
from .targets import create_target, find_target

_USER_MESSAGE_SUBTYPES = (None, "bot_message", "file_share", "me_message", "thread_broadcast")
_SYSTEM_USER_IDS = ("USLACKBOT", "USLACK")
"""Their messages have no `bot_id`."""
_TYPES_WITH_OPTIONAL_ID = ("block_suggestion", "event_callback", "view_closed", "view_submission")
_CREDENTIALS = frozenset(
    {"token", "response_url", "response_urls", "action_token", "bot_access_token", "interactivity"}
)


class _MessageEvent(Message, kw_only=True):
    channel: str
    message: Message | None = None
    previous_message: Message | None = None


class _Item(Struct):
    channel: str
    ts: str


class _Reaction(Struct):
    type: str
    user: str
    reaction: str
    item: _Item


def translate(raw: Json, bot: Identity) -> Incoming:
    """Raises `ValueError` if `raw` has no id. An unsupported or malformed payload with an id has the kind `other`."""
    event_id = (raw.get("event_id") or raw.get("trigger_id")) if isinstance(raw, dict) else None
    if not event_id and isinstance(raw, dict) and raw.get("type") in _TYPES_WITH_OPTIONAL_ID:
        event_id = hash_payload(raw)
    if not isinstance(event_id, str):
        raise ValueError("a Slack event must be an object with an event_id or a trigger_id")
    stored = _remove_credentials(raw)
    with suppress(ValueError, TypeError):
        if incoming := _translate_payload(event_id, raw, bot):
            return replace(incoming, raw=stored)
    return build_unsupported(event_id, find_target(raw), stored)


def _translate_payload(event_id: str, raw: Json, bot: Identity) -> Incoming | None:
    match raw:
        case {"event": {"type": "message" | "app_mention"} as event}:
            team = raw["team_id"] if isinstance(raw.get("team_id"), str) else None
            return _translate_message_event(msgspec.convert(event, _MessageEvent), bot, team)
        case {"event": {"type": "reaction_added" | "reaction_removed"} as event}:
            return _translate_reaction(event_id, msgspec.convert(event, _Reaction), bot)
        case {"type": kind} if kind in INTERACTION_TYPES:
            return translate_interaction(event_id, raw)
        case {"command": _}:
            return translate_command(event_id, raw)
    return None


def _translate_message_event(event: _MessageEvent, bot: Identity, team: str | None) -> Incoming | None:
    if event.subtype in _USER_MESSAGE_SUBTYPES:
        return parse_command(_translate_message(event, event.channel, bot, team), f"<@{bot.user_id}>")
    new, old = event.message, event.previous_message
    if event.subtype != "message_changed" or not (new and new.edited):
        return None
    # A link unfurl or a new reply also causes `message_changed`.
    if old and old.text == new.text and (old.edited == new.edited or read_body(old).text == read_body(new).text):
        return None
    incoming = _translate_message(new, event.channel, bot, team)
    return replace(incoming, kind="edit", event_id=f"{new.ts}:{new.edited.ts}")


def _translate_message(message: Message, channel: str, bot: Identity, team: str | None) -> Incoming:
    # In a channel a reply starts a thread, so a message and its thread are one conversation.
    thread = message.thread_ts or (None if channel.startswith("D") else message.ts)
    is_from_bot, body = message.bot_id is not None, read_body(message)
    is_automated = is_from_bot or message.subtype == "bot_message" or message.user in _SYSTEM_USER_IDS
    context: Json = {"user": message.user, "team": message.user_team or message.team or team}
    return Incoming(
        message.ts,  # Not the event id, which differs between `message`, `app_mention` and a backfill.
        "message",
        create_target(channel, thread),
        Sender(message.user or message.bot_id or "", is_bot=is_automated),
        body,
        platform_id=message.ts,
        reply_to=message.thread_ts if message.thread_ts != message.ts else None,
        timestamp=float(message.ts),
        mentioned=has_mention(message, bot.user_id) or message.parent_user_id == bot.user_id,
        own=message.is_authored_by(bot),
        origin=read_origin(message.marker) if is_from_bot else None,
        context=context if message.thread_ts else context | {"is_top_level": True},
    )


def _translate_reaction(event_id: str, event: _Reaction, bot: Identity) -> Incoming:
    value = event.reaction if event.type == "reaction_added" else None
    target = create_target(event.item.channel, None)
    body = Body(find_emoji(event.reaction) or f":{event.reaction}:", plain=True)
    sender, is_own = Sender(event.user), event.user == bot.user_id
    return Incoming(event_id, "reaction", target, sender, body, event.item.ts, value=value, own=is_own)


def _remove_credentials(value: Any) -> Any:
    """Remove `_CREDENTIALS` from nested objects. A response URL is a credential, because it can post as the app."""
    if not isinstance(value, dict):
        return value
    return {name: _remove_credentials(inner) for name, inner in value.items() if name not in _CREDENTIALS}
