"""The Zalo webhook, typing indicator and downloads."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct, field

from ...domain.content import Attachment, AttachmentKind, Body
from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.target import Target
from ...domain.value import Json
from ..receiver import StaticAccountReceiver, WebhookRequest, same_secret
from ..support.inbound_events import parse_command
from ..support.inbound_text import format_sticker, join_lines
from .api import BotApi


class _Author(Struct):
    id: str
    display_name: str | None = None
    is_bot: bool = False


class _Chat(Struct):
    id: str
    chat_type: str = "PRIVATE"


class _Message(Struct):
    message_id: str
    chat: _Chat
    author: _Author = field(name="from")
    date: float | None = None
    text: str = ""
    caption: str = ""
    photo_url: str = ""
    photo: str = ""
    voice_url: str = ""
    sticker: str | None = None
    url: str = ""


class _Update(Struct):
    message: _Message | None = None
    result: Json | None = None


class ZaloReceiver(StaticAccountReceiver):
    serves_webhook = True
    typing_duration_seconds = 5.0

    def __init__(self, api: BotApi, bot_id: str, secret: str, webhook_url: str | None) -> None:
        self._api, self.account_id, self._secret, self._webhook_url = api, bot_id, secret, webhook_url

    async def register(self) -> None:
        if self._webhook_url:
            await self._api.request("setWebhook", {"url": self._webhook_url, "secret_token": self._secret})

    async def verify(self, request: WebhookRequest) -> bool:
        return same_secret(request.headers.get("x-bot-api-secret-token"), self._secret)

    async def parse(self, request: WebhookRequest) -> Sequence[Incoming]:
        return self.translate(msgspec.json.decode(request.body or b"{}"))

    def translate(self, raw: Json) -> Sequence[Incoming]:
        update = msgspec.convert(raw, _Update)
        if (message := update.message or msgspec.convert(update.result or {}, _Update).message) is None:
            return []  # Zalo's test request for the webhook URL.
        urls: dict[AttachmentKind, str] = {"image": message.photo_url or message.photo, "voice": message.voice_url}
        files = tuple(Attachment(kind, kind, url=url) for kind, url in urls.items() if url)
        text = message.text or message.caption
        if message.sticker is not None:
            text = format_sticker()
        elif message.url not in text:
            text = join_lines(text, message.url)
        is_group, author = message.chat.chat_type == "GROUP", message.author
        incoming = Incoming(
            message.message_id,
            "message" if text or files else "other",
            Target("group" if is_group else "direct", message.chat.id),
            Sender(author.id, author.display_name, is_bot=author.is_bot),
            Body(text, plain=True, attachments=files),
            message.message_id,
            timestamp=message.date and message.date / 1000,
            mentioned=is_group,  # In a group, a bot receives only mentions and replies.
            own=author.id == self.account_id,
            raw=raw,
        )
        return [parse_command(incoming)]

    async def typing(self, target: Target) -> None:
        await self._api.request("sendChatAction", {"chat_id": target.id, "action": "typing"})

    async def download(self, attachment: Attachment) -> bytes:
        return await self._api.http.download(attachment.url or "")
