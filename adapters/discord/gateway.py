"""The gateway client.

A connection receives Hello, sends Identify or Resume, and then sends heartbeats. Discord limits Identify requests per
day, so new sessions are throttled. After a fatal close code, every later attempt fails without connecting.
"""

import asyncio
import random
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic

import msgspec
from msgspec import Struct
from yarl import URL

from ...domain.failure import Failure
from ...domain.value import Json
from ..call import PlatformError, refused
from ..http import parse_server_time
from ..transport.websocket import Closed, WebSocket, connect
from .api import RestApi

IDENTIFY_INTERVAL_SECONDS = 5.0
RESERVED_SESSION_STARTS = 50
"""The unused part of the daily limit. Discord resets the token of a bot that exceeds the limit."""

_DISPATCH, _HEARTBEAT, _IDENTIFY, _RESUME, _RECONNECT, _INVALID_SESSION, _HELLO, _ACK = 0, 1, 2, 6, 7, 9, 10, 11
_MESSAGES_AND_REACTIONS = 1 << 9 | 1 << 10 | 1 << 12 | 1 << 13
_MESSAGE_CONTENT = 1 << 15
_RESUMABLE_CLOSE_CODE = 4000
"""Close codes 1000 and 1001 would invalidate the session."""
_SESSION_END_CODES = (4003, 4007, 4009)
_FATAL_CLOSE_CODES = {
    4004: "the token is invalid",
    4010: "the shard is invalid",
    4011: "the bot is in too many guilds for one connection",
    4012: "the API version is invalid",
    4013: "the intents are invalid",
    4014: "the Message Content intent is off: enable it in the developer portal, or set message_content = false",
}


class SessionEnded(PlatformError):
    def __init__(self) -> None:
        super().__init__(Failure("transient", "Discord ended the session; the next one will backfill from history"))


class Session(Struct, frozen=True):
    id: str
    url: str
    sequence: int


class _SessionStartLimit(Struct):
    total: int
    remaining: int
    reset_after: float
    """Milliseconds."""


class _GatewayBot(Struct):
    url: str
    session_start_limit: _SessionStartLimit


class _Hello(Struct):
    heartbeat_interval: float


class Connection:
    def __init__(self, socket: WebSocket, sequence: int | None) -> None:
        self._socket = socket
        self._sequence = sequence

    async def receive_dispatch(self) -> Json | None:
        """Return the next dispatch, or None for a heartbeat ACK."""
        while True:
            frame = await self._socket.receive()
            if (op := frame.get("op")) == _DISPATCH:
                self._sequence = frame["s"]
                return frame
            if op == _ACK:
                return None
            if op == _INVALID_SESSION and not frame.get("d"):
                raise SessionEnded
            if op in (_RECONNECT, _INVALID_SESSION):
                raise refused("transient", "Discord requested a reconnect")
            if op == _HEARTBEAT:
                await self._send_heartbeat()

    async def run_heartbeat(self, interval: float) -> None:
        # After a failed write the connection times out, which `receive_dispatch` reports.
        with suppress(PlatformError):
            await asyncio.sleep(interval * random.random())
            while True:
                await self._send_heartbeat()
                await asyncio.sleep(interval)

    async def _send_heartbeat(self) -> None:
        await self._socket.send({"op": _HEARTBEAT, "d": self._sequence})


class Gateway:
    def __init__(self, api: RestApi, token: str, message_content: bool) -> None:
        self._api = api
        self._token = token
        self._intents = _MESSAGES_AND_REACTIONS | (_MESSAGE_CONTENT if message_content else 0)
        self._identified_at = float("-inf")
        self._fatal_failure: Failure | None = None

    async def wait_for_session_start(self) -> tuple[str, float]:
        """Wait until an Identify is permitted. Return the gateway URL and the server time.

        Discord counts the session starts, so this also throttles a process in a crash loop.
        """
        self._raise_if_fatal()
        await asyncio.sleep(max(0.0, self._identified_at + IDENTIFY_INTERVAL_SECONDS - monotonic()))
        response = await self._api.request("GET", "/gateway/bot")
        gateway = response.json(_GatewayBot)
        limit = gateway.session_start_limit
        available, reset_seconds = limit.remaining - RESERVED_SESSION_STARTS, limit.reset_after / 1000
        if available <= 0:
            detail = f"only {limit.remaining} new sessions remain today: this bot is reconnecting repeatedly"
            raise PlatformError(Failure("rate_limit", detail, not_posted=True, retry_after=reset_seconds))
        if limit.remaining < limit.total / 2:
            await asyncio.sleep(reset_seconds / available)
        return gateway.url, parse_server_time(response.headers.get("Date"))

    @asynccontextmanager
    async def open(self, url: str, session: Session | None) -> AsyncIterator[Connection]:
        self._raise_if_fatal()
        address = URL(url).with_query(v=10, encoding="json")
        try:
            async with connect(self._api.http, address, close_code=_RESUMABLE_CLOSE_CODE) as socket:
                hello = await socket.receive()
                if hello.get("op") != _HELLO:
                    raise refused("transient", "the first gateway frame was not Hello")
                interval = msgspec.convert(hello["d"], _Hello).heartbeat_interval / 1000
                socket.idle = 2 * interval
                await socket.send(self._build_handshake(session))
                connection = Connection(socket, session.sequence if session else None)
                heartbeat_task = asyncio.create_task(connection.run_heartbeat(interval))
                try:
                    yield connection
                finally:
                    heartbeat_task.cancel()
        except Closed as closed:
            if closed.code in _FATAL_CLOSE_CODES:
                detail = f"{_FATAL_CLOSE_CODES[closed.code]} ({closed.code}); fix the cause and restart"
                self._fatal_failure = Failure("auth", detail, not_posted=True)
                self._raise_if_fatal()
            if closed.code in _SESSION_END_CODES:
                raise SessionEnded from None
            raise

    def _build_handshake(self, session: Session | None) -> Json:
        if session is not None:
            return {"op": _RESUME, "d": {"token": self._token, "session_id": session.id, "seq": session.sequence}}
        self._identified_at = monotonic()
        properties = {"os": sys.platform, "browser": "sendledger", "device": "sendledger"}
        return {"op": _IDENTIFY, "d": {"token": self._token, "intents": self._intents, "properties": properties}}

    def _raise_if_fatal(self) -> None:
        if self._fatal_failure is not None:
            raise PlatformError(self._fatal_failure)
