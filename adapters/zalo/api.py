"""The Zalo Bot API client."""

from dataclasses import replace as replace_dataclass
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from ...domain.value import Json
from ..call import Call, PlatformError
from ..http import Http

_AMBIGUOUS_CODES = (403, 408)  # Zalo reportedly also returns 403 for its internal errors.


class _ResponseBody(Struct):
    ok: bool
    result: Any = None
    error_code: int = 0
    description: str = ""


class BotApi:
    def __init__(self, http: Http, url: URL) -> None:
        self.http, self._url = http, url

    async def request(self, method: str, fields: Json, call: Call | None = None) -> Any:
        response = await self.http.request("POST", self._url / method, call=call, json=fields)
        body = response.parse(_ResponseBody)
        if body is not None and body.ok:
            return body.result
        # An error can have HTTP status 200. An `error_code` that is not an HTTP status has no known meaning.
        code = body.error_code if body is not None and body.error_code else response.status
        detail = f"{body.error_code} {body.description}" if body else None
        failure = replace_dataclass(response, status=code if 400 <= code < 600 else 200).failure(detail)
        raise PlatformError(replace(failure, not_posted=False) if code in _AMBIGUOUS_CODES else failure)
