"""The LINE receiver: the webhook, the loading animation and downloads."""

import hmac
from base64 import b64encode
from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...domain.content import Attachment, AttachmentKind, Body
from ...domain.inbound.incoming import NO_TARGET, Incoming, IncomingKind
from ...domain.message import Sender
from ...domain.target import Target
from ...domain.value import Json
from ..receiver import StaticAccountReceiver, WebhookRequest, same_secret
from ..support.inbound_events import parse_command, translate_batch
from ..support.inbound_text import format_location, format_sticker, get_utf16_prefix, join_lines
from ..transport.public_hosts import download_public_file
from .api import MessagingApi

REPLY_TOKEN_SECONDS = 55  # From the event's timestamp. LINE guarantees about one minute.
REDELIVERED_REPLY_TOKEN_SECONDS = 20 * 60  # From the event's timestamp. It also expires a minute after redelivery.
LOADING_SECONDS = 10

_EVENT_KINDS: dict[str, IncomingKind] = {"message": "message", "messageEdited": "edit"}
_ATTACHMENT_KINDS: dict[str, AttachmentKind] = {"image": "image", "video": "video", "audio": "audio", "file": "file"}


class _Source(Struct, frozen=True, rename="camel"):
    user_id: str = ""
    group_id: str = ""
    room_id: str = ""


class _Mentionee(Struct, rename="camel"):
    index: int = 0
    length: int = 0
    is_self: bool = False


class _Mention(Struct, frozen=True):
    mentionees: tuple[_Mentionee, ...] = ()


class _ContentProvider(Struct, frozen=True, rename="camel"):
    original_content_url: str | None = None


class _ImageSet(Struct, frozen=True):
    id: str | None = None


class _DeliveryContext(Struct, frozen=True, rename="camel"):
    is_redelivery: bool = False


class _Message(Struct, rename="camel"):
    id: str
    type: str
    text: str = ""
    quote_token: str | None = None
    quoted_message_id: str | None = None
    file_name: str = ""
    file_size: int | None = None
    mention: _Mention = _Mention()
    content_provider: _ContentProvider = _ContentProvider()
    image_set: _ImageSet = _ImageSet()
    keywords: tuple[str, ...] = ()
    title: str | None = None
    address: str | None = None
    latitude: float | None = None
    longitude: float | None = None

    def create_body(self) -> Body:
        if kind := _ATTACHMENT_KINDS.get(self.type):
            url = self.content_provider.original_content_url  # LINE does not serve external content.
            reference = None if url else {"id": self.id}
            file = Attachment(kind, self.file_name or kind, size=self.file_size, url=url, reference=reference)
            return Body(plain=True, attachments=(file,))
        if self.type == "location":
            return Body(format_location(self.latitude, self.longitude, self.title, self.address), plain=True)
        if self.type == "sticker":
            return Body(join_lines(format_sticker(", ".join(self.keywords)), self.text), plain=True)
        return Body(self.text, plain=True)


class _Postback(Struct):
    data: str
    params: Json = {}


class _Event(Struct, rename="camel"):
    type: str
    webhook_event_id: str
    timestamp: float
    mode: str = "active"
    reply_token: str | None = None
    delivery_context: _DeliveryContext = _DeliveryContext()
    source: _Source = _Source()
    message: _Message | None = None
    postback: _Postback | None = None


class _WebhookBody(Struct):
    events: list[Json]


class LineReceiver(StaticAccountReceiver):
    serves_webhook = True
    typing_duration_seconds = LOADING_SECONDS
    # Event ids are unique across bots. Fetching the bot's id could exceed the webhook's 2-second timeout.
    account_id = "bot"

    def __init__(self, api: MessagingApi, channel_secret: str) -> None:
        self._api, self._key = api, channel_secret.encode()

    async def verify(self, request: WebhookRequest) -> bool:
        expected = b64encode(hmac.digest(self._key, request.body, "sha256")).decode()
        return same_secret(request.headers.get("x-line-signature"), expected)

    def translate(self, raw: Json) -> Sequence[Incoming]:
        """`raw` is a complete webhook body, or one of its events."""
        if "events" in msgspec.convert(raw, dict):
            return translate_batch(msgspec.convert(raw, _WebhookBody).events, _translate_event)
        return [_translate_event(raw)]

    async def typing(self, target: Target) -> None:
        if target.kind == "direct":
            await self._api.post("chat/loading/start", {"chatId": target.id, "loadingSeconds": LOADING_SECONDS})

    async def download(self, attachment: Attachment) -> bytes:
        if attachment.url:
            return await download_public_file(self._api.http, attachment.url)
        return await self._api.download((attachment.reference or {}).get("id", ""))


def _translate_event(raw: Json) -> Incoming:
    event = msgspec.convert(raw, _Event)
    user_id, group_id = event.source.user_id, event.source.group_id or event.source.room_id
    timestamp = event.timestamp / 1000
    context: Json = {}
    if event.reply_token:
        lifetime = REDELIVERED_REPLY_TOKEN_SECONDS if event.delivery_context.is_redelivery else REPLY_TOKEN_SECONDS
        context = {"reply_token": event.reply_token, "reply_until": timestamp + lifetime}
    incoming = Incoming(
        event.webhook_event_id,
        target=Target("group", group_id) if group_id else Target("direct", user_id) if user_id else NO_TARGET,
        sender=Sender(user_id) if user_id else None,
        timestamp=timestamp,
        rejection_reason="another module channel controls this chat" if event.mode == "standby" else None,
        context=context,
        raw=raw if group_id or user_id else None,
    )
    if not (group_id or user_id):
        return incoming
    if (postback := event.postback) is not None:
        params = msgspec.json.encode(postback.params).decode() if postback.params else ""
        return replace(incoming, kind="action", value=postback.data, body=Body(params, plain=True))
    if (message := event.message) is None or not ((body := message.create_body()).text or body.attachments):
        return incoming
    bot_mentions = [mention for mention in message.mention.mentionees if mention.is_self]
    incoming = replace(
        incoming,
        kind=_EVENT_KINDS.get(event.type, "other"),
        body=body,
        album=message.image_set.id,
        platform_id=message.id,
        reply_to=message.quoted_message_id,
        mentioned=bool(bot_mentions),
        context=context | {"quote_tokens": {message.id: message.quote_token}},
    )
    names = (get_utf16_prefix(message.text, mention.length) for mention in bot_mentions if mention.index == 0)
    return parse_command(incoming, *names)
