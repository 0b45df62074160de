"""The Signal adapter. With no idempotency key and no history, an interrupted send has an unknown outcome."""

import re
from base64 import b64encode
from typing import Unpack

from ...domain.capabilities import Capabilities, Rate
from ...domain.content import Attachment, Reaction
from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.options import AdapterOptions
from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ...domain.value import Json
from ..base import Adapter
from ..call import Call, refused
from .api import GROUP_PREFIX, NUMBER, USER_ID, DaemonApi, SendResponse, build_chat_params
from .dialect import SignalDialect, build_text_params
from .receiver import SignalReceiver

_MESSAGE_ID = re.compile(rf"([0-9]{{1,18}})(?::({USER_ID.pattern}))?")


class Signal(Adapter):
    """One Signal account in a signal-cli daemon."""

    type = "signal"
    capabilities = Capabilities(
        text_limit=2000,
        text_unit="utf8",
        upload=True,
        caption_limit=2000,
        album_limit=32,
        reply=True,
        native_quote=True,
        reactions=True,
        delete=True,
        retry_after=True,
    )
    dialect = SignalDialect()
    rates = (Rate(1, 1, burst=20),)

    def __init__(self, account: str, api_url: str = "http://localhost:8080", **options: Unpack[AdapterOptions]) -> None:
        """Use the signal-cli daemon at `api_url`. `account` is the phone number that it has registered or linked.

        Raises `InvalidConfig` if `account` is not in international form.
        """
        if not isinstance(account, str) or not NUMBER.fullmatch(account):
            raise InvalidConfig(f'account must be in international form, such as "+15550100100", got {account!r}')
        super().__init__(connection=[account, api_url], **options)
        self._api = DaemonApi(account, api_url, self.secrets, self.options.timeout)
        self.receiver = SignalReceiver(self._api)

    def parse_target(self, target: str) -> Target:
        if re.fullmatch(rf"{GROUP_PREFIX}[A-Za-z0-9+/]{{22,43}}={{1,2}}", target):
            return Target("group", target)
        if USER_ID.fullmatch(target.lower()):
            return Target("direct", target.lower())
        raise InvalidMessage(f"{target!r} is not a Signal chat: write +NUMBER, a UUID, or group: and a base64 id")

    def get_direct_target(self, user_id: str) -> Target | None:
        return Target("direct", user_id) if USER_ID.fullmatch(user_id) else None

    async def send(self, call: Call) -> ReceiptPart:
        call.mark_not_written()
        params = build_chat_params(call.target) | build_text_params(call.unit.text) | self._build_quote_params(call)
        if files := call.unit.attachments:
            params["attachments"] = [_build_data_uri(file, await call.read(file)) for file in files]
        response = await self._api.request("send", params, SendResponse, call)
        # A retry would duplicate the message for the other group members, so failed recipients are only counted.
        missed_count = sum(result.type != "SUCCESS" for result in response.results)
        raw = {"missed": missed_count} if missed_count else None
        return ReceiptPart(str(response.timestamp), reply_to=call.reply_to, raw=raw)

    async def delete(self, call: Call, subject: ReceiptPart) -> None:
        params = build_chat_params(call.target) | {"targetTimestamp": _parse_message_id(subject.platform_id)[0]}
        await self._api.request("remoteDelete", params, object, call)

    async def add_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await self._send_reaction(call, subject, reaction, remove=False)

    async def remove_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await self._send_reaction(call, subject, reaction, remove=True)

    async def probe(self) -> None:
        # Unlike the daemon's health check, `listDevices` contacts the Signal server.
        await self._api.request("listDevices", {}, object)

    async def check(self) -> str:
        await self.probe()
        version = await self._api.request("version", {}, Json)
        return f"{self._api.account} (signal-cli {version.get('version')})"

    async def close(self) -> None:
        await self._api.http.close()

    async def _send_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction, *, remove: bool) -> None:
        timestamp, author = _parse_message_id(subject.platform_id)
        params = {"emoji": reaction.emoji, "targetAuthor": author or self._api.account, "targetTimestamp": timestamp}
        await self._api.request(
            "sendReaction", build_chat_params(call.target) | params | {"remove": remove}, object, call
        )

    def _build_quote_params(self, call: Call) -> Json:
        if (reply := call.reply) is None:
            return {}
        timestamp, author = _parse_message_id(reply.reply_to)
        quoted = reply.quote or (reply.context or {}).get("text", "")
        return {"quoteTimestamp": timestamp, "quoteAuthor": author or self._api.account, "quoteMessage": quoted}


def _parse_message_id(id: str | None) -> tuple[int, str | None]:
    if (match := _MESSAGE_ID.fullmatch(id or "")) is None:
        raise refused("not_found", f"{id!r} is not a Signal message: write its timestamp, then : and its author")
    return int(match[1]), match[2]


def _build_data_uri(attachment: Attachment, content: bytes) -> str:
    """Return a data URI. A path would make the daemon read a file from its own disk."""
    content_type = re.match(r"[\w.+-]+/[\w.+-]+", attachment.content_type)
    name = re.sub(r"[^\w .()-]", "_", attachment.name or attachment.kind)
    header = f"data:{content_type[0] if content_type else 'application/octet-stream'};filename={name}"
    return f"{header};base64,{b64encode(content).decode()}"
