"""The Zalo Personal adapter. Experimental: the protocol is undocumented. An interrupted send has an unknown outcome."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import msgspec
from msgspec import Struct

from ...domain.capabilities import Capabilities, Rate
from ...domain.content import Attachment
from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.failure import Failure
from ...domain.options import AdapterOptions
from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ...domain.value import Json
from ..call import Call, PlatformError
from ..http_adapter import HttpAdapter
from ..transport.jsonrpc import INVALID_REQUEST_CODES, JsonRpcSubprocess, RpcError, parse_command_line
from .dialect import USER_ID, ZaloDialect, build_text_params
from .receiver import GROUP_PREFIX, ZaloPersonalReceiver, build_thread_params

SIDECAR = str(Path(__file__).with_name("sidecar.cjs"))

_LOGIN_REJECTED, _NOT_READY = 1, 2
_MIN_SECRET_LENGTH = 8  # Some cookies are flags such as `1`. Redacting those would corrupt error messages.


class _Credentials(Struct, rename="camel"):
    imei: str
    user_agent: str
    cookie: list[Json]


class _SendResult(Struct):
    id: str | None


class ZaloPersonal(HttpAdapter):
    """One personal Zalo account. Experimental."""

    type = "zalo-personal"
    capabilities = Capabilities(text_limit=2000, text_unit="utf16", upload=True, reply=True)
    dialect = ZaloDialect()
    rates = (Rate(1, 2, burst=3),)
    spreads = False

    def __init__(
        self,
        credentials: str,
        *,
        zca_dir: str = ".",
        node: str | Sequence[str] = "node",
        **options: Unpack[AdapterOptions],
    ) -> None:
        """`credentials` is the JSON that the login command saves. `zca_dir` is where `npm install zca-js` was run.

        `node` is the command that starts Node.js. Raises `InvalidConfig` for an invalid setting.
        """
        try:
            login = msgspec.json.decode(credentials, type=_Credentials)
        except msgspec.DecodeError, TypeError:
            login_command = "python -m sendledger.adapters.zalo_personal"
            raise InvalidConfig(f"credentials must be the JSON that `{login_command}` saves") from None
        values = [login.imei, *(str(cookie.get("value")) for cookie in login.cookie)]
        secrets = [value for value in values if len(value) >= _MIN_SECRET_LENGTH]
        super().__init__(None, secrets=secrets, connection=values, **options)
        command, handshake = (
            [*parse_command_line(node, "node"), SIDECAR, zca_dir],
            ("login", msgspec.to_builtins(login)),
        )
        self._sidecar = JsonRpcSubprocess(command, handshake, _classify_error, self.secrets, self.options.timeout)
        self.receiver: ZaloPersonalReceiver = ZaloPersonalReceiver(self._sidecar, self._http)

    def parse_target(self, target: str) -> Target:
        if (match := re.fullmatch(rf"({GROUP_PREFIX})?{USER_ID.pattern}", target)) is None:
            raise InvalidMessage(f"{target!r} is not a Zalo chat: write a person's id, or group: and a group's id")
        return Target("group" if match[1] else "direct", target)

    def get_direct_target(self, user_id: str) -> Target | None:
        return Target("direct", user_id) if USER_ID.fullmatch(user_id) else None

    async def send(self, call: Call) -> ReceiptPart:
        call.mark_not_written()
        params, reply_to = build_thread_params(call.target), None
        if attachment := call.unit.attachment:
            params["file"] = {"name": _get_file_name(attachment), "content": await call.read(attachment)}
        else:
            params |= build_text_params(call.unit.text)
            # A quote requires the original message's fields, not only its id.
            if (reply := call.reply) and reply.context and reply.context.get("msgId") == reply.reply_to:
                params["quote"], reply_to = reply.context, reply.reply_to
        return ReceiptPart((await self._sidecar.request("send", params, _SendResult, call)).id, reply_to=reply_to)

    async def probe(self) -> None:
        try:
            await self._sidecar.request("ping", {}, object)
        except PlatformError:
            await self._sidecar.close()  # Only a new login distinguishes an expired session from an outage.
            raise

    async def check(self) -> str:
        return f"Zalo account {await self.receiver.account()} (experimental)"

    async def close(self) -> None:
        await self._sidecar.close()
        await super().close()


def _get_file_name(attachment: Attachment) -> str:
    """zca-js requires a file extension, and detects images by it."""
    name = Path(attachment.name or attachment.kind)
    return name.stem + (name.suffix.lower() or ".bin")


def _classify_error(error: RpcError) -> Failure:
    if error.code == _LOGIN_REJECTED:
        return Failure("auth", f"Zalo rejected the login, so scan a new QR code: {error.message}", not_posted=True)
    if error.code == _NOT_READY:
        return Failure("transient", error.message, not_posted=True, outage=True)
    if error.code in INVALID_REQUEST_CODES:
        return Failure("invalid_payload", error.message, not_posted=True)
    return Failure("unknown", f"zca-js: {error.message}")
