"""The `imsg rpc` subprocess and the classification of its errors."""

from collections.abc import Sequence

from ...domain.failure import Failure
from ..support.redaction import Secrets
from ..transport.jsonrpc import INVALID_REQUEST_CODES, JsonRpcSubprocess, RpcError

BLOCKED_ERROR_PREFIX = "imsg -32004"  # An earlier send is blocked, and only restarting the subprocess clears it.
_NOT_READY_CODES = (-32000, -32002, -32003, -32004)


def create_client(command: Sequence[str], secrets: Secrets, timeout: float) -> JsonRpcSubprocess:
    return JsonRpcSubprocess([*command, "rpc"], ("chats.list", {"limit": 1}), _classify_error, secrets, timeout)


def _classify_error(error: RpcError) -> Failure:
    data = error.data if isinstance(error.data, dict) else {"detail": error.data}
    detail = f"imsg {error.code}: {error.message} {data.get('detail') or ''}".strip()
    if error.code in INVALID_REQUEST_CODES:
        return Failure("invalid_payload", detail, not_posted=True)
    if error.code in _NOT_READY_CODES:
        return Failure("transient", detail, not_posted=True, outage=True)
    if data.get("disposition") != "not_started":
        return Failure("unknown", detail)
    if any(phrase in detail.lower() for phrase in ("not authorized", "permission")):
        return Failure("permission", detail, not_posted=True)
    return Failure("not_found" if "not found" in detail.lower() else "transient", detail, not_posted=True)
