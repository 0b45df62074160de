"""The JSON-RPC client of the signal-cli daemon, and the classification of its errors."""

import re

import msgspec
from msgspec import Struct

from ...domain.failure import Failure, FailureKind
from ...domain.limits import MAX_ATTACHMENT_BYTES
from ...domain.target import Target
from ...domain.value import Json
from ..call import Call
from ..http import base_url
from ..support.redaction import Secrets
from ..transport import jsonrpc
from ..transport.foreign_responses import match_any
from ..transport.sse import StreamingHttp

GROUP_PREFIX = "group:"
NUMBER = re.compile(r"\+[1-9][0-9]{5,14}")
USER_ID = re.compile(rf"{NUMBER.pattern}|[0-9a-f]{{8}}(?:-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}")

_USER_ERROR, _UNTRUSTED_KEY, _RATE_LIMIT = -1, -4, -5
_KIND_BY_PATTERN: tuple[tuple[str, FailureKind], ...] = (
    ("account does not exist", "auth"),
    ("not a member|not allowed", "permission"),
    ("not registered|not found|unknown group", "not_found"),
)


class _RecipientResult(Struct, rename="camel"):
    type: str
    token: str | None = None
    retry_after_seconds: float | None = None


class SendResponse(Struct):
    timestamp: int
    results: tuple[_RecipientResult, ...] = ()


class _ErrorData(Struct):
    response: SendResponse


class DaemonApi:
    def __init__(self, account: str, api_url: str, secrets: Secrets, timeout: float) -> None:
        self.account = account
        # The daemon reports every error of a call with status 200.
        self.http = StreamingHttp(secrets, timeout=timeout, error_format=match_any())
        self.root = base_url(api_url) / "api" / "v1"
        self._secrets = secrets

    async def request[T](self, method: str, params: Json, result_type: type[T], call: Call | None = None) -> T:
        request = jsonrpc.build_request(1, method, {"account": self.account, **params})
        limit = 2 * MAX_ATTACHMENT_BYTES  # The response can contain an attachment, in base64.
        response = await self.http.request("POST", self.root / "rpc", call=call, json=request, limit=limit)
        return jsonrpc.parse_result(response.json(Json), result_type, _classify_error, self._secrets)


def build_chat_params(target: Target) -> Json:
    if target.id.startswith(GROUP_PREFIX):
        return {"groupId": target.id.removeprefix(GROUP_PREFIX)}
    return {"recipient": [target.id]}


def _classify_error(error: jsonrpc.RpcError) -> Failure:
    detail = f"signal-cli {error.code}: {error.message}"
    if error.code in jsonrpc.INVALID_REQUEST_CODES or (error.code == _USER_ERROR and error.data is None):
        # The text after a colon can be a group title, which other users control.
        reason = error.message.partition(":")[0]
        kind = next((kind for pattern, kind in _KIND_BY_PATTERN if re.search(pattern, reason, re.IGNORECASE)), None)
        return Failure(kind or "invalid_payload", detail, not_posted=True)
    if error.code not in (_USER_ERROR, _UNTRUSTED_KEY, _RATE_LIMIT):
        return Failure("transient", detail)
    results = msgspec.convert(error.data, _ErrorData).response.results if error.data else ()
    types = {result.type for result in results}
    if types & {"SUCCESS", "NETWORK_FAILURE"}:
        return Failure("transient", detail, outage=True)
    if error.code == _UNTRUSTED_KEY:
        return Failure("permission", f"the safety number changed: run `signal-cli trust`. {detail}", not_posted=True)
    if error.code == _RATE_LIMIT:
        if any(result.token for result in results):
            detail = "Signal requires a captcha: see signal-cli's submitRateLimitChallenge"
        retry_after = max((result.retry_after_seconds or 0 for result in results), default=0)
        return Failure("rate_limit", detail, not_posted=True, retry_after=retry_after or None)
    if types == {"UNREGISTERED_FAILURE"}:
        return Failure("not_found", detail, not_posted=True)
    return Failure("unknown", detail)
