"""Streams in a personal chat: informative updates, then append-only text, then a final message."""

from ...domain.batch import Unit
from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ...domain.value import Json
from ..call import Call, PlatformError
from ..native_stream import CancelReason, Frame, NativeStream
from ..support.previews import PLACEHOLDER
from .api import Connector, ResourceResponse
from .requests import build_message, strip_mention_ids


class TeamsStream(NativeStream):
    append_only = True
    rolls_over = False
    """A chat has one stream at a time."""

    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._open_streams: dict[tuple[str, str | None], str] = {}
        """The text of each stream that this process opened. Teams accepts only a final message that extends it."""

    def supports(self, target: Target, thread: str | None) -> bool:
        return target.kind == "direct"

    async def begin(self, call: Call, frame: Frame) -> ReceiptPart:
        response = await self._post_update(call, frame, {"streamSequence": 1})
        if response.id:
            self._open_streams[call.target.id, response.id] = call.unit.text
        return ReceiptPart(response.id, raw={"first": call.unit.index})

    async def update(self, call: Call, stream: ReceiptPart, frame: Frame) -> None:
        # Teams rejects informative updates once text is streamed.
        if stream.platform_id is None or (frame.confirmed_markup and frame.confirmed_markup == call.unit.text):
            return
        # The unit indexes of previews decrease.
        sequence = (stream.raw or {})["first"] - call.unit.index + 1
        await self._post_update(call, frame, {"streamId": stream.platform_id, "streamSequence": sequence})
        self._open_streams[call.target.id, stream.platform_id] = call.unit.text

    async def finalize(self, call: Call, stream: ReceiptPart) -> None:
        final = build_message(call.unit)
        streamed = self._open_streams.get((call.target.id, stream.platform_id), "")
        is_extension = "text" in final and final["text"].startswith(strip_mention_ids(streamed))
        closing_activity = final if is_extension else build_message(Unit(text=streamed or PLACEHOLDER))
        if not (await self._post_final(call, stream, closing_activity) and is_extension):
            await self._connector.put(call, stream, final)

    async def cancel(self, call: Call, stream: ReceiptPart, reason: CancelReason) -> None:
        if stream.platform_id is None:
            return
        if reason == "interrupted":
            await self.finalize(call, stream)
            return
        streamed = self._open_streams.get((call.target.id, stream.platform_id))
        await self._post_final(call, stream, build_message(Unit(text=streamed or PLACEHOLDER)))
        await self._connector.delete(call, stream)

    async def _post_final(self, call: Call, stream: ReceiptPart, final: Json) -> bool:
        """Return False if Teams rejects `final`: the stream has timed out, was stopped or is already finalized."""
        try:
            response = await self._post(call, final, {"streamId": stream.platform_id, "streamType": "final"})
            is_accepted = response.error is None
        except PlatformError as error:
            if error.failure.is_retryable or error.failure.is_ambiguous:
                raise
            is_accepted = False
        self._open_streams.pop((call.target.id, stream.platform_id), None)
        return is_accepted

    async def _post_update(self, call: Call, frame: Frame, info: Json) -> ResourceResponse:
        kind, text = (
            ("streaming", strip_mention_ids(call.unit.text)) if call.unit.text else ("informative", frame.progress)
        )
        typing = {"type": "typing", "text": text, "textFormat": "markdown" if call.unit.text else "plain"}
        return await self._post(call, typing, {**info, "streamType": kind})

    async def _post(self, call: Call, activity: Json, info: Json) -> ResourceResponse:
        entities = [*activity.get("entities", ()), {"type": "streaminfo", **info}]
        stream_activity = {**activity, "entities": entities, "channelData": {**activity.get("channelData", {}), **info}}
        return await self._connector.post(call.target, None, stream_activity, call)
