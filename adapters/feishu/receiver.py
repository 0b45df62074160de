"""The Feishu webhook. Events are encrypted with AES-CBC and signed with SHA-256."""

from base64 import b64decode
from collections.abc import Awaitable, Sequence
from hashlib import sha256

import msgspec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.padding import PKCS7

from ...domain.content import Attachment
from ...domain.inbound.incoming import Incoming
from ...domain.target import Target
from ...domain.value import Json
from ..call import PlatformError
from ..receiver import Receiver, WebhookRequest, WebhookResponse, require_reference, same_secret
from . import comments, content, events
from .api import OpenApi


class _EncryptedBody(msgspec.Struct):
    encrypt: str


class _DecryptedBody(msgspec.Struct):
    challenge: str | None = None
    token: str | None = None
    header: Json = {}


class FeishuReceiver(Receiver):
    serves_webhook = True
    ack_response = WebhookResponse(200, b"{}", "application/json")  # A card callback requires a JSON response.

    def __init__(self, api: OpenApi, verification_token: str, encrypt_key: str) -> None:
        self._api, self._token, self._key = api, verification_token, encrypt_key
        self._bot_id = ""

    async def account(self) -> str:
        self._bot_id = self._bot_id or (await self._api.get_bot_info())["open_id"]
        return self._bot_id

    def translate(self, raw: Json) -> Sequence[Incoming]:
        return [events.translate_event(raw, self._bot_id)]

    async def verify(self, request: WebhookRequest) -> bool:
        try:
            payload = msgspec.json.decode(self._decrypt(request.body), type=_DecryptedBody)
        except ValueError:  # One result for every error, to prevent a padding oracle.
            return False
        if payload.challenge is not None:  # The URL verification request is not signed.
            return same_secret(payload.token, self._token)
        timestamp, nonce = (request.headers.get(f"x-lark-request-{name}", "") for name in ("timestamp", "nonce"))
        signature = sha256(f"{timestamp}{nonce}{self._key}".encode(errors="replace") + request.body).hexdigest()
        is_signed = same_secret(request.headers.get("x-lark-signature"), signature)
        return is_signed and same_secret(str(payload.header.get("token")), self._token)

    async def parse(self, request: WebhookRequest) -> Sequence[Incoming] | WebhookResponse:
        plaintext = self._decrypt(request.body)
        payload = msgspec.json.decode(plaintext, type=_DecryptedBody)
        if payload.challenge is not None:
            return WebhookResponse(200, msgspec.json.encode({"challenge": payload.challenge}), "application/json")
        raw = msgspec.json.decode(plaintext)
        raw["header"] = {name: value for name, value in payload.header.items() if name != "token"}
        return self.translate(raw | await self._fetch_omitted_fields(msgspec.convert(raw, events.Envelope)))

    async def download(self, attachment: Attachment) -> bytes:
        reference = require_reference(attachment)
        path = f"im/v1/messages/{reference['message']}/resources/{reference['key']}"
        return await self._api.download(path, "image" if attachment.kind == "image" else "file")

    async def _fetch_omitted_fields(self, envelope: events.Envelope) -> Json:
        event_type = envelope.header.event_type
        if event_type == events.COMMENT_EVENT_TYPE:
            comment = msgspec.convert(envelope.event, events.Comment)
            request = comments.fetch_reply_text(self._api, comment.target, comment.reply_id or None)
            return {"comment_text": await _fetch_if_permitted(request)}
        if event_type == events.MESSAGE_EVENT_TYPE:
            message = msgspec.convert(envelope.event, events.MessageEvent).message
            if message.message_type == content.FORWARD_TYPE:
                return {"forwarded_items": await self._fetch_messages(message.message_id)}
        if event_type in events.REACTION_EVENT_TYPES:
            reaction = msgspec.convert(envelope.event, events.ReactionEvent)
            if reaction.operator_type == "user":
                return {"reaction_target": msgspec.to_builtins(await self._fetch_target(reaction.message_id))}
        return {}

    async def _fetch_data(self, path: str) -> Json:
        response = await _fetch_if_permitted(self._api.request("GET", path))
        return (response.data if response else None) or {}

    async def _fetch_messages(self, message_id: str) -> list[Json]:
        """Return the message, followed by the messages that it forwards."""
        return (await self._fetch_data(f"im/v1/messages/{message_id}")).get("items") or []

    async def _fetch_target(self, message_id: str) -> Target | None:
        if not (items := await self._fetch_messages(message_id)):
            return None
        chat_id = items[0]["chat_id"]
        topic = (items[0].get("root_id") or message_id) if items[0].get("thread_id") else None
        is_direct = (await self._fetch_data(f"im/v1/chats/{chat_id}")).get("chat_mode") == "p2p"
        return Target("direct" if is_direct else "group", chat_id, topic)

    def _decrypt(self, body: bytes) -> bytes:
        ciphertext = b64decode(msgspec.json.decode(body, type=_EncryptedBody).encrypt)
        cipher = Cipher(algorithms.AES(sha256(self._key.encode()).digest()), modes.CBC(ciphertext[:16])).decryptor()
        unpadder = PKCS7(128).unpadder()
        return unpadder.update(cipher.update(ciphertext[16:]) + cipher.finalize()) + unpadder.finalize()


async def _fetch_if_permitted[T](request: Awaitable[T]) -> T | None:
    """Return None if Feishu rejects `request` permanently."""
    try:
        return await request
    except PlatformError as error:
        if error.failure.is_retryable or error.failure.is_ambiguous:
            raise  # Feishu redelivers the event after an error response.
        return None
