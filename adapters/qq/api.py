"""The QQ bot API client and the classification of its error codes."""

from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from ...domain.failure import Failure, FailureKind
from ...domain.relation import Reply
from ...domain.target import Target
from ...domain.value import Json
from ..call import Call, PlatformError, refused
from ..http import Http, Response
from ..support.redaction import Secrets
from ..transport.foreign_responses import match_any, match_json_fields
from ..transport.token_cache import AccessToken, Grant

ERROR_FORMAT = match_any(match_json_fields(code=int), match_json_fields(err_code=int))
DUPLICATE_CODE = 40054005
UNDER_REVIEW_CODES = (304023, 304024)
REPLY_CLOSED_CODES = (304026, 304027, 304103, 40034005, 40034024, 40034025, 40034026, 40034027, 40034128)
_MARKDOWN_CODES = (304004, 304036, 40034008, 40034009, 40034010, 40034011, 40034124, 40034127)
_CONTENT_CODES = (22006, 40007, 50006, 50059, 304003, 304061, 304080, 340069, 40034006, 40054007, 40054010, 40054018)
_CONTROL_CODES = (304062, 305007, 40034029, 40034106, 40034108, 40034109)
_CODES_BY_KIND: dict[FailureKind, tuple[int, ...]] = {
    "auth": (11241, 11243, 11244),
    "rate_limit": (20028, 22009, 50002, 100001, 40034100),
    "permission": (
        11253,
        11254,
        304064,
        40034101,
        40034105,
        40054002,
        40054003,
        40054004,
        40054013,
        40062003,
        40064004,
    ),
    "not_found": REPLY_CLOSED_CODES,
    "invalid_payload": (*_MARKDOWN_CODES, *_CONTENT_CODES, *_CONTROL_CODES),
    "transient": (11242, 11252, 304082, 304083, 340067, 40034004, 40054006, 40054016),
}
_KIND_BY_CODE = {code: kind for kind, codes in _CODES_BY_KIND.items() for code in codes}
_SEND_ERROR_CODES = (50055001, 50055002, 50055006)
"""QQ documents only "sending failed abnormally, retry later", which does not exclude that the message was posted."""
_MAX_MSG_SEQ = 65535


class ResponseBody(Struct):
    code: int = 0
    err_code: int = 0
    message: str = ""
    id: str | None = None
    file_info: str | None = None
    access_token: str = ""
    expires_in: int | str = 0

    def __post_init__(self) -> None:
        self.code = self.code or self.err_code


def get_chat_path(target: Target) -> str:
    return f"v2/{'users' if target.kind == 'direct' else 'groups'}/{target.id}"


async def build_passive_fields(call: Call) -> Json:
    """Return the `msg_id` and a new `msg_seq` of a passive reply, or an empty dict if `call` is not a reply."""
    relation = call.intent.relation
    msg_id = (relation.context or {}).get("msg_id", relation.reply_to) if isinstance(relation, Reply) else None
    return {"msg_id": msg_id, "msg_seq": await call.next_number() % _MAX_MSG_SEQ + 1} if msg_id else {}


def _classify_error(response: Response, body: ResponseBody | None) -> Failure:
    if body is None or not body.code:
        return response.failure()
    failure = response.failure(f"code {body.code}: {body.message}")
    if body.code == DUPLICATE_CODE:
        return Failure("conflict", failure.detail)
    if body.code in _SEND_ERROR_CODES:
        return Failure("transient", failure.detail, retry_after=response.retry_after)
    if (kind := _KIND_BY_CODE.get(body.code)) is None:
        return failure
    return Failure(kind, failure.detail, not_posted=True, retry_after=response.retry_after)


class BotApi:
    def __init__(self, http: Http, secrets: Secrets, url: URL, token_url: URL, app_id: str, app_secret: str) -> None:
        self._http, self._url, self._token_url = http, url, token_url
        self._credentials = {"appId": app_id, "clientSecret": app_secret}
        self._token = AccessToken(self.fetch_token, secrets)

    async def request(
        self, method: str, path: str, json: Json | None, call: Call | None = None, allowed_codes: tuple[int, ...] = ()
    ) -> ResponseBody:
        """Raise `PlatformError` for an error response, unless its code is in `allowed_codes`."""

        async def send(token: str) -> ResponseBody:
            headers = {"Authorization": f"QQBot {token}"}
            response = await self._http.request(method, self._url / path, call=call, json=json, headers=headers)
            body = response.parse(ResponseBody) if response.body else ResponseBody()
            if body is None or not (body.code in allowed_codes or (response.ok and not body.code)):
                raise PlatformError(_classify_error(response, body).mark_scope_uncertain())
            return body

        return await self._token.call_with_token(send, call)

    async def upload(self, target: Target, file: Json) -> str:
        body = await self.request("POST", f"{get_chat_path(target)}/files", {**file, "srv_send_msg": False})
        if not body.file_info:
            raise refused("transient", "the response has no file_info")
        return body.file_info

    async def fetch_token(self) -> Grant:
        response = await self._http.request("POST", self._token_url, json=self._credentials)
        body = response.parse(ResponseBody)
        if body and body.access_token:
            return Grant(body.access_token, float(body.expires_in))
        # Invalid credentials can be reported with HTTP 200.
        failure = _classify_error(response, body)
        raise PlatformError(replace(failure, kind="auth") if body and not failure.is_retryable else failure)
