"""Reads the OpenAI SDK's Chat Completions and Responses streams, and the events of their `stream` helpers."""

from typing import Any

from ...domain.errors import IncompleteStream
from .output import StreamOutput
from .reader import EventReader


class OpenAIReader(EventReader):
    final_event = "OpenAI's finish_reason or response.completed event"

    def __init__(self, output: StreamOutput) -> None:
        super().__init__(output)
        self._section_key = object()
        self._has_response_started = False

    async def read_event(self, event: Any) -> None:
        match getattr(event, "type", None):
            case None:
                await self._read_chat_chunk(event)
            case "chunk":  # The helper's other events repeat the content of this one.
                await self._read_chat_chunk(event.chunk)
            case "response.created":
                if self._has_response_started:
                    self.check_complete()
                self._has_response_started, self.is_complete = True, False
            case "response.output_item.added":
                self._section_key = object()
                if event.item is not None and event.item.type.endswith("_call"):
                    name = getattr(event.item, "name", None) or event.item.type.removesuffix("_call")
                    await self.output.show_tool_call(name)
            case "response.output_text.delta" | "response.refusal.delta":
                await self.output.append(self._section_key, event.delta)
            case "response.completed" | "response.incomplete":  # The latter is a limit, such as max_output_tokens.
                self.is_complete = True
            case "response.failed":
                raise IncompleteStream(f"the OpenAI response failed: {event.response.error!r}")
            case "error":
                raise IncompleteStream(f"the OpenAI response failed: {event.message}")

    async def _read_chat_chunk(self, chunk: Any) -> None:
        # The SDK does not validate chunks, and compatible servers omit `choices`, `index` or `delta` from some.
        for choice in chunk.choices or ():
            if choice.index:
                continue
            if (delta := choice.delta) and (delta.content or delta.refusal or delta.tool_calls):
                self.is_complete = False
                await self.output.append(self._section_key, delta.content or delta.refusal)
                for call in delta.tool_calls or ():
                    if call.function and call.function.name:
                        await self.output.show_tool_call(call.function.name)
            if choice.finish_reason == "error":
                raise IncompleteStream("the OpenAI response failed: its finish_reason is 'error'")
            if choice.finish_reason:
                self.is_complete, self._section_key = True, object()
