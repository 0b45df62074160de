"""Translates the events of a Talk bot's webhook into incoming events."""

import re

import msgspec
from msgspec import Struct

from ...domain.content import Body
from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.target import Target
from ...domain.value import Json
from ..receiver import build_unsupported, hash_payload
from ..support.inbound_events import parse_command
from ..support.inbound_text import format_content, format_location, format_poll, join_lines

ROOM_TOKEN = re.compile(r"[a-z0-9]{4,30}")
EVENT_TYPES = ("Create", "Activity", "Like", "Undo")
_PLACEHOLDER = re.compile(r"\{([\w-]+)\}")
_CONTENT_NOTE_NAMES = ("message", "", "file_shared", "object_shared")  # Before Talk 23, a shared file's is empty.


class _Entity(Struct):
    id: str | int
    name: str = ""
    type: str = ""


class _Parameter(_Entity):
    link: str | None = None
    server: str | None = None
    latitude: str | float | None = None
    longitude: str | float | None = None


class _Parent(Struct):
    actor: _Entity
    object: _Entity


class _Note(_Entity, rename="camel"):
    content: str = ""
    in_reply_to: _Parent | None = None
    thread_id: int = 0


class _Content(Struct):
    message: str
    parameters: dict[str, _Parameter] | tuple[()] = ()  # PHP encodes an empty map as a list.


class _Event(Struct):
    type: str
    actor: _Entity
    object: _Note
    target: _Entity
    content: str | None = None


def translate(raw: Json, own_actor: str | None) -> Incoming:
    """`raw` has one of `EVENT_TYPES`. `own_actor` is the lower-case actor id of the user that the adapter sends as."""
    # An `Undo` contains the `Like` that it reverts.
    is_undo = raw["type"] == "Undo"
    like = {"object": msgspec.convert(raw.get("object"), Json).get("object")} if is_undo else {}
    event = msgspec.convert(raw | like, _Event)
    note, actor, token = event.object, str(event.actor.id), str(event.target.id)
    if not ROOM_TOKEN.fullmatch(token):
        raise ValueError("target.id is not a conversation token")
    thread = str(note.thread_id) if note.thread_id > 0 else None
    target = Target("thread" if thread else "group", token, thread, label=event.target.name or None)
    sender, is_own = (
        Sender(actor, event.actor.name or None, is_bot=actor.startswith("bots/")),
        actor.lower() == own_actor,
    )
    if event.type in ("Like", "Undo"):
        return Incoming(
            hash_payload(raw),
            "reaction",
            target,
            sender,
            Body(),
            str(note.id),
            value=event.content,
            own=is_own,
            raw=raw,
        )
    if note.name not in _CONTENT_NOTE_NAMES:
        return build_unsupported(f"{token}:{note.id}", target, raw)
    content = msgspec.json.decode(note.content, type=_Content)
    parameters = content.parameters or {}
    shared = {key: value for key, value in parameters.items() if key in ("file", "object")}
    if event.type == "Activity" and not shared:
        return build_unsupported(f"{token}:{note.id}", target, raw)
    mentions = [
        f"@{user.name}"
        for key, user in parameters.items()
        if key.startswith("mention-") and not user.server and f"{user.type}s/{user.id}".lower() == own_actor
    ]
    parent = note.in_reply_to
    incoming = Incoming(
        str(note.id),
        "message",
        target,
        sender,
        Body(_format_text(content.message, parameters, shared), plain=True),
        platform_id=str(note.id),
        reply_to=str(parent.object.id) if parent else None,
        mentioned=bool(mentions) or (parent is not None and str(parent.actor.id).lower() == own_actor),
        own=is_own,
        raw=raw,
    )
    return parse_command(incoming, *mentions)


def _format_text(message: str, parameters: dict[str, _Parameter], shared: dict[str, _Parameter]) -> str:
    names = {key: "@" * key.startswith("mention-") + value.name for key, value in parameters.items()}
    names |= dict.fromkeys(shared, "")
    caption = _PLACEHOLDER.sub(lambda match: names.get(match[1], match[0]), message)
    return join_lines(caption, *map(_format_shared_object, shared.values()))


def _format_shared_object(shared: _Parameter) -> str:
    if shared.type == "geo-location":
        return format_location(shared.latitude, shared.longitude, shared.name)
    if shared.type == "talk-poll":
        return format_poll(shared.name, ())
    return format_content("File" if shared.type == "file" else "Card", shared.name, shared.link)
