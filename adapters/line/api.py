"""The Messaging API client and the classification of its errors."""

from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from ...domain.failure import Failure
from ...domain.limits import MAX_ATTACHMENT_BYTES
from ...domain.value import Json
from ..call import Call, PlatformError, refused
from ..http import Http, Response
from ..support.redaction import Secrets
from ..transport.foreign_responses import match_any, match_json_type
from ..transport.oauth import OAUTH_ERROR_FORMAT, parse_grant
from ..transport.token_cache import AccessToken, Grant

INVALID_REPLY_TOKEN = "Invalid reply token"
_MONTHLY_LIMIT = "monthly limit"


class _ErrorDetail(Struct):
    message: str = ""
    property: str = ""


class _Error(Struct):
    message: str
    details: tuple[_ErrorDetail, ...] = ()


class _Quota(Struct):
    value: int | None = None


class _Consumption(Struct, rename="camel"):
    total_usage: int


ERROR_FORMAT = match_any(match_json_type(_Error), OAUTH_ERROR_FORMAT)


class MessagingApi:
    def __init__(self, http: Http, secrets: Secrets, api_url: URL, data_url: URL, login: str | tuple[str, str]) -> None:
        """`login` is a long-lived token, or the channel id and channel secret."""
        self.http, self._url, self._data_url = http, api_url, data_url
        self._token = login if isinstance(login, str) else AccessToken(partial(self._fetch_token, *login), secrets)

    async def get(self, path: str) -> Response:
        return await self._request("GET", self._url / "v2/bot" / path)

    async def post(self, path: str, json: Json, call: Call | None = None, retry_key: str | None = None) -> Response:
        try:
            return await self._request("POST", self._url / "v2/bot" / path, call, retry_key, json=json)
        except PlatformError as error:
            if _MONTHLY_LIMIT in error.failure.detail and await self._is_quota_exhausted():
                raise PlatformError(replace(error.failure, kind="permission")) from None
            raise

    async def download(self, message_id: str) -> bytes:
        if not message_id.isalnum():
            raise refused("not_found", f"{message_id!r} is not a LINE message id")
        url = self._data_url / "v2/bot/message" / message_id / "content"
        response = await self._request("GET", url, body_format="file")
        if response.status == 202:
            raise refused("transient", "LINE is still preparing this file")
        return response.body

    async def _request(
        self, method: str, url: URL, call: Call | None = None, retry_key: str | None = None, **options: Any
    ) -> Response:
        async def request(token: str) -> Response:
            headers = {"Authorization": f"Bearer {token}"} | ({"X-Line-Retry-Key": retry_key} if retry_key else {})
            response = await self.http.request(
                method, url, call=call, headers=headers, limit=MAX_ATTACHMENT_BYTES, **options
            )
            if response.ok or (response.status == 409 and "x-line-accepted-request-id" in response.headers):
                return response
            raise PlatformError(_classify_error(response))

        return await (
            request(self._token) if isinstance(self._token, str) else self._token.call_with_token(request, call)
        )

    async def _is_quota_exhausted(self) -> bool:
        """Return False if messages remain for this month, or if the quota cannot be read."""
        try:
            limit = (await self.get("message/quota")).json(_Quota).value
            usage = (await self.get("message/quota/consumption")).json(_Consumption).total_usage
        except PlatformError:
            return False
        return limit is not None and usage >= limit

    async def _fetch_token(self, channel_id: str, channel_secret: str) -> Grant:
        form = {"grant_type": "client_credentials", "client_id": channel_id, "client_secret": channel_secret}
        response = await self.http.request("POST", self._url / "oauth2/v3/token", form=form)
        if response.status == 400:
            raise PlatformError(replace(response.failure(), kind="auth"))
        return parse_grant(response)


def _classify_error(response: Response) -> Failure:
    if (error := response.parse(_Error)) is None:
        return response.failure().mark_scope_uncertain()
    details = (f"{detail.property}: {detail.message}" for detail in error.details)
    failure = response.failure("; ".join([error.message, *details]))
    if response.status == 400 and error.message.startswith((INVALID_REPLY_TOKEN, "Failed to send messages")):
        return replace(failure, kind="not_found")
    if response.status == 429 and _MONTHLY_LIMIT in error.message:
        # LINE also returns this while a narrowcast or a broadcast has reserved the remaining messages.
        return replace(failure, kind="transient")
    return failure.mark_scope_uncertain()
