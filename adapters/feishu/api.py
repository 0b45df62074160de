"""The Open Platform client. The `code` field of a response, not its HTTP status, determines the result."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from ...domain.failure import Failure, FailureKind
from ...domain.limits import MAX_ATTACHMENT_BYTES
from ...domain.receipt import ReceiptPart
from ...domain.value import Json
from ..call import Call, PlatformError, refused
from ..http import Http, Response
from ..support.redaction import Secrets
from ..transport.token_cache import AccessToken, Grant
from .requests import encode_json

MESSAGE_GONE_CODES = (230011, 230110, 231003)  # The message was recalled or deleted.
_UNUSABLE_PARENT_CODES = (230050, 230054, 230111)  # It is hidden from the bot, takes no replies, or is about to expire.
STREAM_CLOSED_CODES = (200850, 300309)
_SEND_IN_PROGRESS_CODE = 230049
_CHAT_RATE_LIMIT_CODES = (230020, 11233)
_CODES_BY_KIND: dict[FailureKind, tuple[int, ...]] = {
    "auth": (99991661, 99991662, 99991663, 99991664, 99991665, 99991668, 99991671, 99991673, 99991677),
    "rate_limit": (*_CHAT_RATE_LIMIT_CODES, 11232, 11247, 99991400),
    "permission": (
        *(230002, 230006, 230013, 230017, 230018, 230027, 230035, 230038, 230053, 230072, 230075),
        *_UNUSABLE_PARENT_CODES,
        *(231002, 231008, *range(231017, 231023)),  # Reactions.
        *(99991672, 99991676, 99991679),  # Scopes.
    ),
    "not_found": (*MESSAGE_GONE_CODES, 230019, 230029, 230034, 231004, 231005, 232009),
    "invalid_payload": (230001, 230022, 230025, 230028, 230055, 230071, 230099, 231001),
    "transient": (231015, 300317),  # A concurrent call is adding the same reaction, or used a higher sequence number.
}
_KIND_BY_CODE = {code: kind for kind, codes in _CODES_BY_KIND.items() for code in codes}


class ResponseBody(Struct):
    code: int
    msg: str = ""
    data: Json | None = None
    bot: Json | None = None
    tenant_access_token: str = ""
    expire: float = 0

    def get_field(self, name: str) -> str | None:
        return (self.data or {}).get(name)


def _classify_error(response: Response, body: ResponseBody | None) -> Failure:
    if body is None:
        return response.failure()
    failure = response.failure(f"code {body.code}: {body.msg}")
    if body.code == _SEND_IN_PROGRESS_CODE:
        return Failure("conflict", failure.detail)
    if (kind := _KIND_BY_CODE.get(body.code)) is None:
        return failure
    reset = response.headers.get("x-ogw-ratelimit-reset", "")
    retry_after = float(reset) if kind == "rate_limit" and reset.isdecimal() else None
    is_chat_scoped = body.code in _CHAT_RATE_LIMIT_CODES
    return Failure(kind, failure.detail, not_posted=True, retry_after=retry_after, is_chat_scoped=is_chat_scoped)


class OpenApi:
    def __init__(self, http: Http, secrets: Secrets, url: URL, app_id: str, app_secret: str) -> None:
        self._http, self._url, self.app_id = http, url, app_id
        self._credentials = {"app_id": app_id, "app_secret": app_secret}
        self._token = AccessToken(self._fetch_token, secrets)

    async def request(
        self, method: str, path: str, call: Call | None = None, *, allowed_codes: tuple[int, ...] = (), **options: Any
    ) -> ResponseBody:
        """Raise `PlatformError` unless the response code is 0 or is in `allowed_codes`."""

        async def send(token: str) -> ResponseBody:
            headers = {"Authorization": f"Bearer {token}"}
            response = await self._http.request(method, self._url / path, call=call, headers=headers, **options)
            body = response.parse(ResponseBody)
            if body is None or not (body.code in allowed_codes or (response.ok and body.code == 0)):
                raise PlatformError(_classify_error(response, body))
            return body

        return await self._token.call_with_token(send, call)

    async def create_resource(self, path: str, id_field: str, **options: Any) -> str:
        """Create a resource and return its `id_field`. No chat shows it yet, so every failure is `not_posted`."""
        try:
            resource_id = (await self.request("POST", path, **options)).get_field(id_field)
        except PlatformError as error:
            kind = "transient" if error.failure.is_ambiguous else error.failure.kind
            raise PlatformError(replace(error.failure, kind=kind, not_posted=True)) from None
        if not resource_id:
            raise refused("transient", f"the response has no {id_field}")
        return resource_id

    async def post_message(self, call: Call, message_type: str, content: Json) -> ReceiptPart:
        message = {"msg_type": message_type, "content": encode_json(content), "uuid": call.key}
        if parent_id := call.reply_to or call.thread:
            # `uuid` may be scoped to the endpoint, so a unit that was possibly sent never falls back to a plain send.
            allowed_codes = () if call.thread or call.is_possibly_sent else MESSAGE_GONE_CODES + _UNUSABLE_PARENT_CODES
            path, reply = f"im/v1/messages/{parent_id}/reply", {**message, "reply_in_thread": bool(call.thread)}
            body = await self.request("POST", path, call, json=reply, allowed_codes=allowed_codes)
            if body.code == 0:
                return ReceiptPart(body.get_field("message_id"), call.thread, call.reply_to, edit_token=message_type)
        params = {"receive_id_type": {"oc": "chat_id", "ou": "open_id"}.get(call.target.id[:2], "union_id")}
        message["receive_id"] = call.target.id
        body = await self.request("POST", "im/v1/messages", call, json=message, params=params)
        return ReceiptPart(body.get_field("message_id"), edit_token=message_type)

    async def recall_message(self, call: Call, part: ReceiptPart) -> None:
        await self.request("DELETE", f"im/v1/messages/{part.platform_id}", call, allowed_codes=MESSAGE_GONE_CODES)

    async def download(self, path: str, resource_type: str) -> bytes:
        async def send(token: str) -> bytes:
            headers, url = {"Authorization": f"Bearer {token}"}, (self._url / path).with_query(type=resource_type)
            response = await self._http.request(
                "GET", url, headers=headers, limit=MAX_ATTACHMENT_BYTES, body_format="file"
            )
            if not response.ok:
                raise PlatformError(_classify_error(response, response.parse(ResponseBody)))
            return response.body

        return await self._token.call_with_token(send)

    async def get_bot_info(self) -> Json:
        if not (bot := (await self.request("GET", "bot/v3/info")).bot):
            raise refused("permission", "this app has no bot: enable its bot capability")
        return bot

    async def _fetch_token(self) -> Grant:
        url = self._url / "auth/v3/tenant_access_token/internal"
        response = await self._http.request("POST", url, json=self._credentials)
        body = response.parse(ResponseBody)
        if body and body.tenant_access_token:
            return Grant(body.tenant_access_token, body.expire)
        failure = _classify_error(response, body)
        raise PlatformError(replace(failure, kind="auth") if body and not failure.is_retryable else failure)
