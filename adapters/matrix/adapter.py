"""The Matrix adapter. A transaction id makes a retry idempotent, and a marker in the event allows reconciliation."""

import time
from collections.abc import Sequence
from typing import Unpack

from ...domain.batch import Unit
from ...domain.capabilities import Capabilities, Rate
from ...domain.content import Reaction
from ...domain.errors import InvalidConfig
from ...domain.failure import Failure
from ...domain.options import AdapterOptions
from ...domain.receipt import ReceiptPart, Verdict
from ...domain.target import Target
from ...domain.value import Json
from ..call import Call, PlatformError, refused
from ..http_adapter import HttpAdapter
from ..support.settings import require_token
from ..transport.foreign_responses import match_json_fields
from . import reactions, requests, targets
from .api import Homeserver
from .dialect import MatrixHtml
from .encryption import Encryption
from .receiver import MatrixReceiver
from .reconcile import create_receipt, search_history

_ERROR_FORMAT = match_json_fields(errcode=str)


class Matrix(HttpAdapter):
    """One device of one Matrix user."""

    type = "matrix"
    capabilities = Capabilities(
        text_limit=requests.TEXT_BYTES,
        text_unit="utf8",
        upload=True,
        voice=True,
        caption_limit=requests.TEXT_BYTES,
        reply=True,
        native_thread=True,
        silent=True,
        reactions=True,
        edit=True,
        delete=True,
        idempotency_window=24 * 3600.0,
        reconcile=True,
        retry_after=True,
        origin="native",
    )
    dialect = MatrixHtml()
    # Synapse's default limit. Previews at this interval leave the burst for the final message.
    rates = (Rate(1, 5, burst=10),)
    preview_interval = 5.0

    def __init__(
        self,
        token: str,
        api_url: str,
        *,
        encryption_store: str | None = None,
        accept_invites_from: Sequence[str] = (),
        notices: bool = False,
        **options: Unpack[AdapterOptions],
    ) -> None:
        """Configure the access `token` for the homeserver `api_url`. Raises `InvalidConfig` for an invalid argument.

        `encryption_store` is the directory for encryption keys. `accept_invites_from` lists the user ids whose
        invitations are accepted, or "*". `notices` sends `m.notice` instead of `m.text`.
        """
        require_token(token, "the Matrix access token", "expected ASCII characters without spaces")
        if not all(user_id == "*" or targets.USER_ID.fullmatch(user_id) for user_id in accept_invites_from):
            raise InvalidConfig('accept_invites_from must be a list of user ids such as "@ada:example.org", or ["*"]')
        super().__init__(_ERROR_FORMAT, secrets=[token], connection=[token, api_url], **options)
        self._notices = notices
        self._server = Homeserver(self._http, api_url, token)
        self._encryption = Encryption(self._server, encryption_store)
        self.receiver = MatrixReceiver(self._server, self._encryption, accept_invites_from, self.options.timeout)

    def parse_target(self, target: str) -> Target:
        return targets.parse_target(target)

    def needs_preparation(self, unit: Unit) -> bool:
        return unit.action == "send"

    async def prepare(self, call: Call) -> Json:
        """Record the device (the scope of a transaction id) and the server time, and upload the attachment."""
        device = (await self._server.get_identity()).device_id
        prepared: Json = {"device": device, "after": self._server.get_server_time()}
        if call.unit.attachment is not None:
            is_encrypted = await self._encryption.get_settings(call.target.id) is not None
            prepared["file"] = await self._upload(call, is_encrypted=is_encrypted)
        return prepared

    async def send(self, call: Call) -> ReceiptPart:
        call.mark_not_written()
        if call.is_possibly_sent and (part := await self._reconcile_before_retry(call)):
            return part
        encryption = await self._encryption.get_settings(call.target.id)
        file = (call.unit.prepared or {}).get("file")
        if file is not None and encryption is not None and "url" in file:  # The room became encrypted.
            file = await self._upload(call, is_encrypted=True)
        content = requests.build_message(call, file, notices=self._notices)
        return create_receipt(call, await self._send_event(call, content, encryption), file)

    async def edit(self, call: Call, subject: ReceiptPart) -> None:
        call.mark_not_written()
        # The server accepts an edit of a redacted event, but no client displays it.
        if not (await self._server.get_event(call.target.id, subject.platform_id or ""))["content"]:
            raise refused("not_found", "the message to edit was redacted")
        encryption = await self._encryption.get_settings(call.target.id)
        await self._send_event(call, requests.build_replacement(call, subject, notices=self._notices), encryption)

    async def delete(self, call: Call, subject: ReceiptPart) -> None:
        await self._server.redact(call, subject.platform_id or "", call.key)

    async def add_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await reactions.add_reaction(self._server, call, subject.platform_id or "", reaction.emoji)

    async def remove_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await reactions.remove_reaction(self._server, call, subject.platform_id or "", reaction.emoji)

    async def reconcile(self, call: Call) -> Verdict:
        return await search_history(self._server, call)

    async def probe(self) -> None:
        await self._server.get_identity(fresh=True)

    async def check(self) -> str:
        identity, device = await self._server.get_identity(fresh=True), self._encryption.device
        encryption = "encryption off" if device is None else f"encryption key {await device.publish_identity()}"
        return f"{identity.user_id} (device {identity.device_id or 'none'}, {encryption})"

    async def close(self) -> None:
        await super().close()
        if self._encryption.device is not None:
            self._encryption.device.close()

    async def _reconcile_before_retry(self, call: Call) -> ReceiptPart | None:
        """Search history first, because a transaction id is scoped to one device and is discarded on logout."""
        device = (await self._server.get_identity()).device_id
        is_same_device = device is not None and device == (call.unit.prepared or {}).get("device")
        verdict = await search_history(self._server, call)
        if verdict.parts:
            return verdict.parts[0]
        if is_same_device:
            return None
        if verdict.outcome == "unresolved":
            raise PlatformError(Failure("conflict", f"another device tried to send it, and {verdict.detail}"))
        window = self.options.timeout + self.options.settle
        if (remaining := call.first_attempt_at + window - time.time()) > 0:
            detail = "another device's attempt may still take effect"
            raise PlatformError(Failure("transient", detail, True, min(remaining, window), is_chat_scoped=True))
        return None

    async def _upload(self, call: Call, *, is_encrypted: bool) -> Json:
        attachment = call.unit.attachment
        assert attachment is not None
        data = await call.read(attachment)
        file_info = requests.build_file_info(attachment, len(data))
        if is_encrypted:
            return file_info | {"file": await self._encryption.require_device().upload(data)}
        return file_info | {"url": await self._server.upload(data, attachment.content_type)}

    async def _send_event(self, call: Call, event: Json, encryption: Json | None) -> str:
        room, kind = call.target.id, "m.room.message"
        if encryption is not None:
            kind = "m.room.encrypted"
            event = await self._encryption.require_device().encrypt(room, encryption, event)
        response = await self._server.request("PUT", "rooms", room, "send", kind, call.key, body=event, call=call)
        return str(response["event_id"])
