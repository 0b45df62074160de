"""Each SDK's real client streams from a fake provider into a live message."""

import asyncio
import gc
import subprocess
import sys
import warnings
from functools import partial

import pytest
lazy from langchain_core.language_models import GenericFakeChatModel
lazy from langgraph.config import get_stream_writer
lazy from langgraph.graph import START, MessagesState, StateGraph
lazy from langgraph.types import RetryPolicy
lazy from pydantic_ai import ModelRetry

from sendledger import IncompleteStream, InvalidMessage, Progress
from tests.messages.live.streams import INTERRUPTED_MARKER, stream_chunks, wait_for_texts
from tests.messages.streams.clients import (
    ANTHROPIC_REQUEST,
    CHAT_REQUEST,
    RESPONSES_REQUEST,
    create_agent,
    create_anthropic,
    create_chat_model,
    create_openai,
    create_tool_runner,
    stream_graph,
)
from tests.support.model_server import ModelResponse
from tests.support.wait import wait_until

MODEL_CALLS = {
    "openai_chat": lambda provider: create_openai(provider).chat.completions.create(**CHAT_REQUEST, stream=True),
    "openai_chat_helper": lambda provider: create_openai(provider).chat.completions.stream(**CHAT_REQUEST),
    "openai_responses": lambda provider: create_openai(provider).responses.create(**RESPONSES_REQUEST, stream=True),
    "openai_responses_helper": lambda provider: create_openai(provider).responses.stream(**RESPONSES_REQUEST),
    "anthropic": lambda provider: create_anthropic(provider).messages.create(**ANTHROPIC_REQUEST, stream=True),
    "anthropic_helper": lambda provider: create_anthropic(provider).messages.stream(**ANTHROPIC_REQUEST),
    "langchain": lambda provider: create_chat_model(provider).astream("hello"),
    "langchain_responses": lambda provider: create_chat_model(provider, use_responses_api=True).astream("hello"),
}
AGENT_RUNS = {
    "anthropic_tool_runner": create_tool_runner,
    "pydantic_ai_chat": lambda provider: create_agent(provider).run_stream_events("hello"),
    "pydantic_ai_responses": lambda provider: create_agent(provider, "responses").run_stream_events("hello"),
    "pydantic_ai_anthropic": lambda provider: create_agent(provider, "anthropic").run_stream_events("hello"),
    "langgraph": stream_graph,
    "langgraph_v2": partial(stream_graph, version="v2"),
    "langgraph_subgraphs": partial(stream_graph, subgraphs=True),
    "langgraph_modes": partial(stream_graph, stream_mode=["updates", "messages"]),
    "langgraph_modes_and_subgraphs": partial(stream_graph, stream_mode=["values", "messages"], subgraphs=True),
}
STREAMS = MODEL_CALLS | AGENT_RUNS | {"pydantic_ai_result": lambda provider: create_agent(provider).run_stream("hello")}


def parametrize_streams(streams):
    return pytest.mark.parametrize("create_stream", streams.values(), ids=streams.keys())


async def send_stream(bot, stream):
    async with bot.live("qa:ann") as live:
        await live.feed(stream)
    return bot.platform.texts()


async def wait_for_preview(bot, task, *fragments):
    await wait_until(lambda: task.done() or all(fragment in "".join(bot.platform.texts()) for fragment in fragments))
    assert not task.done(), task.result()


@parametrize_streams(STREAMS)
async def test_text_is_previewed_and_reasoning_is_not_posted(start, provider, create_stream):
    provider.responses = [ModelResponse(["It has ", "shipped. "], resume=(resume := asyncio.Event()))]
    task = asyncio.create_task(send_stream(bot := await start(), create_stream(provider)))
    await wait_for_preview(bot, task, "It has shipped.")
    resume.set()
    assert await task == ["It has shipped."]


@parametrize_streams(STREAMS)
async def test_truncated_stream_does_not_become_the_final(start, provider, create_stream):
    provider.responses = [ModelResponse(["Do not "], is_truncated=True, resume=(resume := asyncio.Event()))]
    task = asyncio.create_task(send_stream(bot := await start(), create_stream(provider)))
    await wait_for_preview(bot, task, "Do not")
    resume.set()
    with pytest.raises(IncompleteStream):
        await task
    await wait_for_texts(bot, "Do not" + INTERRUPTED_MARKER)


@parametrize_streams({name: call for name, call in MODEL_CALLS.items() if not name.startswith("langchain")})
async def test_stream_without_events_is_incomplete(start, provider, create_stream):
    provider.responses = [None]
    with pytest.raises(IncompleteStream):
        await send_stream(await start(), create_stream(provider))


@parametrize_streams(MODEL_CALLS | AGENT_RUNS)
async def test_tool_call_is_progress_and_its_output_is_not_posted(start, provider, create_stream):
    resume = asyncio.Event()
    provider.responses = [ModelResponse(["Checking."], {"find_order": {}}, resume=resume), ModelResponse(["Shipped."])]

    async def run_tool_loop():
        async with bot.live("qa:ann") as live:
            while provider.responses:
                await live.feed(create_stream(provider))

    bot = await start()
    task = asyncio.create_task(run_tool_loop())
    await wait_for_preview(bot, task, "Checking.", "Using find_order…")
    resume.set()
    await task
    assert bot.platform.texts() == ["Checking.\n\nShipped."]


@parametrize_streams(STREAMS)
async def test_rerun_makes_no_request_for_a_recorded_reply(start, provider, create_stream):
    async def handle_message(inbound):
        await inbound.reply(create_stream(provider))
        assert inbound.attempt > 1

    provider.responses = [ModelResponse(["Shipped."]), ModelResponse(["Reworded."])]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (bot := await start(handle_message)).platform.say("ann", "hello")
        (event,) = await bot.wait_until_finished(1)
        gc.collect(1)
    assert [warning for warning in caught if "never awaited" in str(warning.message)] == []
    assert (event.attempts, len(provider.requests), bot.platform.texts()) == (2, 1, ["Shipped."])


async def send_anthropic_text_stream(bot, provider):
    async with create_anthropic(provider).messages.stream(**ANTHROPIC_REQUEST) as stream:
        return await send_stream(bot, stream.text_stream)


async def send_pydantic_ai_text_stream(bot, provider):
    async with create_agent(provider).run_stream("hello") as result:
        return await send_stream(bot, result.stream_text(debounce_by=None))


async def send_forwarded_events(bot, provider):
    async def forward_events():
        yield Progress("Thinking")
        async for event in await MODEL_CALLS["openai_chat"](provider):
            yield event

    return await send_stream(bot, forward_events())


@pytest.mark.parametrize("send", [send_anthropic_text_stream, send_pydantic_ai_text_stream, send_forwarded_events])
async def test_derived_stream_is_checked_too(start, provider, send):
    provider.responses = [ModelResponse(["It has ", "shipped."]), ModelResponse(["Do not"], is_truncated=True)]
    bot = await start()
    assert await send(bot, provider) == ["It has shipped."]
    with pytest.raises(IncompleteStream):
        await send(bot, provider)


async def test_handler_runs_again_after_truncated_stream(start, provider):
    provider.responses = [ModelResponse(["Do not"], is_truncated=True), ModelResponse(["Do not ", "worry."])]
    bot = await start(lambda inbound: inbound.reply(MODEL_CALLS["anthropic"](provider)))
    bot.platform.say("ann", "hello")
    assert await bot.wait_for_outcomes(1) == ["handled"]
    assert bot.platform.texts() == ["Do not worry."]


@pytest.mark.parametrize("name", ["anthropic", "openai_responses"])
async def test_truncated_response_is_detected_when_the_next_one_starts(start, provider, name):
    async def forward_two_responses():
        for _ in range(2):
            async for event in await MODEL_CALLS[name](provider):
                yield event

    provider.responses = [ModelResponse(["Do not"], is_truncated=True), ModelResponse(["Done."])]
    with pytest.raises(IncompleteStream):
        await send_stream(await start(), forward_two_responses())


async def test_application_text_adjoins_model_text(start, provider):
    provider.responses = [ModelResponse(["ship", "ped"])]
    async with (bot := await start()).live("qa:ann") as live:
        await live.append("Status: ")
        await live.feed(create_agent(provider).run_stream_events("hello"))
        await live.feed(stream_chunks("."))
    assert bot.platform.texts() == ["Status: shipped."]


async def test_pydantic_ai_final_is_the_validated_output(start, provider):
    provider.responses = [ModelResponse(["rejected"]), ModelResponse(["card ", "4242"])]
    agent = create_agent(provider)

    @agent.output_validator
    async def mask_card(output: str) -> str:
        if output == "rejected":
            raise ModelRetry("Try again.")
        return output.replace("4242", "hidden")

    assert await send_stream(await start(), agent.run_stream_events("hello")) == ["card hidden"]


async def test_pydantic_ai_structured_output_is_rejected(start, provider):
    provider.responses = [ModelResponse(tool_calls={"final_result": {"response": 3}})]
    with pytest.raises(InvalidMessage, match="must be text, not int"):
        await send_stream(await start(), create_agent(provider, output_type=int).run_stream_events("hello"))


async def test_langgraph_model_inside_tool_is_not_posted(start, provider):
    async def summarize() -> str:
        """Summarize the order."""
        get_stream_writer()({"private": "custom data"})
        return (await create_chat_model(provider).ainvoke("summarize")).text

    provider.responses = [ModelResponse([], {"summarize": {}}), ModelResponse(["private"]), ModelResponse(["Done."])]
    stream = stream_graph(provider, tool=summarize, stream_mode=["messages", "custom"])
    assert await send_stream(await start(), stream) == ["Done."]


async def test_langgraph_retry_replaces_the_failed_message(start, provider):
    provider.responses = [ModelResponse(["Do not"], is_truncated=True), ModelResponse(["Shipped."])]
    model = create_chat_model(provider, require_finish_signal=True)
    policy = RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)
    assert await send_stream(await start(), stream_graph(provider, model=model, retry_policy=policy)) == ["Shipped."]


async def test_langgraph_concurrent_messages_are_not_interleaved(start):
    async def call_models(state):
        models = [GenericFakeChatModel(messages=iter([text])) for text in texts]
        return {"messages": await asyncio.gather(*(model.ainvoke("hello") for model in models))}

    texts = ["first answer in several chunks", "second answer in several chunks"]
    graph = StateGraph(MessagesState).add_node(call_models).add_edge(START, "call_models").compile()
    (final,) = await send_stream(await start(), graph.astream({"messages": []}, stream_mode="messages"))
    assert sorted(final.split("\n\n")) == texts


@pytest.mark.parametrize("disable_streaming", [False, True])
async def test_langgraph_model_without_finish_reasons_is_complete(start, provider, disable_streaming):
    model = GenericFakeChatModel(messages=iter(["It has shipped."]), disable_streaming=disable_streaming)
    assert await send_stream(await start(), stream_graph(provider, model=model)) == ["It has shipped."]


@pytest.mark.parametrize("options", [{"stream_mode": "updates"}, {"stream_mode": "values", "version": "v2"}])
async def test_langgraph_stream_without_messages_is_rejected(start, provider, options):
    model = GenericFakeChatModel(messages=iter(["Shipped."]))
    with pytest.raises(InvalidMessage, match=r'stream_mode.*"messages"'):
        await send_stream(await start(), stream_graph(provider, model=model, **options))


@pytest.mark.parametrize(
    ("create_stream", "error"),
    [(lambda: stream_chunks(b"text"), "cannot yield a bytes"), (lambda: asyncio.sleep(0, "text"), "got str")],
)
async def test_invalid_stream_is_rejected(start, create_stream, error):
    with pytest.raises(InvalidMessage, match=error):
        await send_stream(await start(), create_stream())


def test_streaming_imports_no_sdk(sqlite_url):
    program = """
import asyncio, sys
from sendledger import Messages
from sendledger.adapters.qa import QA

async def generate():
    yield "text"

async def main():
    async with Messages(sys.argv[1], {"qa": QA()}) as messages, messages.live("qa:ann") as live:
        await live.feed(generate())
    print(live.result.status, sys.modules.keys() & {"openai", "anthropic", "pydantic_ai", "langchain_core"})

asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", program, sqlite_url], text=True) == "sent set()\n"
