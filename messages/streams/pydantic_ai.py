"""Reads a pydantic-ai run: the events of `run_stream_events`, or the result object of `run_stream`."""

from contextvars import ContextVar
from typing import Any

from ...domain.errors import IncompleteStream, InvalidMessage
from .output import StreamOutput
from .reader import EventReader

active_run_reader: ContextVar[PydanticAIReader | None] = ContextVar("active_run_reader", default=None)
"""The reader that iterates `run_stream_events` directly, with no application code in between to filter the events."""


class PydanticAIReader(EventReader):
    final_event = "pydantic-ai's AgentRunResultEvent"

    def __init__(self, output: StreamOutput) -> None:
        super().__init__(output)
        self.run_events: Any = None
        self._origin: Any = None
        self._section_key = object()
        self._text_parts: dict[int, str] = {}
        """The text parts of the current response, by index."""
        self._live_response_ids: set[str] = set()

    async def read_live_event(self, event: Any) -> None:
        """Read an event from inside a model step. The run yields it only after the step has completed."""
        if event.origin.response_id not in self._live_response_ids:
            if event.origin.run_id != self.run_events.all_messages()[-1].run_id:
                return  # It is from an agent that a tool runs.
            self._live_response_ids.add(event.origin.response_id)
        await self._read_model_event(event)

    async def read_event(self, event: Any) -> None:
        match event.event_kind:
            case "part_start" | "part_delta":
                if event.origin is None or event.origin.response_id not in self._live_response_ids:
                    await self._read_model_event(event)
            case "function_tool_call":
                await self.output.show_tool_call(event.part.tool_name)
            case "model_response_rejected":
                await self._discard_response()
            case "agent_run_result":
                await self._read_result(event.result, event.result.output)

    async def read_streamed_result(self, result: Any) -> None:
        # Unlike the deltas, the cumulative text has passed the agent's output validators.
        async for text in result.stream_text():
            await self.output.replace(self._section_key, text)
        await self._read_result(result, await result.get_output())

    async def _read_model_event(self, event: Any) -> None:
        self.is_complete = False
        if event.origin != self._origin:
            if event.origin and self._origin and event.origin.supersedes(self._origin):
                await self._discard_response()
            self._origin, self._section_key, self._text_parts = event.origin, object(), {}
        if event.event_kind == "part_start":
            if event.part.part_kind in ("tool-call", "builtin-tool-call"):
                await self.output.show_tool_call(event.part.tool_name)
            elif event.part.part_kind == "text":
                await self._set_text_part(event.index, event.part.content)
        elif event.event_kind == "part_delta" and event.delta.part_delta_kind == "text":
            text = event.delta.content_delta
            if self._text_parts.get(event.index) and event.index == max(self._text_parts):
                self._text_parts[event.index] += text
                await self.output.append(self._section_key, text)
            else:
                await self._set_text_part(event.index, self._text_parts.get(event.index, "") + text)

    async def _set_text_part(self, index: int, text: str) -> None:
        """Parts that are not adjacent have a tool call or reasoning between them, and become separate paragraphs."""
        self._text_parts[index], joined = text, ""
        for part_index, part in sorted(self._text_parts.items()):
            joined += f"\n\n{part}" if joined and part and part_index - 1 not in self._text_parts else part
        await self.output.replace(self._section_key, joined)

    async def _discard_response(self) -> None:
        self._text_parts = {}
        await self.output.replace(self._section_key, "")

    async def _read_result(self, result: Any, output: object) -> None:
        for message in result.new_messages():
            if message.kind == "response":
                check_response_complete(message)
        if isinstance(output, str):
            # An output validator or an output function may have changed the text that was streamed.
            await self.output.replace(self._section_key, output)
        elif output is not None and type(output).__name__ != "DeferredToolRequests":
            raise InvalidMessage(f"the agent's output must be text, not {type(output).__name__}")
        self.is_complete, self._section_key = True, object()


def check_response_complete(response: Any) -> None:
    """Raise `IncompleteStream` if the provider's stream for `response`, a `ModelResponse`, ended early."""
    details = response.provider_details or {}
    # A Chat Completions response is marked complete regardless. It has a `timestamp` detail from its first chunk, and a
    # `finish_reason` detail only if the provider sent one.
    lacks_finish_reason = "timestamp" in details and not details.keys() & {"finish_reason", "refusal"}
    is_truncated = response.state == "incomplete" or (response.state == "complete" and lacks_finish_reason)
    if is_truncated or response.finish_reason == "error":
        raise IncompleteStream(f"the stream of the model {response.model_name!r} ended without its final event")
