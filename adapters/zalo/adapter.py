"""The Zalo Bot adapter. With no idempotency key and no history, an interrupted send has an unknown outcome."""

import re
from typing import Unpack

import msgspec
from msgspec import Struct

from ...domain.capabilities import Capabilities, Rate
from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.options import AdapterOptions
from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ..call import Call
from ..http import base_url
from ..http_adapter import HttpAdapter
from ..transport.foreign_responses import match_json_fields
from .api import BotApi
from .receiver import ZaloReceiver

_ERROR_FORMAT = match_json_fields(ok=bool)
_CHAT_ID = re.compile(r"[\w.-]+", re.ASCII)
_GROUP_ID_PREFIX = "zgr-"


class _SendResult(Struct):
    message_id: str | None = None


class _Bot(Struct):
    id: str | int
    account_name: str = ""


class Zalo(HttpAdapter):
    """One Zalo bot."""

    type = "zalo"
    capabilities = Capabilities(text_limit=2000, text_unit="utf16", upload=True, remote_url=True, served_media=True)
    rates = (Rate(10, 1, burst=5),)

    def __init__(
        self,
        token: str,
        api_url: str = "https://bot-api.zaloplatforms.com",
        *,
        webhook_secret: str | None = None,
        webhook_url: str | None = None,
        **options: Unpack[AdapterOptions],
    ) -> None:
        """Configure the bot with its `token`. `webhook_secret` enables the webhook, and `webhook_url` registers it.

        Raises `InvalidConfig` for an invalid setting.
        """
        bot_id, _, token_secret = token.partition(":")
        secrets = [token, token_secret, webhook_secret]
        super().__init__(_ERROR_FORMAT, secrets=secrets, connection=[token, api_url], **options)
        if not re.fullmatch(r"[0-9]+:[\w-]+", token, re.ASCII):
            raise InvalidConfig("token must be a Zalo bot token: digits, a colon and the secret")
        if (webhook_url or webhook_secret is not None) and not 8 <= len(webhook_secret or "") <= 256:
            raise InvalidConfig("Zalo's webhook needs a webhook_secret of 8 to 256 characters")
        if webhook_url and not webhook_url.startswith("https://"):
            raise InvalidConfig("webhook_url must start with https://")
        self._api = BotApi(self._http, base_url(api_url) / f"bot{token}")
        self.receiver = ZaloReceiver(self._api, bot_id, webhook_secret, webhook_url) if webhook_secret else None

    def parse_target(self, target: str) -> Target:
        if not _CHAT_ID.fullmatch(target):
            raise InvalidMessage(f"{target!r} is not a Zalo chat: write the chat id of an incoming message")
        return Target("group" if target.startswith(_GROUP_ID_PREFIX) else "direct", target)

    def get_direct_target(self, user_id: str) -> Target | None:
        is_user_id = _CHAT_ID.fullmatch(user_id) and not user_id.startswith(_GROUP_ID_PREFIX)
        return Target("direct", user_id) if is_user_id else None

    async def send(self, call: Call) -> ReceiptPart:
        method, fields = "sendMessage", {"text": call.unit.text}
        if (file := call.unit.attachment) is not None:
            url = call.url(file)
            method, fields = ("sendPhoto", {"photo": url}) if file.kind == "image" else (method, {"text": url})
        sent = await self._api.request(method, {"chat_id": call.target.id, **fields}, call)
        return ReceiptPart(msgspec.convert(sent or {}, _SendResult).message_id)

    async def probe(self) -> None:
        await self.check()

    async def check(self) -> str:
        bot = msgspec.convert(await self._api.request("getMe", {}), _Bot)
        return f"{bot.account_name} (id {bot.id})".strip()
