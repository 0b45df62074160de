"""Telegram's native stream: a draft in a private chat, which has no message id and expires by itself."""

from zlib import crc32

from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ..call import Call
from ..native_stream import Frame, NativeStream
from . import requests
from .bot_api import BotApi
from .targets import is_business_chat, is_shared

_MAX_DRAFT_ID = (1 << 31) - 1
_LOCATION_FIELDS = ("chat_id", "message_thread_id")


class DraftStream(NativeStream):
    rolls_over = False

    def __init__(self, api: BotApi) -> None:
        self._api = api

    def supports(self, target: Target, thread: str | None) -> bool:
        return not (is_shared(target) or is_business_chat(target.id))

    async def begin(self, call: Call, frame: Frame) -> ReceiptPart:
        await self._send_draft(call)
        return ReceiptPart()

    async def update(self, call: Call, stream: ReceiptPart, frame: Frame) -> None:
        await self._send_draft(call)

    async def _send_draft(self, call: Call) -> None:
        fields = requests.build_destination_fields(call)
        fields = {name: value for name, value in fields.items() if name in _LOCATION_FIELDS}
        # Telegram animates changes to a draft with the same id. The id must not be zero.
        fields["draft_id"] = crc32(call.message_id.encode()) % _MAX_DRAFT_ID + 1
        fields |= requests.build_content_fields(call.unit, "text")
        await self._api.invoke("sendMessageDraft", fields, object, call=call)
