"""The shared HTTP transport.

It sends each request at most once, and tracks whether any byte may have been written. Only a failure before that point,
or a rejection by the platform, is reported as `not_posted`.
"""

import asyncio
import math
import re
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from io import BytesIO
from typing import NamedTuple, Self

import aiohttp
import msgspec
from yarl import URL

from ..domain.errors import InvalidConfig
from ..domain.failure import Failure, FailureKind
from ..domain.limits import MAX_ATTACHMENT_BYTES, MIB
from .call import Call, PlatformError
from .support.redaction import Secrets
from .transport.connection_pool import REDIRECT_STATUSES, ConnectionPool, Request, find_proxy, get_redirect_location
from .transport.foreign_responses import BodyFormat, ErrorFormat, ForeignResponseClassifier, is_foreign
from .transport.instrumentation import suppress_http_instrumentation

MAX_RESPONSE_BYTES = 16 * MIB
MAX_DETAIL_LENGTH = 300
_MAX_REDACTED_LENGTH = 16_384
"""How much of an error body is redacted before it is truncated to `MAX_DETAIL_LENGTH`."""
_LARGE_REQUEST_BYTES = 65_536
_MAX_REDIRECTS = 10
_URL = re.compile(r"\b(?:https?|wss?)://\S+")
_REJECTION_KINDS: dict[int, FailureKind] = {
    **dict.fromkeys((301, 307, 308, 404, 410), "not_found"),
    **dict.fromkeys((407, 408, 421, 425), "transient"),
    401: "auth",
    403: "permission",
    429: "rate_limit",
}


class Upload(NamedTuple):
    """A file in a multipart form."""

    name: str
    content: bytes
    content_type: str = "application/octet-stream"


@dataclass(slots=True)
class Response:
    """A complete HTTP response, with its body decompressed. `secrets` are redacted from its failures."""

    status: int
    headers: Mapping[str, str]
    body: bytes
    secrets: Secrets

    def __repr__(self) -> str:
        return f"Response({self.status}, {len(self.body)} bytes)"

    @property
    def ok(self) -> bool:
        """Whether `status` is 2xx."""
        return 200 <= self.status < 300

    @property
    def retry_after(self) -> float | None:
        """The `Retry-After` header in seconds, whether it holds a number or a date."""
        header = self.headers.get("Retry-After", "")
        try:
            seconds = float(header)
        except ValueError:
            try:
                seconds = (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds()
            except ValueError, TypeError:
                return None
        return max(0.0, seconds) if math.isfinite(seconds) else None

    def parse[T](self, into: type[T]) -> T | None:
        """Return the JSON body decoded as `into`, or None if it does not match."""
        try:
            return msgspec.json.decode(self.body, type=into)
        except msgspec.DecodeError, UnicodeDecodeError:
            return None

    def raise_for_status(self) -> Self:
        """Return this response, or raise `PlatformError` with the default classification of an error status."""
        if not self.ok:
            raise PlatformError(self.failure())
        return self

    def json[T](self, into: type[T]) -> T:
        """Return the JSON body decoded as `into`. Raise `PlatformError` for an error status or a mismatch."""
        self.raise_for_status()
        if (value := self.parse(into)) is None:
            # The body is omitted: it can contain a credential that is not yet registered for redaction.
            raise PlatformError(self.failure(f"response body does not match {getattr(into, '__name__', into)}"))
        return value

    def failure(self, detail: str | None = None) -> Failure:
        """Return the default classification of `status`. `detail` replaces the body in the redacted description."""
        status = self.status
        if detail is None:
            detail = self.body[:_MAX_REDACTED_LENGTH].decode(errors="replace")
        redacted = self.secrets.redact(detail[:_MAX_REDACTED_LENGTH])
        detail = " ".join(f"HTTP {status} {redacted[:MAX_DETAIL_LENGTH]}".split())
        if status >= 500:
            return Failure("transient", detail, retry_after=self.retry_after, outage=502 <= status <= 504)
        if status == 409:
            return Failure("conflict", detail)
        if status >= 400 or status in _REJECTION_KINDS:
            kind = _REJECTION_KINDS.get(status, "invalid_payload")
            return Failure(kind, detail, not_posted=True, retry_after=self.retry_after, http_status=status)
        # This includes 302 and 303, which can follow a request that took effect.
        return Failure("unknown", detail)


def parse_server_time(date_header: str | None) -> float:
    """Return `date_header` as Unix time, or the local time if it is invalid. A platform's timestamps use that clock."""
    try:
        return parsedate_to_datetime(date_header or "").timestamp()
    except ValueError:
        return time.time()


def base_url(url: str, setting: str = "api_url") -> URL:
    """Parse `url`, or raise `InvalidConfig` that names `setting`. The error omits `url`, which may be secret."""
    try:
        parsed = URL(url.rstrip("/"))
    except ValueError, AttributeError:
        parsed = URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise InvalidConfig(f"{setting} must be an address that starts with https:// or http://")
    return parsed


class Http:
    """One adapter's connection pool. It stores no cookies, never retries, and raises only `PlatformError`."""

    def __init__(
        self,
        secrets: Secrets,
        *,
        headers: Mapping[str, str] | None = None,
        timeout: float = 30.0,
        ca_file: str | None = None,
        error_format: ErrorFormat | None = None,
    ) -> None:
        """`secrets` are redacted from errors, `headers` go with every request, and `timeout` applies without a call.

        The certificates in `ca_file` replace the system's; an unusable file raises `InvalidConfig`. An error response
        that does not match `error_format` is foreign: it did not come from the platform.
        """
        try:
            self._ssl_context = ssl.create_default_context(cafile=ca_file) if ca_file else None
        except OSError as error:
            raise InvalidConfig(f"cannot use ca_file {ca_file}: {error.strerror}") from None
        self._secrets, self._headers, self._timeout, self._error_format = secrets, headers, timeout, error_format
        self._classifier = ForeignResponseClassifier()
        self._pool: ConnectionPool | None = None
        self._websocket_session: aiohttp.ClientSession | None = None

    async def request(
        self,
        method: str,
        url: URL | str,
        *,
        call: Call | None = None,
        json: object = None,
        form: Mapping[str, str | Upload] | None = None,
        data: bytes | None = None,
        content_type: str = "application/octet-stream",
        params: Mapping[str, str | int] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
        limit: int = MAX_RESPONSE_BYTES,
        follow_redirects: bool = False,
        body_format: BodyFormat = "json",
    ) -> Response:
        """Return the platform's response, whatever its status. Pass `call` with any request that can post.

        The body is `json`, `form` (multipart if it contains an `Upload`) or `data` of `content_type`.
        `follow_redirects` applies only to a GET without custom headers. Raise `PlatformError` for a connection error, a
        timeout, a response over `limit` bytes, or a foreign response, which `body_format` helps to recognise.
        """
        if call is not None:
            call.mark_not_written()
        elif timeout is None:
            timeout = self._timeout
        request = Request(method.upper(), headers, call, limit)
        request.follows_redirects = follow_redirects and request.method == "GET" and not (headers or self._headers)
        try:
            request.body, request.content_type = _build_body(json, form, data, content_type)
            send = self._follow_redirects if request.follows_redirects else self._send_request
            pending = send(request, URL(url).extend_query(params) if params else URL(url))
            response = await (pending if timeout is None else asyncio.wait_for(pending, timeout))
            if not is_foreign(response.status, response.headers, response.body, body_format, self._error_format):
                if call is not None and response.ok:
                    self._classifier.record_success(call.key)
                return response
            failure = self._classify_foreign(response, call, is_large=data is not None or _is_large(request))
        except PlatformError as error:
            failure = error.failure
        except Exception as error:
            failure = self.classify_connection_error(error, request.is_written or bool(call and call.written))
        # Raised outside the handlers so that it has no `__context__`: aiohttp's errors contain the URL and headers.
        raise PlatformError(failure)

    async def download(
        self,
        url: URL | str,
        *,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
        limit: int = MAX_ATTACHMENT_BYTES,
    ) -> bytes:
        """Return the file at `url`, of at most `limit` bytes, or raise `PlatformError`. See `request`."""
        response = await self.request(
            "GET", url, headers=headers, timeout=timeout, limit=limit, follow_redirects=True, body_format="file"
        )
        return response.raise_for_status().body

    async def upgrade(
        self, url: URL | str, headers: Mapping[str, str] | None, limit: int, ping_interval: float | None = None
    ) -> aiohttp.ClientWebSocketResponse:
        """Perform the handshake for `websocket.connect`, without following redirects."""
        # Not the session's default headers, which aiohttp also sends to a proxy, outside the TLS tunnel.
        headers = {name.title(): value for name, value in {**(self._headers or {}), **(headers or {})}.items()}
        try:
            async with asyncio.timeout(self._timeout):
                proxy = find_proxy(URL(url))
                # With `autoclose`, aiohttp would reply with close code 1000, which ends a session on some platforms.
                with suppress_http_instrumentation():
                    return await self._get_websocket_session().ws_connect(
                        url, headers=headers, max_msg_size=limit, proxy=proxy, autoclose=False, heartbeat=ping_interval
                    )
        except aiohttp.WSServerHandshakeError as error:
            response = Response(error.status, error.headers or {}, b"", self._secrets)
            # aiohttp discards the body of a failed handshake, so only the content type identifies an error page.
            if response.headers.get("Content-Type", "").startswith("text/html") and response.status != 429:
                failure = self._classify_foreign(response, None, is_large=False)
            else:
                failure = response.failure("instead of a websocket upgrade")
        except Exception as error:
            failure = self.classify_connection_error(error, written=False)
        raise PlatformError(failure)

    async def close(self) -> None:
        """Close all connections. The next request opens new ones."""
        clients, self._pool, self._websocket_session = (self._pool, self._websocket_session), None, None
        for client in clients:
            if client is not None:
                await client.close()

    async def _send_request(self, request: Request, url: URL) -> Response:
        if self._pool is None:
            self._pool = ConnectionPool(self._ssl_context, self._headers)
        return Response(*await self._pool.send_request(request, url), self._secrets)

    async def _follow_redirects(self, request: Request, url: URL) -> Response:
        for _ in range(_MAX_REDIRECTS):
            response = await self._send_request(request, url)
            if not (location := get_redirect_location(response.status, response.headers)):
                return response
            next_url = url.join(URL(location))
            keeps_credentials = url.user and not next_url.user and next_url.origin() == url.origin()
            url = next_url.with_user(url.user).with_password(url.password) if keeps_credentials else next_url
        raise aiohttp.ClientError(f"the URL redirects {_MAX_REDIRECTS} times or more")

    def _classify_foreign(self, response: Response, call: Call | None, *, is_large: bool) -> Failure:
        # The body of a success is omitted: it can contain a credential that is not yet registered as one.
        detail = response.failure("" if response.ok else None).detail
        call_key = call.key if call else None
        return self._classifier.classify(response.status, detail, response.retry_after, call_key, is_large)

    def _get_websocket_session(self) -> aiohttp.ClientSession:
        if self._websocket_session is None:
            self._websocket_session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, ssl=self._ssl_context or True),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(),
                middlewares=[_send_handshake_once],
            )
        return self._websocket_session

    def classify_connection_error(self, error: Exception, written: bool) -> Failure:
        """Classify a connection `error`, without its URL or credentials. `written` is whether a request was sent."""
        redacted = " ".join(_URL.sub("[url]", self._secrets.redact(str(error))).split())
        detail = f"{type(error).__name__}: {redacted[:MAX_DETAIL_LENGTH]}".removesuffix(": ")
        # A certificate verification error is both a ValueError and an OSError, and is an outage.
        if not written and isinstance(error, ValueError | TypeError) and not isinstance(error, OSError):
            return Failure("invalid_payload", detail, not_posted=True)
        return Failure("transient", detail, not_posted=not written, outage=True)


async def _send_handshake_once(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Replace the results after which `ws_connect` would send the request again. It has no option to disable that."""
    try:
        response = await handler(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError(str(error)) from None
    if response.status in REDIRECT_STATUSES:
        response.close()
        raise aiohttp.ClientConnectionError(f"HTTP {response.status} instead of a websocket upgrade")
    return response


def _build_body(
    json: object, form: Mapping[str, str | Upload] | None, data: bytes | None, content_type: str
) -> tuple[bytes | aiohttp.Payload, str | None]:
    """Return the body and its content type."""
    if json is not None:
        data, content_type = msgspec.json.encode(json), "application/json"
    if data is not None:
        return aiohttp.BytesIOPayload(BytesIO(data)) if len(data) > _LARGE_REQUEST_BYTES else bytes(data), content_type
    if form is None:
        return b"", None
    fields = aiohttp.FormData(quote_fields=False)
    for name, value in form.items():
        if isinstance(value, Upload):
            filename = re.sub(r"[\x00-\x1f\x7f]", " ", value.name)
            fields.add_field(name, BytesIO(value.content), filename=filename, content_type=value.content_type)
        else:
            fields.add_field(name, value)
    payload = fields()
    return payload, payload.content_type


def _is_large(request: Request) -> bool:
    return isinstance(request.body, aiohttp.MultipartWriter) or request.body_size > _LARGE_REQUEST_BYTES
