"""A WebSocket client for JSON frames. It never reconnects: the listener raises, and the engine restarts it."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

import aiohttp
import msgspec
from yarl import URL

from ...domain.failure import Failure
from ...domain.value import Json
from ..call import PlatformError
from ..http import MAX_RESPONSE_BYTES, Http

_CLOSE_TIMEOUT_SECONDS = 1.0


class Closed(PlatformError):
    """The connection ended, with close `code` or None. The peer's reason is omitted: it may contain a credential."""

    def __init__(self, code: int | None) -> None:
        reason = "was disconnected" if code is None else f"was closed with code {code}"
        super().__init__(Failure("transient", f"the websocket {reason}", outage=True))
        self.code = code


class WebSocket:
    def __init__(self, http: Http, socket: aiohttp.ClientWebSocketResponse, idle: float) -> None:
        self._http, self._socket = http, socket
        self._received_at = asyncio.get_running_loop().time()
        self.idle = idle
        """Seconds without a frame after which the connection counts as dead."""

    async def send(self, frame: object) -> None:
        """Send `frame` as JSON. Raise `PlatformError` if the connection fails or blocks for `idle` seconds."""
        try:
            async with asyncio.timeout(self.idle):
                return await self._socket.send_frame(msgspec.json.encode(frame), aiohttp.WSMsgType.TEXT)
        except (OSError, aiohttp.ClientError) as error:
            failure = self._http.classify_connection_error(error, written=True)
        raise PlatformError(failure)

    async def receive(self) -> Json:
        """Return the next JSON object, or raise `PlatformError`. Skip other frames, which a reconnect would repeat."""
        while (frame := await self.poll(self.idle)) is None:
            pass
        return frame

    async def poll(self, seconds: float) -> Json | None:
        """Like `receive`, but return None after `seconds`, so that the caller can send a heartbeat."""
        time = asyncio.get_running_loop().time
        idle_deadline = self._received_at + self.idle
        # A frame that arrived while the caller was busy is read before either timeout applies.
        with suppress(TimeoutError):
            async with asyncio.timeout_at(min(time() + seconds, idle_deadline)):
                while (frame := self._parse_frame(await self._socket.receive())) is None:
                    pass
                self._received_at = time()
                return frame
        if time() >= idle_deadline:
            raise PlatformError(Failure("transient", f"the websocket was silent for {self.idle:g} s", outage=True))
        return None

    def _parse_frame(self, message: aiohttp.WSMessage) -> Json | None:
        if message.type is aiohttp.WSMsgType.ERROR:
            raise PlatformError(self._http.classify_connection_error(message.data, written=True))
        if message.type not in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
            raise Closed(message.data if message.type is aiohttp.WSMsgType.CLOSE else None)
        try:
            frame = json.loads(message.data)  # msgspec would reject the whole frame for one lone surrogate.
        except ValueError, RecursionError:
            return None
        return frame if isinstance(frame, dict) else None


@asynccontextmanager
async def connect(
    http: Http,
    url: URL | str,
    *,
    headers: Mapping[str, str] | None = None,
    idle: float = 90.0,
    limit: int = MAX_RESPONSE_BYTES,
    close_code: int = 1000,
    ping_interval: float | None = None,
) -> AsyncIterator[WebSocket]:
    """Open a WebSocket to `url`, or raise `PlatformError`. Close it with `close_code` on exit.

    `limit` bounds a frame's bytes. Pings get a pong, and do not reset the `idle` timeout. With a `ping_interval`, a
    ping is sent after that many seconds of silence, and the connection fails without a pong in half that time.
    """
    socket = await http.upgrade(url, headers, limit, ping_interval)
    try:
        yield WebSocket(http, socket, idle)
    finally:
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
                await socket.close(code=close_code)
