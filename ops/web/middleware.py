"""Request validation, security headers, and the mapping from errors to HTTP statuses."""

from collections import Counter
from collections.abc import Collection, Mapping
from ipaddress import ip_address
from urllib.parse import urlsplit

import msgspec
from aiohttp import web

from ...domain import errors
from ...domain.public_positions import UnknownPosition

MAX_BODY_BYTES = 16 << 20

_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    # With `no-referrer`, a browser would omit the origin from the console's own form posts.
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_STATUS_BY_ERROR = (
    (errors.MessageErased, 410),
    (errors.NotFound, 404),
    (errors.InvalidConfig, 503),
    (errors.KeyReused, 409),
    (errors.IllegalMove, 409),
    (UnknownPosition, 409),
    (errors.InvalidInput, 422),
)


class HttpError(Exception):
    def __init__(self, status: int, reason: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(reason)
        self.status = status
        self.headers = headers or {}


EXPECTED_ERRORS = (HttpError, errors.SendledgerError, web.HTTPClientError)


def to_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        return HttpError(413, (error.text or error.reason).lower())
    if isinstance(error, web.HTTPMethodNotAllowed):
        return HttpError(405, error.reason.lower(), {"Allow": error.headers["Allow"]})
    if isinstance(error, web.HTTPException):
        return HttpError(error.status, error.reason.lower())
    statuses = (status for error_type, status in _STATUS_BY_ERROR if isinstance(error, error_type))
    return HttpError(next(statuses, 503), str(error))


def parse_fields[T](fields: Mapping[str, object], into: type[T]) -> T:
    """Convert query or form `fields` to the type `into`. An empty field counts as absent."""
    if repeated := [name for name, count in Counter(name for name, _ in fields.items()).items() if count > 1]:
        raise errors.InvalidInput(f"{repeated[0]!a} occurs more than once")
    try:
        return msgspec.convert({name: value for name, value in fields.items() if value != ""}, into, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise errors.InvalidInput(str(error).replace("`$.", "`")) from None


def create_json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(value), content_type="application/json")


async def read_form(request: web.Request) -> dict[str, str]:
    if request.content_type != "application/x-www-form-urlencoded":
        raise HttpError(415, "a form must be URL-encoded")
    try:
        return {name: str(value) for name, value in (await request.post()).items()}
    except ValueError, LookupError:
        raise HttpError(400, "the form cannot be decoded") from None


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    for name, value in _SECURITY_HEADERS.items():
        response.headers.setdefault(name, value)


def check_host(request: web.Request, names: Collection[str]) -> None:
    """DNS rebinding needs a host name that the attacker controls, so any IP address is allowed."""
    try:
        host = urlsplit(f"//{request.host}").hostname or ""
        if host != "localhost" and host not in names:
            ip_address(host)
    except ValueError:
        raise HttpError(421, f"the host {request.host!a} is not allowed: add it with --allow-host") from None


def check_same_origin(request: web.Request) -> None:
    if (site := request.headers.get("Sec-Fetch-Site")) is not None:
        is_same_origin = site in ("same-origin", "none")
    else:
        is_same_origin = request.headers.get("Origin") in (None, f"http://{request.host}", f"https://{request.host}")
    if not is_same_origin:
        raise HttpError(403, "the form was posted from another origin, and nothing was changed")


def check_can_write(can_write: bool) -> None:
    if not can_write:
        raise HttpError(403, "this token is read-only")
