"""Native streaming through CardKit. The streamed card becomes the final message."""

from contextlib import suppress

from msgspec.structs import replace

from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ...domain.value import Json
from ..call import Call, PlatformError
from ..native_stream import CancelReason, Frame, NativeStream
from ..support.previews import PLACEHOLDER
from . import comments, requests
from .api import STREAM_CLOSED_CODES, OpenApi


class CardStream(NativeStream):
    def __init__(self, api: OpenApi) -> None:
        self._api = api

    def supports(self, target: Target, thread: str | None) -> bool:
        return not comments.is_document(target)

    async def begin(self, call: Call, frame: Frame) -> ReceiptPart:
        call.mark_not_written()
        # If the receipt is lost, the card cannot be found again. So it is first posted with only a placeholder.
        source = _encode_card(requests.build_card(PLACEHOLDER, streaming=True))
        card = {"card_id": await self._api.create_resource("cardkit/v1/cards", "card_id", json=source)}
        stream = replace(await self._api.post_message(call, "interactive", {"type": "card", "data": card}), raw=card)
        with suppress(PlatformError):  # The next frame or the final message includes this text.
            await self.update(call, stream, frame)
        return stream

    async def update(self, call: Call, stream: ReceiptPart, frame: Frame) -> None:
        path = f"/elements/{requests.ELEMENT_ID}/content"
        if await self._update_card(call, stream, "PUT", path, {"content": call.unit.text}):
            await self._replace_card(call, stream)

    async def finalize(self, call: Call, stream: ReceiptPart) -> None:
        await self._replace_card(call, stream)
        settings = requests.encode_json({"config": {"streaming_mode": False}})
        await self._update_card(call, stream, "PATCH", "/settings", {"settings": settings})

    async def cancel(self, call: Call, stream: ReceiptPart, reason: CancelReason) -> None:
        await (self.finalize(call, stream) if reason == "interrupted" else self._api.recall_message(call, stream))

    async def _replace_card(self, call: Call, stream: ReceiptPart) -> None:
        await self._update_card(call, stream, "PUT", "", {"card": _encode_card(requests.build_unit_card(call))})

    async def _update_card(self, call: Call, stream: ReceiptPart, method: str, path: str, fields: Json) -> bool:
        """Return True if streaming mode has ended, as it does after 10 minutes. The card can still be replaced."""
        fields = {**fields, "sequence": await call.next_number()}
        card_path = f"cardkit/v1/cards/{(stream.raw or {})['card_id']}"
        allowed = STREAM_CLOSED_CODES if path else ()
        return (await self._api.request(method, card_path + path, call, json=fields, allowed_codes=allowed)).code != 0


def _encode_card(card: Json) -> Json:
    return {"type": "card_json", "data": requests.encode_json(card)}
