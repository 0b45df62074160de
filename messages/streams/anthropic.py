"""Reads the Anthropic SDK's message streams. Its `stream` helper yields the same events among its own."""

from typing import Any

from .output import StreamOutput
from .reader import EventReader


class AnthropicReader(EventReader):
    final_event = "Anthropic's message_stop event"

    def __init__(self, output: StreamOutput) -> None:
        super().__init__(output)
        self._section_key = object()
        self._has_message_started = False

    async def read_event(self, event: Any) -> None:
        match event.type:
            case "message_start":
                if self._has_message_started:
                    self.check_complete()
                self._has_message_started, self.is_complete, self._section_key = True, False, object()
            case "content_block_start" if event.content_block.type.endswith("tool_use"):
                # Adjacent text blocks share a section, because a citation splits a sentence into several.
                self._section_key = object()
                await self.output.show_tool_call(event.content_block.name)
            case "content_block_delta" if event.delta.type == "text_delta":
                await self.output.append(self._section_key, event.delta.text)
            case "message_stop":
                self.is_complete = True
