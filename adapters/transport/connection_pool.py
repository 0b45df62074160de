"""Sends one HTTP request at a time over a pooled connection, and reports when its first byte is written.

aiohttp provides the pool, DNS, TLS, proxy tunnels, header serialisation and the response parser. Its `ClientSession` is
not used for requests: it resends some by itself, hides the moment of the write, and adds half to the CPU time of each.
These interfaces are below aiohttp's documented ones, so its minor version is pinned.
"""

import asyncio
import select
import ssl
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from urllib.request import getproxies, proxy_bypass
from weakref import WeakSet

import aiohttp
from aiohttp import hdrs
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import StreamWriter
from yarl import URL

from ...domain.failure import Failure
from ..call import Call, PlatformError

KEEP_ALIVE_SECONDS = 4.0
"""Common servers close an idle connection after 5 s, and a request that races the close has an unknown outcome."""

REDIRECT_STATUSES = (301, 302, 303, 307, 308)

_MAX_CACHED_ORIGINS = 256
_GZIP_WBITS = 16 + zlib.MAX_WBITS
_URL_REQUIREMENT = "must have a host and the scheme http or https"
_NO_TIMEOUT = aiohttp.ClientTimeout()

type RawResponse = tuple[int, Mapping[str, str], bytes]
"""The status, the headers and the decompressed body."""


@dataclass(slots=True)
class Request:
    method: str
    headers: Mapping[str, str] | None
    call: Call | None
    max_response_bytes: int
    body: bytes | aiohttp.Payload = b""
    """`bytes` are written at once, and a `Payload` in chunks, so that it does not block the event loop."""
    content_type: str | None = None
    follows_redirects: bool = False
    """Whether the caller follows redirects. The body of a redirect is then not read."""
    is_written: bool = False
    """Whether any byte may have been written."""

    @property
    def body_size(self) -> int:
        size = len(self.body) if isinstance(self.body, bytes) else self.body.size
        assert size is not None
        return size


def find_proxy(url: URL) -> URL | None:
    """Return the environment's proxy for `url`. aiohttp's `trust_env` would use a thread for each request."""
    host, scheme = url.raw_host or "", url.scheme.replace("ws", "http")
    is_direct = host in ("localhost", "127.0.0.1", "::1") or proxy_bypass(host)
    if is_direct or not (address := getproxies().get(scheme)):
        return None
    with suppress(ValueError):
        if _is_http_url(proxy := URL(address if "://" in address else f"http://{address}")):
            return proxy
    # Not a `ValueError`, which would fail the message. The address is omitted, because it can contain a password.
    raise aiohttp.ClientConnectionError(f"{scheme.upper()}_PROXY {_URL_REQUIREMENT}")


def get_redirect_location(status: int, headers: Mapping[str, str]) -> str | None:
    return headers.get(hdrs.LOCATION) if status in REDIRECT_STATUSES else None


def _is_http_url(url: URL) -> bool:
    return url.scheme in ("http", "https") and bool(url.raw_host)


class _StrictResponseHandler(ResponseHandler):
    """aiohttp does not pass a parse error to the body that is being read, so its reader would wait forever."""

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        error, body = self.exception(), self._payload
        if error is not None and body is not None and not body.is_eof():
            body.set_exception(error)


def create_connector(ssl_context: ssl.SSLContext | None) -> aiohttp.TCPConnector:
    """Return a connector for the running event loop, on which a malformed body fails its reader."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS, ssl=ssl_context or True)
    handler_type: type[ResponseHandler] = _StrictResponseHandler
    connector._factory = partial(handler_type, loop=asyncio.get_running_loop())
    return connector


class ConnectionPool:
    """Belongs to the running event loop. It never resends a request, follows no redirect and stores no cookies."""

    def __init__(self, ssl_context: ssl.SSLContext | None, default_headers: Mapping[str, str] | None) -> None:
        self._connector = create_connector(ssl_context)
        self._default_headers = default_headers or {}
        self._loop = asyncio.get_running_loop()
        self._used_protocols: WeakSet[ResponseHandler] = WeakSet()
        self._get_origin = lru_cache(_MAX_CACHED_ORIGINS)(self._create_origin)

    async def send_request(self, request: Request, url: URL) -> RawResponse:
        """After an exception or a cancellation, no further byte of `request` is passed to the operating system."""
        origin = self._get_origin(url.scheme, url.raw_authority)
        connection, protocol = await self._acquire_connection(origin)
        upload: asyncio.Task[None] | None = None
        is_complete = False
        try:
            protocol.set_response_params(
                skip_payload=request.method == "HEAD", read_until_eof=True, auto_decompress=False
            )
            writer = StreamWriter(protocol, self._loop)
            await _buffer_headers(writer, request, url, origin)
            if request.call is not None:
                request.call.mark_written()
            request.is_written = True
            if isinstance(request.body, bytes):
                await writer.write(request.body, drain=False)
            else:
                # The response is read meanwhile, because a server can reject a large body without reading it.
                upload = self._loop.create_task(_write_payload(writer, request.body, protocol), eager_start=True)
            response = await _read_response(protocol, request)
            is_complete = upload is None or upload.done()
            return response
        finally:
            if not is_complete:
                if upload is not None:
                    upload.cancel()
                protocol.force_close()
                protocol.abort()  # Unlike `close`, this discards the write buffer.
            connection.release()

    async def close(self) -> None:
        await self._connector.close()

    def _create_origin(self, scheme: str, authority: str) -> aiohttp.ClientRequest:
        """Return a request that is never sent. It has the connector's parameters and the origin's common headers."""
        url = URL.build(scheme=scheme, authority=authority, encoded=True)
        if not _is_http_url(url):
            raise ValueError(f"the URL {_URL_REQUIREMENT}")
        origin = aiohttp.ClientRequest("GET", url, loop=self._loop, proxy=find_proxy(url))
        origin.headers[hdrs.ACCEPT_ENCODING] = "gzip"
        origin.headers.update(self._default_headers)
        return origin

    async def _acquire_connection(self, origin: aiohttp.ClientRequest) -> tuple[Connection, ResponseHandler]:
        while True:
            connection = await self._connector.connect(origin, [], _NO_TIMEOUT)
            protocol = connection.protocol
            assert protocol is not None
            if protocol not in self._used_protocols:
                self._used_protocols.add(protocol)
                return connection, protocol
            if _is_reusable(protocol):
                return connection, protocol
            connection.close()


def _is_reusable(protocol: ResponseHandler) -> bool:
    """An idle socket that is readable was closed by its peer, even if the event loop has not processed that yet."""
    socket = protocol.transport.get_extra_info("socket") if protocol.transport else None
    if socket is None or protocol.should_close:
        return False
    if not hasattr(select, "poll"):  # Windows
        return not select.select([socket], [], [], 0)[0]
    poller = select.poll()
    poller.register(socket, select.POLLIN)
    return not poller.poll(0)


async def _buffer_headers(writer: StreamWriter, request: Request, url: URL, origin: aiohttp.ClientRequest) -> None:
    """Raise `ValueError` for a control character. `writer` sends nothing until the body is written."""
    headers = origin.headers.copy()
    if request.content_type is not None or request.method in origin.POST_METHODS:
        headers.setdefault(hdrs.CONTENT_TYPE, request.content_type or "application/octet-stream")
    if request.content_type is not None or request.method not in origin.GET_METHODS:
        headers[hdrs.CONTENT_LENGTH] = str(request.body_size)
    if request.headers:
        headers.update(request.headers)
    target = url.raw_path_qs
    if origin.proxy is not None and not origin.is_ssl():
        target = f"http://{url.host_port_subcomponent}{target}"
    await writer.write_headers(f"{request.method} {target} HTTP/1.1", headers)


async def _write_payload(writer: StreamWriter, payload: aiohttp.Payload, protocol: ResponseHandler) -> None:
    try:
        await payload.write(writer)
        await writer.write_eof()
    except Exception as error:
        protocol.set_exception(error)


async def _read_response(protocol: ResponseHandler, request: Request) -> RawResponse:
    message, stream = await protocol.read()
    while 100 <= message.code < 200 and message.code != 101:  # An interim response, such as 103 Early Hints.
        message, stream = await protocol.read()
    if request.follows_redirects and get_redirect_location(message.code, message.headers):
        return message.code, message.headers, b""  # The connector closes a connection whose response is incomplete.
    chunks, size = [], 0
    while not stream.at_eof():
        chunks.append(chunk := await stream.readany())
        _check_size(size := size + len(chunk), request.max_response_bytes)
    if (error := stream.exception()) is not None:
        raise error
    body = b"".join(chunks)
    if body and message.compression:
        body = _decompress_gzip(body, request.max_response_bytes)
    return message.code, message.headers, body


def _decompress_gzip(body: bytes, max_bytes: int) -> bytes:
    """aiohttp's own decompressor would return a truncated stream as a success."""
    decompressor = zlib.decompressobj(_GZIP_WBITS)
    content = decompressor.decompress(body, max_bytes + 1)
    _check_size(len(content), max_bytes)
    if not decompressor.eof or decompressor.unused_data:
        raise ValueError("the gzip response body is truncated, or has trailing data")
    return content


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise PlatformError(Failure("unknown", f"the response body exceeds the limit of {max_bytes} bytes"))
