"""The Telegram adapter for aiogram: it passes on every update, and sends each Bot API call unchanged."""

from collections.abc import Sequence
from typing import Any, Unpack

from msgspec.structs import replace

from ...adapters import Body, Call, Incoming, Posted, ReceiptPart, Sender, Target, Unit
from ...adapters.http import Upload
from ...adapters.telegram import Telegram
from ...adapters.telegram.receiver import TelegramReceiver
from ...adapters.telegram.targets import format_thread
from ...domain.options import AdapterOptions
from ...domain.value import Json

API_CALL_KEY = "bot_api_call"
"""The native payload's key for the method and its fields. The message's attachments are the call's uploads."""

_AIOGRAM_DEFAULTS: AdapterOptions = {"allow_bots": True, "typing": False, "failure_notice": "", "silent_marker": ""}


def format_upload_name(index: int) -> str:
    return f"upload{index}"


class _PassthroughReceiver(TelegramReceiver):
    def translate(self, raw: Json) -> Sequence[Incoming]:
        """Keep commands for other bots and the bot's own service messages, which the dispatcher's filters handle.

        The items of an album are not grouped, because the dispatcher takes one update at a time.
        """
        incoming = replace(super().translate(raw)[0], rejection_reason=None, own=False, album=None, raw=raw)
        if incoming.kind not in ("other", "action"):
            return [incoming]
        # The engine drops `other`, and treats some button values as approvals.
        kind = next((name for name in raw if name != "update_id"), "")
        incoming = replace(incoming, kind="action", value=kind)
        # Only an update that the adapter supports has a message id.
        return [_assign_target(incoming, kind, raw.get(kind)) if incoming.platform_id is None else incoming]

    async def acknowledge(self, event: Incoming) -> None:
        """Do nothing: a callback query can be answered only once, and the aiogram handler answers it."""


def _assign_target(incoming: Incoming, kind: str, event: Any) -> Incoming:
    """Use one partition for each kind and chat, so that a checkout query never waits behind a slow handler."""
    match event:
        case {"from": {"id": user_id}} | {"user": {"id": user_id}}:
            incoming = replace(incoming, sender=Sender(str(user_id)))
    match event:
        case {"chat": {"id": chat}} | {"from": {"id": chat}} | {"user": {"id": chat}}:
            return replace(incoming, target=Target("direct", str(chat), thread=kind))
    return incoming


def is_query(incoming: Incoming) -> bool:
    return incoming.kind == "action" and incoming.target.thread == incoming.value


class PassthroughTelegram(Telegram):
    def __init__(self, token: str, api_url: str, kinds: Sequence[str], **options: Unpack[AdapterOptions]) -> None:
        super().__init__(token, api_url, webhook_url=None, webhook_secret=None, **_AIOGRAM_DEFAULTS | options)
        self.receiver = receiver = _PassthroughReceiver(self._api, self._files, self.options.timeout, None, None)
        receiver.kinds = kinds

    def validate(self, body: Body) -> None:
        """Do nothing: Telegram validates the call, and the handler gets its error as it does without the ledger."""

    def render(self, message_id: str, body: Body) -> list[Unit]:
        return [Unit("card", native=body.native)]

    def render_fallback(self, unit: Unit) -> list[Unit]:
        return []

    async def send(self, call: Call) -> Posted:
        if call.unit.native is None:  # The notice that follows a possible duplicate.
            return await super().send(call)
        call.mark_not_written()
        method, fields = self._build_request(call)
        uploads = {
            format_upload_name(index): Upload(file.name, await call.read(file), file.content_type)
            for index, file in enumerate(call.intent.body.attachments)
        }
        result: Any = await self._api.invoke(method, fields, object, call=call, uploads=uploads)
        posted = result if isinstance(result, list) else [result]
        return [_build_receipt(call, item) for item in posted] or ReceiptPart()

    def _build_request(self, call: Call) -> tuple[str, Json]:
        if call.unit.native is None:
            return super()._build_request(call)
        method, fields = call.unit.native[API_CALL_KEY]
        if call.target.id != call.intent.target.id:  # The group has migrated, so its old message ids are invalid.
            fields = {name: value for name, value in fields.items() if not name.startswith(("reply_to", "reply_param"))}
            fields["chat_id"] = call.target.id
        return method, fields

    def _build_found_receipt(self, call: Call, message: Json) -> ReceiptPart:
        return _build_receipt(call, message)


def _build_receipt(call: Call, result: Json) -> ReceiptPart:
    """Keep the whole `result`, which the handler gets as its call's return value."""
    location = {} if call.target.id == call.intent.target.id else {"chat": call.target.id}
    topic = result.get("message_thread_id") if result.get("is_topic_message") else None
    thread = format_thread(topic, result.get("direct_messages_topic", {}).get("topic_id"))
    return ReceiptPart(str(result.get("message_id") or "") or None, thread, raw={"result": result, **location})
