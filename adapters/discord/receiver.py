"""Receives from the gateway. It resumes the session in the stored cursor, or starts a new one and backfills."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...domain.content import Attachment, Command
from ...domain.inbound.incoming import Incoming
from ...domain.target import Target
from ...domain.value import Json
from ..call import Claims, PlatformError, refused
from ..receiver import Inbox, Receiver, find_id, require_reference
from ..support.backfill import MAX_BACKFILL_SECONDS
from . import events
from .api import RestApi
from .backfill import HistoryBackfill
from .commands import upsert_commands
from .content import list_files
from .gateway import Connection, Gateway, Session, SessionEnded
from .guilds import GuildCache
from .interactions import MAX_DEFERRAL_SECONDS, Interaction
from .payloads import Message, Snowflake
from .responder import Responder

OVERLAP_SECONDS = 60.0
"""A backfill starts this long before the last event, because channels are not ordered relative to each other."""
MAX_DIRECT_CHANNELS = 25
MAX_RESUME_ATTEMPTS = 10
"""The session is abandoned after this many consecutive connections without a delivery."""

MAX_BUFFERED_DISPATCHES = 10_000

type _Dispatch = tuple[Json | None, asyncio.Task[None] | None]
"""A dispatch, or None for a heartbeat ACK, and the task that defers its interaction."""


class _Cursor(Struct, frozen=True):
    received_until: float = msgspec.field(name="heard_until")
    """Unix time on Discord's clock."""
    session: Session | None = None
    needs_backfill: bool = msgspec.field(default=False, name="behind")
    direct_ids: tuple[str, ...] = msgspec.field(default=(), name="direct")
    """The most recently active DM channels."""


class _FileReference(Struct):
    channel: Snowflake
    message: Snowflake
    file: Snowflake


class DiscordReceiver(Receiver):
    listens = True
    typing_duration_seconds = 10.0
    max_deferral_seconds = MAX_DEFERRAL_SECONDS

    def __init__(self, api: RestApi, responder: Responder, gateway: Gateway) -> None:
        self._api = api
        self._responder = responder
        self._gateway = gateway
        self._guilds = GuildCache(api)
        self._backfill = HistoryBackfill(api, self._translate_dispatch)
        self._bot_id = ""
        self._cursor: _Cursor | None = None
        """Ahead of the stored cursor while an event awaits its ack."""
        self._failed_resume_count = 0

    async def account(self) -> str:
        self._bot_id = (await self._api.get_current_user()).id
        return self._bot_id

    def translate(self, raw: Json) -> Sequence[Incoming]:
        incoming = events.translate(raw, self._bot_id, self._guilds.get_guild(find_id(raw, "d.guild_id")))
        interaction = self._responder.parse_dispatch(raw)
        return [incoming if interaction is None else replace(incoming, context=interaction.to_context())]

    async def listen(self, inbox: Inbox) -> None:
        if self._cursor is None and (stored_cursor := inbox.cursor()) is not None:
            self._cursor = msgspec.json.decode(stored_cursor, type=_Cursor)
        cursor = self._cursor
        try:
            async with self._backfill.run(inbox):
                if cursor is None or cursor.session is None or self._failed_resume_count >= MAX_RESUME_ATTEMPTS:
                    await self._start_session(inbox, cursor)
                else:
                    self._failed_resume_count += 1
                    async with self._gateway.open(cursor.session.url, cursor.session) as connection:
                        if cursor.needs_backfill and self._backfill.pending_since is None:
                            self._start_backfill(cursor)
                        await self._consume_dispatches(inbox, connection, cursor)
        except SessionEnded:
            self._cursor = self._cursor and replace(self._cursor, session=None)
            raise
        except asyncio.CancelledError:  # The next listener can be another process, which advances the cursor.
            self._cursor = None
            raise

    async def acknowledge(self, event: Incoming) -> None:
        if interaction := Interaction.from_context(event.context):
            await self._responder.defer(interaction)

    def is_deferred(self, event: Incoming) -> bool:
        interaction = Interaction.from_context(event.context)
        return interaction is not None and interaction.has_response

    async def end_deferral(self, event: Incoming, claims: Claims) -> None:
        if interaction := Interaction.from_context(event.context):
            await self._responder.delete_pending_response(interaction, claims)

    async def register_commands(self, commands: Sequence[Command]) -> None:
        await upsert_commands(self._api, commands)

    async def typing(self, target: Target) -> None:
        await self._api.request("POST", f"/channels/{await self._api.get_channel_id(target)}/typing", {})

    async def download(self, attachment: Attachment) -> bytes:
        """Fetch the file's message again if it has one, because attachment URLs expire."""
        if url := require_reference(attachment).get("url"):
            return await self._api.http.download(url)
        reference = msgspec.convert(attachment.reference, _FileReference)
        message = await self._api.get(f"/channels/{reference.channel}/messages/{reference.message}", Message)
        for file in (file for part in message.parts for file in list_files(part)):
            if file.id == reference.file:
                return await self._api.http.download(file.url)
        raise refused("not_found", f"{attachment.name} has been removed from its message")

    async def _start_session(self, inbox: Inbox, previous: _Cursor | None) -> None:
        url, now = await self._gateway.wait_for_session_start()
        cursor = _Cursor(now)
        if previous is not None:
            since = max(previous.received_until, now - MAX_BACKFILL_SECONDS)
            cursor = replace(previous, received_until=since, needs_backfill=True)
        async with self._gateway.open(url, None) as connection:
            while (ready := await connection.receive_dispatch()) is None or ready["t"] != "READY":
                pass
            session = Session(ready["d"]["session_id"], ready["d"]["resume_gateway_url"], ready["s"])
            if cursor.needs_backfill:
                self._start_backfill(cursor)
            cursor = await self._deliver(inbox, [], replace(cursor, session=session))
            await self._consume_dispatches(inbox, connection, cursor)

    def _start_backfill(self, cursor: _Cursor) -> None:
        self._backfill.direct_ids = cursor.direct_ids
        self._backfill.add_gap(cursor.received_until)

    async def _consume_dispatches(self, inbox: Inbox, connection: Connection, cursor: _Cursor) -> None:
        queue: asyncio.Queue[_Dispatch] = asyncio.Queue(MAX_BUFFERED_DISPATCHES)
        reader = asyncio.create_task(self._read_dispatches(connection, queue))
        try:
            while True:
                raw, deferral = await queue.get()
                if deferral is not None:  # A reply needs a token that a response has activated.
                    await deferral
                received = _scope_reaction_ids(await self._translate_dispatch(raw), cursor) if raw else []
                cursor = _advance_cursor(cursor, raw, received) if raw else cursor
                if received or raw is None or raw["t"] == "RESUMED":
                    await self._backfill.wait_for_chats(received)
                    await self._deliver(inbox, received, cursor)
        except asyncio.QueueShutDown:
            await reader
        finally:
            reader.cancel()
            await asyncio.gather(reader, return_exceptions=True)

    async def _read_dispatches(self, connection: Connection, queue: asyncio.Queue[_Dispatch]) -> None:
        """Read ahead of the deliveries, because Discord invalidates an interaction without a response in 3 s."""
        try:
            while True:
                raw = await connection.receive_dispatch()
                interaction = self._responder.parse_dispatch(raw) if raw else None
                await queue.put((raw, asyncio.create_task(self._defer(interaction)) if interaction else None))
        finally:
            queue.shutdown()

    async def _defer(self, interaction: Interaction) -> None:
        # If it fails, as for an interaction that a resumed session replays, replies are ordinary messages.
        with suppress(PlatformError):
            await self._responder.defer(interaction)

    async def _deliver(self, inbox: Inbox, received: Sequence[Incoming], cursor: _Cursor) -> _Cursor:
        pending_since = self._backfill.pending_since
        received_until = cursor.received_until if pending_since is None else min(cursor.received_until, pending_since)
        cursor = replace(cursor, received_until=received_until, needs_backfill=pending_since is not None)
        await inbox.deliver(received, msgspec.json.encode(cursor).decode())
        self._cursor, self._failed_resume_count = cursor, 0
        return cursor

    async def _translate_dispatch(self, raw: Json) -> Sequence[Incoming]:
        if raw["t"] not in events.DISPATCH_TYPES:
            return []
        # Every preview edit by this bot is echoed. Those are not recorded.
        is_own = find_id(raw, "d.author.id") == self._bot_id
        if is_own and raw["t"] == "MESSAGE_UPDATE":
            return []
        if not is_own:
            await self._guilds.refresh_for(raw)
        return self.translate_or_reject(raw)

    def find_target(self, raw: Json) -> Target | None:
        return events.find_target(raw)


def _scope_reaction_ids(received: Sequence[Incoming], cursor: _Cursor) -> list[Incoming]:
    """A reaction's id is unique only through its sequence number, which restarts in each session."""
    assert cursor.session is not None
    return [
        replace(event, event_id=f"{event.event_id}:{cursor.session.id}") if event.kind == "reaction" else event
        for event in received
    ]


def _advance_cursor(cursor: _Cursor, raw: Json, received: Sequence[Incoming]) -> _Cursor:
    assert cursor.session is not None
    received_until, direct_ids = cursor.received_until, cursor.direct_ids
    for event in received:
        if raw["t"] == "MESSAGE_CREATE" and event.timestamp is not None:
            received_until = max(received_until, event.timestamp - OVERLAP_SECONDS)
            if not event.is_group_chat:
                direct_ids = tuple(dict.fromkeys((event.target.id, *direct_ids)))[:MAX_DIRECT_CHANNELS]
    return _Cursor(received_until, replace(cursor.session, sequence=raw["s"]), direct_ids=direct_ids)
