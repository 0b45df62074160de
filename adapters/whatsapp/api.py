"""The Graph API client, and the classification of its errors."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from ...domain.failure import Failure, FailureKind
from ..call import PlatformError, refused
from ..http import Http, Response
from ..transport.foreign_responses import match_json_type

PAIR_INTERVAL_SECONDS = 6
"""The minimum average interval between messages to one user."""

_PAIR_RATE_LIMIT = 131056
_MAINTENANCE_CODES = (131057, 2494100)
_CODES_BY_KIND: dict[FailureKind, tuple[int, ...]] = {
    "auth": (0, 190),
    "rate_limit": (4, 613, 80007, 130429, 131048, 131208, 133016, _PAIR_RATE_LIMIT),
    "permission": (
        *(3, 10, *range(200, 300), 131005),  # The app's permissions.
        *(368, 130497, 131031, 131037, 131042, 131044, 131045, 131063, 131064, 133010),  # The account's state.
        *(130472, 131030, 131047, 131049, 131050, 137000),  # The recipient.
        *(131020, 131207, 131215),  # Groups.
        *(132068, 132069, 139000),  # Flows.
        *(138000, 138001, 138006, 138009, 138012, 138018),  # Call buttons and call permission requests.
    ),
    "not_found": (131026, 131041),
    "invalid_payload": (100, 131008, 131009, 131021, 131051, 131052, 131053, 131062, *range(132000, 132019)),
}
_KIND_BY_CODE = {code: kind for kind, codes in _CODES_BY_KIND.items() for code in codes}


class _ErrorData(Struct, frozen=True):
    details: str = ""


class GraphError(Struct):
    code: int
    message: str = ""
    title: str = ""
    error_data: _ErrorData = _ErrorData()

    def __str__(self) -> str:
        return f"{self.code} {self.message or self.title} {self.error_data.details}".strip()


class _ErrorResponse(Struct):
    error: GraphError


ERROR_FORMAT = match_json_type(_ErrorResponse)


class _Media(Struct):
    url: str


class GraphApi:
    def __init__(self, http: Http, token: str, api_url: URL, media_url: URL) -> None:
        self._http = http
        self._base_url = api_url
        self._media_origins = tuple((url.scheme, url.host, url.port) for url in (api_url, media_url))
        self._headers = {"Authorization": f"Bearer {token}"}

    async def request[T](self, method: str, path: str, response_type: type[T], **options: Any) -> T:
        response = await self._http.request(method, self._base_url / path, headers=self._headers, **options)
        if (body := response.parse(_ErrorResponse)) is not None:
            raise PlatformError(_classify_error(response, body.error))
        return response.json(response_type)

    async def download(self, media_id: str) -> bytes:
        if not media_id.isalnum():
            raise refused("not_found", f"{media_id!r} is not a WhatsApp media id")
        url = URL((await self.request("GET", media_id, _Media)).url, encoded=True)
        if (url.scheme, url.host, url.port) not in self._media_origins:
            raise refused("permission", f"the file is on {url.host}, which is not the host of media_url")
        return await self._http.download(url, headers=self._headers)


def _classify_error(response: Response, error: GraphError) -> Failure:
    """Classify by code, because Meta returns HTTP 400 even for its own server errors."""
    failure = response.failure(str(error))
    if error.code == _PAIR_RATE_LIMIT:
        return Failure(
            "rate_limit", failure.detail, not_posted=True, retry_after=PAIR_INTERVAL_SECONDS, is_chat_scoped=True
        )
    if kind := _KIND_BY_CODE.get(error.code):
        return replace(failure, kind=kind, not_posted=True, outage=False)
    is_outage = failure.outage or error.code in _MAINTENANCE_CODES
    return replace(failure, kind="transient", not_posted=False, outage=is_outage)
