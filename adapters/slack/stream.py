"""Streams a reply in a thread with `chat.startStream`."""

from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ...domain.value import Json
from ..call import Call, PlatformError, refused
from ..markdown import neutralize_mentions
from ..native_stream import CancelReason, Frame, NativeStream
from . import requests
from .api import WebApi, has_error_code, suppress_errors
from .dialect import MRKDWN, to_markdown
from .payloads import PostResponse

_NOT_STREAMING = "message_not_in_streaming_state"


class SlackStream(NativeStream):
    append_only = True

    def __init__(self, api: WebApi) -> None:
        self._api = api

    def supports(self, target: Target, thread: str | None) -> bool:
        return thread is not None

    async def begin(self, call: Call, frame: Frame) -> ReceiptPart:
        if call.intent.body.visible_to is not None:
            raise refused("invalid_payload", "a stream cannot be ephemeral")
        channel, recipient = await self._api.get_channel_id(call), call.reply_context
        request = {"channel": channel, "chunks": _build_chunks(call, frame), **requests.build_thread_fields(call)}
        if recipient.get("user") and recipient.get("team"):
            request |= {"recipient_user_id": recipient["user"], "recipient_team_id": recipient["team"]}
        elif not channel.startswith("D"):
            raise refused("invalid_payload", "a stream in a channel requires a recipient user and team")
        posted = await self._api.post_json("chat.startStream", request, PostResponse, call)
        return ReceiptPart(posted.ts, thread=requests.get_thread_ts(call))

    async def update(self, call: Call, stream: ReceiptPart, frame: Frame) -> None:
        try:
            await self._api.post_for_message("chat.appendStream", call, stream, {"chunks": _build_chunks(call, frame)})
        except PlatformError as error:
            if not has_error_code(error, _NOT_STREAMING):
                raise
            # Slack stops a stream after a few minutes. The message is editable after that.
            if call.unit.text:
                await self._replace_text(call, stream)

    async def finalize(self, call: Call, stream: ReceiptPart) -> None:
        """An append is not idempotent, so the remaining text is sent with an edit."""
        await self._stop_stream(call, stream)
        await self._replace_text(call, stream)

    async def cancel(self, call: Call, stream: ReceiptPart, reason: CancelReason) -> None:
        if reason == "interrupted":
            await self.finalize(call, stream)
            return
        with suppress_errors("message_not_found"):
            await self._stop_stream(call, stream)
            await self._api.post_for_message("chat.delete", call, stream, {})

    async def _stop_stream(self, call: Call, stream: ReceiptPart) -> None:
        with suppress_errors(_NOT_STREAMING, "stopped_by_user"):
            await self._api.post_for_message("chat.stopStream", call, stream, requests.build_metadata(call))

    async def _replace_text(self, call: Call, stream: ReceiptPart) -> None:
        fields = requests.build_update(call.unit) | requests.build_metadata(call)
        await self._api.post_for_message("chat.update", call, stream, fields)


def _build_chunks(call: Call, frame: Frame) -> list[Json]:
    previous, current = to_markdown(frame.confirmed_markup), to_markdown(call.unit.text)
    if not current.startswith(previous):
        raise refused("invalid_payload", "a stream is append-only, but the new text changes earlier text")
    chunks: list[Json] = [{"type": "markdown_text", "text": current[len(previous) :]}] if current != previous else []
    if frame.progress:
        title = neutralize_mentions(frame.progress, MRKDWN)[:256]
        chunks.append({"type": "task_update", "id": "progress", "title": title, "status": "in_progress"})
    return chunks
