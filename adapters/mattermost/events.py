"""Translates Mattermost's WebSocket events, slash commands and button clicks into incoming events."""

import json
import re
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...domain.content import Body
from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.target import Target
from ...domain.value import Json
from ..receiver import build_unsupported, find_id, hash_payload
from ..support.inbound_events import create_remote_attachment, parse_command
from ..support.inbound_text import join_lines
from ..support.message_metadata import read_origin
from .content import format_permalinks, format_post
from .payloads import FileInfo, Post, User
from .reactions import decode_emoji

EVENT_TYPES = ("posted", "post_edited", "reaction_added", "reaction_removed")
"""The recorded WebSocket events. Others, such as typing and presence, are ignored."""


class _Reaction(Struct):
    user_id: str
    post_id: str
    emoji_name: str
    update_at: int = 0
    """A removal has no `create_at`."""


class _EventData(Struct):
    """An event's `data`, with the channel added. `post` and `reaction` are JSON strings."""

    channel_id: str = ""
    channel_type: str = ""
    sender_name: str = ""
    post: str = ""
    reaction: str = ""

    trigger_id: str = ""
    user_id: str = ""
    user_name: str | None = None
    post_id: str | None = None
    root_id: str = ""
    command: str = ""
    text: str = ""
    value: str | None = None

    def create_target(self, channel: str, thread: str) -> Target:
        if self.channel_type == "D":
            return Target("direct", channel, thread or None)
        return Target("thread" if thread else "channel", channel, thread or None)


class _Event(Struct):
    event: str
    data: _EventData


def translate(raw: Json, bot_user: User) -> Incoming:
    """Raises `ValueError` if `raw` is not an event. An unsupported or malformed event has the kind `other`."""
    event, incoming = msgspec.convert(raw, _Event), None
    with suppress(ValueError, OverflowError):
        incoming = _translate_event(event.event, event.data, bot_user)
    return replace(incoming, raw=raw) if incoming else build_unsupported(hash_payload(raw), find_target(raw), raw)


def find_target(raw: object) -> Target | None:
    """Return the channel of an event, even if it is unsupported or malformed."""
    channel = find_id(raw, "data.channel_id", "broadcast.channel_id")
    return Target("direct" if find_id(raw, "data.channel_type") == "D" else "channel", channel) if channel else None


def _translate_event(kind: str, data: _EventData, bot_user: User) -> Incoming | None:
    if kind in ("posted", "post_edited"):
        post = msgspec.convert(json.loads(data.post), Post)
        incoming = _translate_post(post, data, bot_user, is_edit=kind == "post_edited")
        # Only what the sender typed can be a command, not an attachment or a forwarded post.
        typed = parse_command(replace(incoming, body=Body(post.message)), f"@{bot_user.username}")
        return replace(typed, body=incoming.body)
    if kind in ("reaction_added", "reaction_removed"):
        reaction = msgspec.json.decode(data.reaction, type=_Reaction)
        event_id = f"{kind}:{reaction.post_id}:{reaction.user_id}:{reaction.emoji_name}:{reaction.update_at}"
        target, sender = data.create_target(data.channel_id, ""), Sender(reaction.user_id)
        value, is_own = (
            decode_emoji(reaction.emoji_name) if kind == "reaction_added" else None,
            reaction.user_id == bot_user.id,
        )
        return Incoming(event_id, "reaction", target, sender, platform_id=reaction.post_id, value=value, own=is_own)
    if kind != "callback" or not data.trigger_id:
        return None
    target, sender = data.create_target(data.channel_id, data.root_id), Sender(data.user_id, username=data.user_name)
    if not data.command:
        return Incoming(data.trigger_id, "action", target, sender, platform_id=data.post_id, value=data.value)
    body, name = Body(f"{data.command} {data.text}".strip(), plain=True), data.command.removeprefix("/").lower()
    return Incoming(data.trigger_id, "command", target, sender, body, value=name, arguments=data.text.strip())


def _translate_post(post: Post, data: _EventData, bot_user: User, *, is_edit: bool) -> Incoming:
    # Pinning a post also causes `post_edited`.
    is_system_event = post.type.startswith("system_") or (is_edit and not post.edit_at)
    # In a channel a reply starts a thread, so a post and its thread are one conversation.
    thread = post.root_id or ("" if data.channel_type == "D" else post.id)
    files = (post.metadata and post.metadata.files) or [FileInfo(id) for id in post.file_ids or ()]
    attachments = tuple(
        create_remote_attachment(file.name or file.id, file.mime_type, file.size, {"id": file.id}) for file in files
    )
    text = format_post(post)
    has_content = bool(text or attachments) and post.type != "burn_on_read"
    mention = rf"(?<![\w@])@{re.escape(bot_user.username)}(?![._-]*[^\W_])"
    # Any member can set this prop, and the server may then report it as the sender's name.
    username = "" if "override_username" in (post.props or {}) else data.sender_name.removeprefix("@")
    return Incoming(
        f"{post.id}:{post.edit_at}" if is_edit else post.id,
        "other" if is_system_event or not has_content else "edit" if is_edit else "message",
        data.create_target(post.channel_id, thread),
        Sender(post.user_id, username=username or None, is_bot=post.is_from_bot),
        Body(join_lines(text, *format_permalinks(post)), plain=True, attachments=attachments),
        platform_id=post.id,
        reply_to=post.root_id or None,
        timestamp=(post.edit_at if is_edit else post.create_at) / 1000,
        mentioned=re.search(mention, text, re.IGNORECASE) is not None,
        own=post.user_id == bot_user.id,
        origin=read_origin(post.marker) if post.is_from_bot else None,
    )
