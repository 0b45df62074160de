"""A fake model provider. It streams scripted responses in the OpenAI and Anthropic wire formats."""

import asyncio
import json
from dataclasses import dataclass, field
from itertools import count

from aiohttp import web

from tests.support.fake_server import FakeServer

API_KEY = "not-a-real-key"
REASONING = "private reasoning"
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
}


@dataclass
class ModelResponse:
    """Reasoning, then `chunks` of text, then `tool_calls`, which maps each tool's name to its arguments."""

    chunks: list[str] = field(default_factory=list)
    tool_calls: dict[str, dict] = field(default_factory=dict)
    is_truncated: bool = False
    """The connection closes normally before the final events."""
    resume: asyncio.Event | None = None
    """The final events are sent once this is set."""


class ModelServer(FakeServer):
    posting = "create_chat_completion"

    def __init__(self):
        super().__init__()
        self.responses = []
        self.respond = lambda request_body: self.responses.pop(0)
        self._ids = count(1)

    def routes(self):
        return [
            web.post("/v1/chat/completions", self.create_chat_completion),
            web.post("/v1/responses", self.create_response),
            web.post("/v1/messages", self.create_message),
        ]

    async def create_chat_completion(self, request):
        return await self._stream(request, _build_chat_events)

    async def create_response(self, request):
        return await self._stream(request, _build_responses_events)

    async def create_message(self, request):
        return await self._stream(request, _build_anthropic_events)

    async def _stream(self, request, build_events):
        response = self.respond(self.record_fields(request, await request.json()))
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        if response is None:
            return stream
        events, final_events = build_events(response, next(self._ids))
        await stream.write(_encode_events(events))
        if response.resume is not None:
            await response.resume.wait()
        if not response.is_truncated:
            await stream.write(_encode_events(final_events))
        return stream


def _encode_events(events):
    lines = (
        f"event: {event['type']}\ndata: {json.dumps(event)}"
        if "type" in event
        else f"data: {event if isinstance(event, str) else json.dumps(event)}"
        for event in events
    )
    return "".join(f"{line}\n\n" for line in lines).encode()


def _build_chat_events(response, id):
    header = {"id": f"chatcmpl-{id}", "object": "chat.completion.chunk", "created": 1, "model": "model"}

    def build_chunk(finish_reason=None, **delta):
        return header | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    events = [build_chunk(role="assistant", content=""), build_chunk(reasoning_content=REASONING)]
    events += [build_chunk(content=chunk) for chunk in response.chunks]
    for index, (name, arguments) in enumerate(response.tool_calls.items()):
        call = {"id": f"call_{id}_{index}", "type": "function", "function": {"name": name, "arguments": ""}}
        events.append(build_chunk(tool_calls=[{"index": index, **call}]))
        events.append(build_chunk(tool_calls=[{"index": index, "function": {"arguments": json.dumps(arguments)}}]))
    usage = header | {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}}
    return events, [build_chunk("tool_calls" if response.tool_calls else "stop"), usage, "[DONE]"]


def _build_responses_events(response, id):
    body = {"id": f"resp_{id}", "object": "response", "created_at": 1, "model": "model", "output": []}
    events, items = [{"type": "response.created", "response": body | {"status": "in_progress"}}], []

    def add_item(item, item_events, **final_fields):
        item["id"] = f"item_{id}_{len(items)}"
        location = {"output_index": len(items), "item_id": item["id"]}
        items.append(item | final_fields)
        events.append({"type": "response.output_item.added", "item": item, **location})
        events.extend(event | location for event in item_events)
        events.append({"type": "response.output_item.done", "item": items[-1], **location})

    summary = {"type": "response.reasoning_summary_text.delta", "delta": REASONING, "summary_index": 0}
    add_item({"type": "reasoning", "summary": []}, [summary])
    if response.chunks:
        part = {"type": "output_text", "text": "", "annotations": []}
        delta = {"type": "response.output_text.delta", "content_index": 0, "logprobs": []}
        add_item(
            {"type": "message", "role": "assistant", "status": "in_progress", "content": []},
            [{"type": "response.content_part.added", "content_index": 0, "part": part}]
            + [delta | {"delta": chunk} for chunk in response.chunks],
            status="completed",
            content=[part | {"text": "".join(response.chunks)}],
        )
    for name, arguments in response.tool_calls.items():
        add_item(
            {"type": "function_call", "name": name, "call_id": f"call_{id}_{name}", "arguments": ""},
            [{"type": "response.function_call_arguments.delta", "delta": json.dumps(arguments)}],
            arguments=json.dumps(arguments),
        )
    events.append({"type": "response.completed", "response": body | {"status": "completed", "output": items}})
    events = [event | {"sequence_number": number} for number, event in enumerate(events)]
    return events[:-1], events[-1:]


def _build_anthropic_events(response, id):
    message = {"id": f"msg_{id}", "type": "message", "role": "assistant", "model": "model", "content": []}
    events = [{"type": "message_start", "message": message | {"usage": {"input_tokens": 1, "output_tokens": 1}}}]
    thinking = {"type": "thinking", "thinking": "", "signature": ""}
    blocks = [(thinking, [{"type": "thinking_delta", "thinking": REASONING}])]
    if response.chunks:
        blocks.append(
            ({"type": "text", "text": ""}, [{"type": "text_delta", "text": text} for text in response.chunks])
        )
    for name, arguments in response.tool_calls.items():
        block = {"type": "tool_use", "id": f"toolu_{id}_{name}", "name": name, "input": {}}
        blocks.append((block, [{"type": "input_json_delta", "partial_json": json.dumps(arguments)}]))
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    delta = {"stop_reason": "tool_use" if response.tool_calls else "end_turn", "stop_sequence": None}
    return events, [{"type": "message_delta", "delta": delta, "usage": {"output_tokens": 2}}, {"type": "message_stop"}]
