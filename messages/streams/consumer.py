"""Opens a stream, passes each of its items to the reader for its SDK, and checks that it was complete."""

from collections.abc import AsyncIterable, Awaitable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing
from inspect import getasyncgenlocals, isasyncgen, iscoroutine
from typing import Any, TypeIs

from ...domain.errors import InvalidMessage
from ..attachments import File
from .anthropic import AnthropicReader
from .langgraph import LangGraphReader
from .openai import OpenAIReader
from .output import Progress, StreamOutput
from .pydantic_ai import PydanticAIReader, active_run_reader
from .reader import EventReader

type Stream = AsyncIterable[object] | AbstractAsyncContextManager[object] | Awaitable[object]
"""An async iterable of strings, `Progress` lines and `File`s, or a model SDK's stream or call."""

_READERS: dict[str, type[EventReader]] = {
    "openai": OpenAIReader,
    "anthropic": AnthropicReader,
    "pydantic_ai": PydanticAIReader,
    "langchain_core": LangGraphReader,
}


def is_stream(value: object) -> TypeIs[Stream]:
    if isinstance(value, str):
        return False
    return isinstance(value, AsyncIterable | AbstractAsyncContextManager | Awaitable) or _is_streamed_run_result(value)


async def consume_stream(stream: Stream, output: StreamOutput) -> None:
    """Write all of `stream` to `output`. Raises `IncompleteStream` if an SDK's stream lacks its final event."""
    readers: dict[type[EventReader], EventReader] = {}

    def get_reader(reader_type: type[EventReader]) -> EventReader:
        return readers.get(reader_type) or readers.setdefault(reader_type, reader_type(output))

    async with AsyncExitStack() as stack:
        source = await _open_stream(stream, stack)
        # Created before the first event, so that a stream with no events is incomplete too.
        reader = get_reader(reader_type) if (reader_type := _find_reader_type(source)) else None
        if isinstance(reader, PydanticAIReader):
            if _is_streamed_run_result(source):
                await reader.read_streamed_result(source)
                return
            reader.run_events = source
            stack.enter_context(active_run_reader.set(reader))
        if not isinstance(source, AsyncIterable):
            raise InvalidMessage(
                f"expected an async iterable, got {type(source).__name__}: a model SDK's call needs stream=True"
            )
        async for item in source:
            if isinstance(item, str):
                await output.append(None, item)
            elif isinstance(item, Progress):
                await output.message.progress(item.text)
            elif isinstance(item, File):
                await output.message.attach(item)
            elif (reader_type := _find_reader_type(item)) and isinstance(item, AsyncIterable):
                async for event in item:  # Anthropic's tool runner yields one stream for each model call.
                    await get_reader(reader_type).read_event(event)
            elif reader_type or isinstance(item, tuple | dict):
                await get_reader(reader_type or LangGraphReader).read_event(item)
            elif item is not None:
                raise InvalidMessage(f"a stream cannot yield a {type(item).__name__}")
    for reader in readers.values():
        reader.check_complete()


async def discard_stream(stream: Stream) -> None:
    """Release `stream` without reading it. An SDK call that has not been awaited or entered is never made."""
    source: Any = _unwrap_text_stream(stream)
    if iscoroutine(source):
        source.close()
    elif isasyncgen(source):
        await source.aclose()
    elif _find_reader_type(source) and isinstance(source, AbstractAsyncContextManager):
        if isinstance(source, AsyncIterable):
            await source.__aexit__(None, None, None)
        # A `stream` helper holds its request as a coroutine, which would warn that it was never awaited.
        for request in filter(iscoroutine, vars(source).values()):
            request.close()


async def _open_stream(stream: Stream, stack: AsyncExitStack) -> Any:
    source: Any = _unwrap_text_stream(stream)
    if isinstance(source, Awaitable) and not isinstance(source, AsyncIterable):
        source = await source
        if isinstance(source, str):
            raise InvalidMessage("expected the awaitable to return a stream, got str: await it, and pass the text")
    if isasyncgen(source):
        return await stack.enter_async_context(aclosing(source))
    if isinstance(source, AbstractAsyncContextManager) and (
        _find_reader_type(source) or not isinstance(source, AsyncIterable)
    ):
        return await stack.enter_async_context(source)
    return source


def _unwrap_text_stream(stream: object) -> object:
    """Return the SDK object behind `text_stream` or `stream_text()`, whose plain strings cannot show a truncation."""
    if isasyncgen(stream) and stream.ag_code.co_name in ("__stream_text__", "stream_text"):
        owner = getasyncgenlocals(stream).get("self")
        if _find_reader_type(owner) is AnthropicReader or _is_streamed_run_result(owner):
            return owner
    return stream


def _find_reader_type(value: object) -> type[EventReader] | None:
    packages = (base.__module__.partition(".")[0] for base in type(value).__mro__)
    return next((_READERS[package] for package in packages if package in _READERS), None)


def _is_streamed_run_result(value: object) -> bool:
    return type(value).__name__ == "StreamedRunResult" and _find_reader_type(value) is PydanticAIReader
