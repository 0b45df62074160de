"""Native streaming in a direct chat. After a rejection, the engine sends the complete text as a normal message."""

from typing import NamedTuple

from ...domain.failure import Failure
from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ...domain.value import Json
from ..call import Call, PlatformError, refused
from ..native_stream import CancelReason, Frame, NativeStream
from ..support.previews import PLACEHOLDER
from .api import BotApi, build_passive_fields, get_chat_path
from .dialect import OPENING_TAG

GENERATING, FINISHED = 1, 10


class _StreamState(NamedTuple):
    frame_count: int
    text: str


class QQStream(NativeStream):
    append_only = True

    def __init__(self, api: BotApi, content_type: str) -> None:
        self._api, self._content_type = api, content_type
        # A frame needs the index and text of the previous one, so only this process can continue these streams.
        self._streams: dict[str | None, _StreamState] = {}

    def supports(self, target: Target, thread: str | None) -> bool:
        return target.kind == "direct"

    async def begin(self, call: Call, frame: Frame) -> ReceiptPart:
        call.mark_not_written()
        if not (text := _get_streamable_text(call.unit.text)) or not (passive := await build_passive_fields(call)):
            raise refused("invalid_payload", "only a reply that starts with text can be streamed")
        id = await self._send_frame(call, {**passive, "index": 0}, text, GENERATING)
        self._streams[id] = _StreamState(1, text)
        return ReceiptPart(id, raw=passive)

    async def update(self, call: Call, stream: ReceiptPart, frame: Frame) -> None:
        await self._send_next_frame(call, stream, _get_streamable_text(call.unit.text), GENERATING)

    async def finalize(self, call: Call, stream: ReceiptPart) -> None:
        if OPENING_TAG.search(call.unit.text):
            raise refused("not_found", "a stream cannot contain media")
        try:
            await self._send_next_frame(call, stream, call.unit.text, FINISHED)
        except PlatformError as error:
            if call.is_possibly_sent and not error.failure.is_retryable:
                # An earlier final frame may have closed the stream, and a normal message would then be a duplicate.
                raise PlatformError(Failure("conflict", f"the stream may have ended: {error.failure}")) from None
            raise

    async def cancel(self, call: Call, stream: ReceiptPart, reason: CancelReason) -> None:
        if previous := self._streams.get(stream.platform_id):
            text = _get_streamable_text(call.unit.text)
            final_text = text if text.startswith(previous.text) else previous.text
            try:
                await self._send_next_frame(call, stream, final_text, FINISHED)
            except PlatformError as error:
                if error.failure.is_retryable:
                    raise
                del self._streams[stream.platform_id]
        if reason == "removed":
            await self._api.request("DELETE", f"{get_chat_path(call.target)}/messages/{stream.platform_id}", None, call)

    async def _send_next_frame(self, call: Call, stream: ReceiptPart, text: str, state: int) -> None:
        id = stream.platform_id
        if (previous := self._streams.get(id)) is None or not text.startswith(previous.text):
            raise refused("not_found", "the stream cannot be continued with this text")
        self._streams[id] = _StreamState(previous.frame_count + 1, text)
        location_fields = {**(stream.raw or {}), "index": previous.frame_count, "stream_msg_id": id}
        try:
            await self._send_frame(call, location_fields, text, state)
        except PlatformError as error:
            if not error.failure.is_ambiguous:
                self._streams[id] = previous
            raise
        if state == FINISHED:
            del self._streams[id]

    async def _send_frame(self, call: Call, location_fields: Json, text: str, state: int) -> str | None:
        frame = {"input_mode": "replace", "input_state": state, "content_type": self._content_type, "content_raw": text}
        path = f"{get_chat_path(call.target)}/stream_messages"
        return (await self._api.request("POST", path, location_fields | frame, call)).id


def _get_streamable_text(text: str) -> str:
    """Return the text before the first tag, and nothing for the placeholder: streamed text cannot be retracted."""
    return "" if text == PLACEHOLDER else OPENING_TAG.split(text, maxsplit=1)[0]
