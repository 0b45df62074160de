"""A server-sent events client. It never reconnects: the listener raises, and the engine restarts it."""

import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError
from yarl import URL

from ...domain.failure import Failure
from ...domain.value import Json
from ..call import PlatformError
from ..http import MAX_RESPONSE_BYTES, Http, Response
from .connection_pool import create_connector, find_proxy
from .instrumentation import suppress_http_instrumentation

_CONNECTION_ERRORS = (OSError, aiohttp.ClientError, HttpProcessingError)


class ServerEvent(NamedTuple):
    id: str | None = None
    data: Json | None = None
    """None for a keep-alive, and for data that is not a JSON object."""


class EventStream:
    def __init__(self, http: Http, content: aiohttp.StreamReader) -> None:
        self._http, self._content = http, content

    async def read_event(self) -> ServerEvent:
        """Return the next event or keep-alive. Raise `PlatformError` if the stream ends or fails."""
        id, lines = None, list[bytes]()
        while line := await self._read_line():
            name, _, value = line.partition(b":")
            if name == b"data":
                lines.append(value)
            elif name == b"id":
                id = value.strip().decode(errors="replace")
            elif not (name or lines or id):
                break
        with suppress(ValueError, RecursionError):
            if isinstance(data := json.loads(b"\n".join(lines)), dict):
                return ServerEvent(id, data)
        return ServerEvent(id)

    async def _read_line(self) -> bytes:
        try:
            if line := await self._content.readline(max_line_length=MAX_RESPONSE_BYTES):
                return line.rstrip(b"\r\n")
            failure = Failure("transient", "the event stream ended", outage=True)
        except _CONNECTION_ERRORS as error:
            failure = self._http.classify_connection_error(error, written=True)
        raise PlatformError(failure)


class StreamingHttp(Http):
    @asynccontextmanager
    async def open_event_stream(
        self,
        url: URL,
        *,
        headers: Mapping[str, str] | None = None,
        last_event_id: str | None = None,
        idle: float = 60.0,
    ) -> AsyncIterator[EventStream]:
        """Open the stream at `url`, without redirects. Raise `PlatformError`, also after `idle` seconds of silence.

        A server that keeps a backlog first replays the events after `last_event_id`.
        """
        timeout = aiohttp.ClientTimeout(connect=self._timeout, sock_read=idle)
        headers = {"Accept": "text/event-stream", **(headers or {})}
        if last_event_id is not None:
            headers["Last-Event-ID"] = last_event_id
        connector, cookie_jar = create_connector(self._ssl_context), aiohttp.DummyCookieJar()
        async with aiohttp.ClientSession(connector=connector, timeout=timeout, cookie_jar=cookie_jar) as session:
            try:
                with suppress_http_instrumentation():
                    response = await session.get(url, headers=headers, allow_redirects=False, proxy=find_proxy(url))
            except _CONNECTION_ERRORS as error:
                failure = self.classify_connection_error(error, written=False)
            else:
                async with response:
                    if response.status == 200:
                        yield EventStream(self, response.content)
                        return
                failure = Response(response.status, response.headers, b"", self._secrets).failure("instead of events")
        raise PlatformError(failure)
