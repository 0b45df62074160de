"""Reads LangGraph's `messages` stream mode, in each of its formats, and a LangChain chat model's `astream`."""

from dataclasses import dataclass, field
from typing import Any

from ...domain.errors import IncompleteStream, InvalidMessage
from ..attachments import File
from .output import Progress, StreamOutput
from .reader import EventReader

_TOOL_NODE_PREFIX = "tools:"
"""`ToolNode` and the prebuilt agents name their tool node `tools`."""
_PROVIDERS_WITH_FINISH_REASON = ("openai", "anthropic")
_FINISH_REASON_KEYS = ("finish_reason", "normalized_finish_reason", "finish_state", "stop_reason")


@dataclass(eq=False)
class _Message:
    task: str
    chunks: list[str] = field(default_factory=list)
    is_replaced: bool = False
    is_finished: bool = False
    expects_finish_reason: bool = False
    """LangChain adds a last chunk to a truncated stream too, so only the provider's finish reason proves the end."""

    def add_chunk(self, chunk: Any) -> None:
        self.chunks.append(str(chunk.text))
        self.expects_finish_reason |= chunk.response_metadata.get("model_provider") in _PROVIDERS_WITH_FINISH_REASON
        self.is_finished |= (
            chunk.type == "ai"
            or any(chunk.response_metadata.get(key) for key in _FINISH_REASON_KEYS)
            or (chunk.chunk_position == "last" and not self.expects_finish_reason)
        )


class LangGraphReader(EventReader):
    final_event = "the finish reason or last chunk of a LangGraph message"

    def __init__(self, output: StreamOutput) -> None:
        super().__init__(output)
        self._has_messages = False
        self._messages: dict[str, _Message] = {}

    async def read_event(self, event: Any) -> None:
        match event:
            case {"type": str(mode), "ns": _, "data": payload} | (str(mode), payload) | (tuple(), str(mode), payload):
                if mode == "messages":
                    await self._read_message(*payload)
                elif mode == "custom" and isinstance(payload, Progress):
                    await self.output.message.progress(payload.text)
                elif mode == "custom" and isinstance(payload, File):
                    await self.output.message.attach(payload)
            case (tuple(), (message, dict(metadata))) | (message, dict(metadata)) if hasattr(message, "content"):
                await self._read_message(message, metadata)
            case message if hasattr(message, "content"):
                await self._read_message(message, {})
            case _:
                raise InvalidMessage(
                    f'a stream cannot yield a {type(event).__name__}; LangGraph needs stream_mode="messages"'
                )

    async def _read_message(self, message: Any, metadata: dict[str, Any]) -> None:
        self._has_messages = True
        task = metadata.get("langgraph_checkpoint_ns", "")
        is_in_tool = any(segment.startswith(_TOOL_NODE_PREFIX) for segment in task.split("|"))
        if is_in_tool or message.type not in ("ai", "AIMessageChunk"):
            return
        if (state := self._messages.get(message.id)) is None:
            # A task that starts another message has retried the call that failed, or has fallen back from it.
            for other in self._messages.values():
                if other.task == task and not other.is_finished:
                    other.is_replaced = True
                    await self.output.replace(other, "")
            state = self._messages[message.id] = _Message(task)
        if state.is_replaced:  # It had not failed: the task's calls are concurrent.
            state.is_replaced = False
            await self.output.replace(state, "".join(state.chunks))
        state.add_chunk(message)
        await self.output.append(state, state.chunks[-1])
        for call in message.tool_calls if message.type == "ai" else message.tool_call_chunks:
            if call["name"]:
                await self.output.show_tool_call(call["name"])

    def check_complete(self) -> None:
        if not self._has_messages:
            raise InvalidMessage('the LangGraph stream had no messages: its stream_mode must include "messages"')
        if not all(message.is_finished or message.is_replaced for message in self._messages.values()):
            raise IncompleteStream(f"the stream ended without {self.final_event}")
