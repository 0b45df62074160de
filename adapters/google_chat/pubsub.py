"""Translates Pub/Sub pushes. Each contains an interaction event, or an event of a Workspace Events subscription."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...domain.inbound.incoming import Incoming
from ...domain.target import Target
from ...domain.value import Json
from ..receiver import build_unsupported, hash_payload
from ..support.inbound_events import parse_command
from . import events
from .models import Message, Resource

_TYPE_PREFIX, _SUBJECT_PREFIX = "google.workspace.chat.", "//chat.googleapis.com/"


class _PubsubMessage(Struct):
    data: bytes
    attributes: dict[str, str] = {}


class _Emoji(Struct, rename="camel", frozen=True):
    unicode: str | None = None
    custom_emoji: dict[str, str] | None = None


class _Reaction(Struct):
    name: str
    user: Resource = Resource()
    emoji: _Emoji = _Emoji()


class _Change(Struct):
    """A changed resource, or a batch of changes."""

    message: Message | None = None
    reaction: _Reaction | None = None
    messages: list[_Change] = []
    reactions: list[_Change] = []


def is_push(raw: object) -> bool:
    return isinstance(raw, dict) and "subscription" in raw


def translate(raw: Json, bot_user: str | None) -> list[Incoming]:
    push = msgspec.convert(raw.get("message"), _PubsubMessage)
    data = msgspec.json.decode(push.data, type=Json)
    event_type = push.attributes.get("ce-type", "")
    if not event_type.startswith("google.workspace."):
        return [events.translate(data, bot_user)]
    operation = event_type.rpartition(".")[2].removeprefix("batch").lower()
    change = msgspec.convert(data, _Change) if event_type.startswith(_TYPE_PREFIX) else _Change()
    translated = []
    for item in change, *change.messages, *change.reactions:
        if item.message and operation in ("created", "updated"):
            translated.append(_translate_message(item.message, operation, bot_user, data))
        elif item.reaction:
            translated.append(_translate_reaction(item.reaction, operation, push.attributes.get("ce-id"), data))
    subject = push.attributes.get("ce-subject", "").removeprefix(_SUBJECT_PREFIX)
    target = Target("group", subject) if subject.startswith("spaces/") else None
    return translated or [build_unsupported(hash_payload(raw), target, data)]


def _translate_message(message: Message, operation: str, bot_user: str | None, raw: Json) -> Incoming:
    space = replace(message.space, name=message.name.partition("/messages/")[0])
    incoming = events.translate_message(message, space, bot_user, raw)
    if not message.sender.name:
        # With its own id, so that the same message is still accepted as an interaction event.
        reason = "the subscription omits the message: set payloadOptions.includeResource"
        return replace(incoming, event_id=f"{operation}:{message.name}", rejection_reason=reason)
    if operation == "created":
        return parse_command(incoming)
    return replace(incoming, event_id=f"{operation}:{message.name}:{message.last_update_time}", kind="edit")


def _translate_reaction(reaction: _Reaction, operation: str, event_id: str | None, raw: Json) -> Incoming:
    emoji = reaction.emoji.unicode or (reaction.emoji.custom_emoji or {}).get("uid")
    return Incoming(
        f"{operation}:{reaction.name}:{event_id}",
        "reaction" if reaction.user.name else "other",
        Target("group", reaction.name.partition("/messages/")[0]),
        events.create_sender(reaction.user),
        platform_id=reaction.name.partition("/reactions/")[0],
        value=emoji if operation == "created" else None,
        raw=raw,
    )
