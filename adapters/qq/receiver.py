"""The QQ webhook. Requests are signed with an Ed25519 key derived from `app_secret`."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import Meta, Struct

from ...domain.content import Attachment
from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.target import Target
from ...domain.value import Json
from ..http import Http
from ..receiver import (
    StaticAccountReceiver,
    WebhookRequest,
    WebhookResponse,
    build_unsupported,
    find_id,
    require_reference,
)
from ..support.inbound_events import parse_command
from .api import BotApi
from .content import Author, Element, extract_body

_VALIDATION_OPCODE = 13
_GROUP_MENTION = "GROUP_AT_MESSAGE_CREATE"
_INTERACTION_VALUE_FIELDS = ("feedback_opt", "button_data", "feature_id", "button_id")
_Identifier = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{1,128}\Z")]


class _Envelope(Struct):
    op: int
    d: Json = {}
    id: str = ""
    t: str = ""


class _Challenge(Struct):
    """The bot signs any challenge with the event key, so these patterns exclude strings that could be an event."""

    plain_token: _Identifier
    event_ts: Annotated[str, Meta(pattern=r"\A[0-9]{1,16}\Z")]


class _Sender(Author, frozen=True):
    user_openid: _Identifier | None = None
    member_openid: _Identifier | None = None
    bot: bool = False


class _Mention(Struct):
    id: str = ""
    member_openid: str = ""
    username: str = ""
    nickname: str = ""
    is_you: bool = False


class _Message(Element, kw_only=True):
    id: str
    author: _Sender = _Sender()
    timestamp: datetime | None = None
    group_openid: _Identifier | None = None
    mentions: list[_Mention] | None = None


class QQReceiver(StaticAccountReceiver):
    serves_webhook = True
    ack_response = WebhookResponse(200, b'{"op":12}', "application/json")

    def __init__(self, api: BotApi, http: Http, app_id: str, app_secret: str) -> None:
        self._api, self._http, self.account_id = api, http, app_id
        self._key = Ed25519PrivateKey.from_private_bytes((app_secret.encode() * 32)[:32])

    async def verify(self, request: WebhookRequest) -> bool:
        try:
            payload = request.headers.get("x-signature-timestamp", "").encode() + request.body
            self._key.public_key().verify(bytes.fromhex(request.headers.get("x-signature-ed25519", "")), payload)
        except InvalidSignature, ValueError:
            return msgspec.json.decode(request.body, type=_Envelope).op == _VALIDATION_OPCODE
        return True

    async def parse(self, request: WebhookRequest) -> Sequence[Incoming] | WebhookResponse:
        envelope = msgspec.json.decode(request.body, type=_Envelope)
        if envelope.op != _VALIDATION_OPCODE:
            return await super().parse(request)
        challenge = msgspec.convert(envelope.d, _Challenge)
        signature = self._key.sign((challenge.event_ts + challenge.plain_token).encode()).hex()
        body = {"plain_token": challenge.plain_token, "signature": signature}
        return WebhookResponse(200, msgspec.json.encode(body), "application/json")

    def find_target(self, raw: Json) -> Target | None:
        if group_id := find_id(raw, "d.group_openid"):
            return Target("group", group_id)
        user_id = find_id(raw, "d.openid", "d.user_openid", "d.author.user_openid")
        return Target("direct", user_id) if user_id else None

    def translate(self, raw: Json) -> Sequence[Incoming]:
        envelope = msgspec.convert(raw, _Envelope)
        if envelope.t == "INTERACTION_CREATE" and (action := self._translate_interaction(raw)):
            return [action]
        if envelope.t not in ("C2C_MESSAGE_CREATE", "GROUP_MESSAGE_CREATE", _GROUP_MENTION):
            return [build_unsupported(envelope.id, self.find_target(raw), raw)] if envelope.id else []
        message = msgspec.convert(envelope.d, _Message)
        if not (author := message.author.member_openid or message.author.user_openid):
            raise ValueError("the message has no author")
        mention_texts = {
            id: "" if user.is_you else f"@{user.nickname or user.username or id}"
            for user in message.mentions or ()
            for id in (user.id, user.member_openid)
        }
        incoming = Incoming(
            message.id,
            "message",
            Target("group", message.group_openid) if message.group_openid else Target("direct", author),
            Sender(author, message.author.username or None, is_bot=message.author.bot),
            extract_body(message, mention_texts),
            message.id,
            timestamp=message.timestamp.timestamp() if message.timestamp else None,
            mentioned=envelope.t == _GROUP_MENTION or any(user.is_you for user in message.mentions or ()),
            context={"msg_id": message.id},
            raw=raw,
        )
        return [parse_command(incoming)]

    def _translate_interaction(self, raw: Json) -> Incoming | None:
        value = find_id(raw, *(f"d.data.resolved.{name}" for name in _INTERACTION_VALUE_FIELDS))
        id, user_id = find_id(raw, "d.id"), find_id(raw, "d.group_member_openid", "d.user_openid")
        if not (value and id and user_id and (target := self.find_target(raw))):
            return None
        message_id = find_id(raw, "d.data.resolved.message_id")
        return Incoming(id, "action", target, Sender(user_id), platform_id=message_id, value=value, raw=raw)

    async def acknowledge(self, event: Incoming) -> None:
        await self._api.request("PUT", f"interactions/{event.event_id}", {"code": 0})

    async def download(self, attachment: Attachment) -> bytes:
        """The URL contains its own access key, so no token is sent."""
        return await self._http.download(require_reference(attachment)["url"])
