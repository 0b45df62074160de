"""The iMessage receiver: a watch on the Messages database that resumes from a row id."""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...domain.content import Attachment, Body
from ...domain.inbound.incoming import Incoming
from ...domain.limits import MAX_ATTACHMENT_BYTES
from ...domain.message import Sender
from ...domain.target import Target
from ...domain.value import Json
from ..call import refused
from ..receiver import Inbox, StaticAccountReceiver, find_id
from ..support.inbound_events import create_remote_attachment, parse_command
from ..support.inbound_text import format_content, format_poll, format_sticker, join_lines
from ..support.message_metadata import CLOCK_SKEW_SECONDS
from ..transport.jsonrpc import JsonRpcSubprocess
from .targets import parse_target

IDLE_PROBE_SECONDS = 30.0
ECHO_TTL_SECONDS = 60.0
_ATTACHMENT_PLACEHOLDER = "\ufffc"


class _File(Struct):
    transfer_name: str = ""
    mime_type: str = ""
    total_bytes: int | None = None
    original_path: str = ""
    is_sticker: bool = False

    def to_attachment(self) -> Attachment:
        name = self.transfer_name or Path(self.original_path).name
        return create_remote_attachment(name, self.mime_type, self.total_bytes, {"path": self.original_path})


class _PollOption(Struct):
    text: str = ""


class _Poll(Struct):
    kind: str = ""
    question: str = ""
    options: tuple[_PollOption, ...] = ()


class _Message(Struct):
    guid: str
    chat_guid: str
    created_at: datetime
    is_from_me: bool = False
    sender: str = ""
    sender_name: str | None = None
    text: str = ""
    thread_originator_guid: str | None = None
    attachments: tuple[_File, ...] = ()
    poll: _Poll | None = None
    balloon_bundle_id: str | None = None
    """The iMessage app that displays the message."""
    type: str | None = None
    """`edited` or `unsent`, if an existing row changed."""
    edited_at: datetime | None = None
    is_reaction: bool = False
    is_reaction_add: bool = True
    reaction_emoji: str | None = None
    reacted_to_guid: str | None = None

    def format_text(self) -> str:
        """Return an empty text for a poll vote."""
        if self.poll and self.poll.kind == "created":
            return format_poll(self.poll.question, (option.text for option in self.poll.options))
        if self.poll:
            return ""
        text = self.text.replace(_ATTACHMENT_PLACEHOLDER, "")
        if not text and self.balloon_bundle_id:
            return format_content("App", self.balloon_bundle_id.rpartition(":")[2])
        return join_lines(text, format_sticker() if any(file.is_sticker for file in self.attachments) else None)


class _Row(Struct):
    id: int


class _Rows(Struct):
    chats: tuple[_Row, ...] = ()
    messages: tuple[_Row, ...] = ()


class IMessageReceiver(StaticAccountReceiver):
    listens = True
    echoes = True
    account_id = "messages"  # imsg does not report the Apple account.

    def __init__(self, imsg: JsonRpcSubprocess, echo_cache: EchoCache, attachments_dir: Path) -> None:
        self._imsg, self._echo_cache, self._attachments_dir = imsg, echo_cache, attachments_dir

    def may_echo(self, incoming: Incoming) -> bool:
        return _may_be_self_chat(incoming.raw or {})

    def find_target(self, raw: Json) -> Target | None:
        try:
            return parse_target(find_id(raw, "chat_guid") or "")
        except ValueError:
            return None

    def translate(self, raw: Json) -> Sequence[Incoming]:
        message = msgspec.convert(raw, _Message)
        target, text = parse_target(message.chat_guid), message.format_text()
        files = tuple(file.to_attachment() for file in message.attachments if file.original_path)
        incoming = Incoming(
            message.guid,
            "message" if text or files else "other",
            target,
            Sender(message.sender.lower(), message.sender_name),
            Body(text, plain=True, attachments=files),
            message.guid,
            reply_to=message.thread_originator_guid,
            timestamp=message.created_at.timestamp(),
            own=message.is_from_me or (_may_be_self_chat(raw) and self._echo_cache.contains(target.id, text)),
            raw=raw,
        )
        if message.is_reaction:
            emoji = message.reaction_emoji if message.is_reaction_add else None
            return [replace(incoming, kind="reaction", body=Body(), platform_id=message.reacted_to_guid, value=emoji)]
        if message.type is None:
            return [parse_command(incoming)]
        if message.type != "edited" or message.edited_at is None:
            return []
        edited_at = message.edited_at.timestamp()
        return [replace(incoming, event_id=f"{message.guid}:{edited_at}", kind="edit", timestamp=edited_at)]

    async def listen(self, inbox: Inbox) -> None:
        """The cursor is `ROW_ID:START_TIME`. Older messages are dropped, because iCloud can add them as new rows."""
        try:
            last_row_id = await self._get_last_row_id()
            stored_row_id, started_at = (inbox.cursor() or f"{last_row_id}:{time.time()}").split(":")
            row_id = min(int(stored_row_id), last_row_id)  # Row ids restart in a replaced database.
            await inbox.deliver([], f"{row_id}:{started_at}")
            # `since_rowid` 0 means only new rows, and -1 means all rows.
            params = {"since_rowid": row_id or -1, "attachments": True, "include_reactions": True}
            notifications = await self._imsg.subscribe("watch.subscribe", params)
            while True:
                match await notifications.poll(IDLE_PROBE_SECONDS):
                    case {"method": "message", "params": {"message": {"id": int(id)} as raw}}:
                        row_id = max(row_id, id)
                        events = self._translate_since(raw, float(started_at) - CLOCK_SKEW_SECONDS)
                        await inbox.deliver(events, f"{row_id}:{started_at}")
                    case {"method": "watch.overflow" | "error"}:
                        return
                    case None:
                        await self._imsg.request("chats.list", {"limit": 1}, object)
                        await inbox.deliver([])
        finally:
            await self._imsg.close()

    async def download(self, attachment: Attachment) -> bytes:
        return await asyncio.to_thread(self._read_file, (attachment.reference or {}).get("path", ""))

    def _translate_since(self, raw: Json, earliest: float) -> Sequence[Incoming]:
        return [
            event
            for event in self.translate_or_reject(raw)
            if event.rejection_reason or (event.timestamp or 0) >= earliest
        ]

    async def _get_last_row_id(self) -> int:
        for chat in (await self._imsg.request("chats.list", {"limit": 1}, _Rows)).chats:
            for message in (
                await self._imsg.request("messages.history", {"chat_id": chat.id, "limit": 1}, _Rows)
            ).messages:
                return message.id
        return 0

    def _read_file(self, path: str) -> bytes:
        file = Path(path).expanduser().resolve()
        if not file.is_relative_to(self._attachments_dir.resolve()):
            raise refused("permission", "this attachment is outside attachments_dir")
        try:
            if file.stat().st_size > MAX_ATTACHMENT_BYTES:
                raise refused("invalid_payload", f"this attachment exceeds {MAX_ATTACHMENT_BYTES} bytes")
            return file.read_bytes()
        except OSError as error:
            raise refused("not_found", f"cannot read this attachment: {error.strerror}") from None


def _may_be_self_chat(raw: Json) -> bool:
    """Return False if the row is from another person, whose text may equal a sent one by coincidence."""
    own_handle = str(raw.get("destination_caller_id") or "").lower().removeprefix("mailto:").removeprefix("tel:")
    return ";+;" not in str(raw.get("chat_guid")) and own_handle in ("", str(raw.get("sender")).lower())


class EchoCache:
    """Recently sent texts. In a self-chat, each returns as a received message with a different GUID."""

    def __init__(self) -> None:
        self._sent_at: OrderedDict[tuple[str, int], float] = OrderedDict()

    def add(self, chat: str, text: str) -> None:
        key, now = _build_cache_key(chat, text), time.monotonic()
        self._sent_at[key] = now
        self._sent_at.move_to_end(key)
        while next(iter(self._sent_at.values())) < now - ECHO_TTL_SECONDS:
            self._sent_at.popitem(last=False)

    def contains(self, chat: str, text: str) -> bool:
        return time.monotonic() - self._sent_at.get(_build_cache_key(chat, text), -math.inf) <= ECHO_TTL_SECONDS


def _build_cache_key(chat: str, text: str) -> tuple[str, int]:
    return chat, hash(text.strip())
