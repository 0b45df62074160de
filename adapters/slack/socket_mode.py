"""Receives through Socket Mode. History is backfilled concurrently, so that every envelope is acked at once."""

import asyncio
import math
from contextlib import suppress

from msgspec import Struct

from ...domain.errors import StoreError
from ...domain.inbound.incoming import NO_TARGET, Incoming
from ...domain.value import Json
from ..call import PlatformError, refused
from ..receiver import Inbox
from ..transport.websocket import WebSocket, connect
from .api import WebApi
from .history import HistoryReader
from .receiver import SlackReceiver
from .response_urls import ResponseUrls
from .targets import find_target

PING_SECONDS = 30.0
OVERLAP_SECONDS = 2.0
"""How long a connection is still read after its replacement has opened."""


class _ConnectionResponse(Struct):
    url: str


class SocketMode(SlackReceiver):
    listens = True

    def __init__(self, api: WebApi, response_urls: ResponseUrls, app_api: WebApi) -> None:
        super().__init__(api, response_urls)
        self._app_api = app_api
        self._backfill = HistoryReader(api).backfill

    async def fetch_socket_url(self) -> str:
        return (await self._app_api.post_form("apps.connections.open")).json(_ConnectionResponse).url

    async def listen(self, inbox: Inbox) -> None:
        """Slack announces the end of a connection. Opening the next one before then leaves no gap to backfill."""
        async with self._backfill.run(inbox):
            try:
                async with asyncio.TaskGroup() as tasks:
                    connection = None
                    while True:
                        is_expiring = asyncio.Event()
                        connection = tasks.create_task(self._run_connection(inbox, connection, is_expiring))
                        await is_expiring.wait()
            except ExceptionGroup as group:
                raise group.exceptions[0] from None

    async def _run_connection(
        self, inbox: Inbox, previous: asyncio.Task[None] | None, is_expiring: asyncio.Event
    ) -> None:
        try:
            url = await self.fetch_socket_url()
            # Slack sends no frames while idle, so only a missing pong shows that the connection is dead.
            async with connect(self._api.http, url, idle=math.inf, ping_interval=PING_SECONDS) as socket:
                if previous is None or previous.done():
                    self._backfill.mark_connected()
                else:
                    asyncio.get_running_loop().call_later(OVERLAP_SECONDS, previous.cancel)
                await self._consume_frames(socket, inbox, is_expiring)
        except PlatformError:
            if not is_expiring.is_set():
                raise

    async def _consume_frames(self, socket: WebSocket, inbox: Inbox, is_expiring: asyncio.Event) -> None:
        ack_tasks: set[asyncio.Task[None]] = set()
        try:
            while True:
                match frame := await socket.poll(PING_SECONDS) or {}:
                    case {"type": "disconnect", "reason": "link_disabled"}:
                        raise refused("permission", "Socket Mode is disabled for this app")
                    case {"type": "disconnect"}:
                        is_expiring.set()
                    case {"envelope_id": envelope_id}:
                        event = await self._resolve_direct_chat(self._translate_envelope(frame))
                        await self._backfill.deliver([event])
                        # The ack can wait for a handler, which must not block other chats.
                        ack_tasks.add(task := asyncio.create_task(_ack_envelope(socket, inbox, event, envelope_id)))
                        task.add_done_callback(ack_tasks.discard)
                    case _:
                        await self._backfill.deliver([])
        finally:
            for task in ack_tasks:
                task.cancel()

    def _translate_envelope(self, frame: Json) -> Incoming:
        try:
            return self.translate(frame.get("payload", {}))[0]
        except ValueError:
            return Incoming(ascii(frame["envelope_id"]), target=find_target(frame.get("payload")) or NO_TARGET)


async def _ack_envelope(socket: WebSocket, inbox: Inbox, event: Incoming, envelope_id: object) -> None:
    with suppress(PlatformError, StoreError):  # Slack redelivers an envelope that has no ack.
        if await inbox.wait_for_ack(event):
            await socket.send({"envelope_id": envelope_id})
