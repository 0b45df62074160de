"""`SendledgerDurability` under crashes, with models that never say the same thing twice."""

import asyncio
import json
from collections import Counter
from contextlib import closing

import pytest
from pydantic_ai import Agent, FunctionToolset, ModelResponse, RunContext, TextPart, Tool, ToolCallPart
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks, ModelFallback
from pydantic_ai.exceptions import ModelHTTPError, ModelRateLimitError
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.tools import ToolAnnotations

from sendledger import InvalidConfig
from sendledger.messages.pydantic_ai import SendledgerDurability
from sendledger.testkit import Sandbox
from tests.messages.inbound.bots import NOTICE
from tests.messages.streams.clients import create_agent
from tests.support import model_server
from tests.support.wait import wait_until


class ToolCallingModel(FunctionModel):
    """Makes `calls` in parallel, then answers with their results and the number of the request."""

    def __init__(self, *calls):
        self.calls, self.request_count = calls, 0
        super().__init__(self.respond, stream_function=self.stream)

    async def respond(self, messages, info):
        self.request_count += 1
        if len(messages) == 1 and self.calls:
            return ModelResponse([ToolCallPart(*call) for call in self.calls])
        results = " ".join(str(part.content) for part in messages[-1].parts)
        return ModelResponse([TextPart(f"{results} ({self.request_count})")])

    async def stream(self, messages, info):
        for index, part in enumerate((await self.respond(messages, info)).parts):
            is_text = isinstance(part, TextPart)
            yield part.content if is_text else {index: DeltaToolCall(part.tool_name, json.dumps(part.args or {}))}


def create_durable_agent(model, *tools, capabilities=(), **options):
    return Agent(model, name="agent", tools=tools, capabilities=[*capabilities, SendledgerDurability(**options)])


@pytest.fixture
def sandbox():
    with closing(Sandbox()) as sandbox:
        yield sandbox


def start_handler(sandbox, handler):
    sandbox.start(lambda messages: messages.on_message(handler))
    sandbox.platform.say("ann", "hello")
    sandbox.advance(5)


def start_agent(sandbox, agent):
    async def handle_message(inbound):
        await inbound.reply(agent.run_stream_events(inbound.text, deps=inbound))

    start_handler(sandbox, handle_message)


def get_event(sandbox):
    return next(iter(sandbox.env.log.inbound.values()))


@pytest.mark.parametrize("annotations", [ToolAnnotations(read_only=True), ToolAnnotations(idempotent=True)])
def test_interrupted_tool_runs_again_if_declared_idempotent(sandbox, annotations):
    calls = []

    async def search():
        calls.append(1)
        await asyncio.sleep(10)
        return "found"

    start_agent(sandbox, create_durable_agent(ToolCallingModel(("search",)), Tool(search, annotations=annotations)))
    sandbox.crash()
    sandbox.settle()
    assert (sandbox.platform.texts(), len(calls)) == (["found (2)"], 2)


def test_interrupted_tool_waits_for_an_operator_by_default(sandbox):
    calls = []

    async def pay():
        calls.append(1)
        await asyncio.sleep(10)

    start_agent(sandbox, create_durable_agent(ToolCallingModel(("pay",)), pay))
    sandbox.crash()
    sandbox.settle()
    event = get_event(sandbox)
    assert event.held_step.startswith("#stream:reply/agent/pay:")
    sandbox.run(lambda messages: messages.state.resolve_step(event.id, completed=True, result="paid"))
    sandbox.settle()
    assert (sandbox.platform.texts()[-1], len(calls)) == ("paid (2)", 1)


@pytest.mark.parametrize("is_step", [True, False])
def test_parallel_tools_keep_their_results_and_answers(sandbox, is_step):
    payments = []

    async def pay(amount):
        payments.append(amount)
        return amount

    async def refund(ctx: RunContext, amount: int):
        # The calls reach their questions in the opposite order after the crash.
        await asyncio.sleep(amount if ctx.deps.attempt == 1 else 3 - amount)
        if await ctx.deps.ask(f"Pay {amount}?", to="qa:boss"):
            return await ctx.deps.run_step("pay", pay, amount, idempotent=False)
        return "denied"

    model = ToolCallingModel(("refund", {"amount": 1}), ("refund", {"amount": 2}))
    tool = Tool(refund, durable=is_step, annotations=ToolAnnotations(idempotent=is_step))
    start_agent(sandbox, create_durable_agent(model, tool))
    sandbox.crash()
    sandbox.advance(600)
    for question in sandbox.platform.shown("boss"):
        sandbox.platform.press(question, "Yes" if question.text == "Pay 2?" else "No")
        sandbox.advance(600)
    assert sorted(sandbox.platform.texts("boss")) == ["Pay 1?", "Pay 2?"]
    assert (sandbox.platform.texts("ann"), payments) == (["denied 2 (2)"], [2])


def test_tool_that_requires_approval_runs_after_the_answer(sandbox):
    async def pay(amount: int):
        return f"paid {amount}"

    async def ask_approval(ctx, requests):
        approvals = {
            call.tool_call_id: bool(await ctx.deps.ask(call.args_as_json_str())) for call in requests.approvals
        }
        return requests.build_results(approvals=approvals)

    model, tool = ToolCallingModel(("pay", {"amount": 5})), Tool(pay, requires_approval=True)
    start_agent(sandbox, create_durable_agent(model, tool, capabilities=[HandleDeferredToolCalls(ask_approval)]))
    sandbox.crash()
    sandbox.advance(600)
    sandbox.say("ann", "yes")
    sandbox.advance(5)
    assert "paid 5 (2)" in sandbox.platform.texts()


def test_concurrent_runs_keep_their_steps_and_run_ids(sandbox):
    async def wait(ctx: RunContext):
        await asyncio.sleep(ctx.deps)
        return ctx.prompt

    model, runs = ToolCallingModel(("wait",)), []
    agent = create_durable_agent(model, wait)

    async def handle_message(inbound):
        results = await asyncio.gather(agent.run("slow", deps=2), agent.run("fast", deps=1))
        runs.append([(result.output, result.run_id, result.conversation_id) for result in results])
        await asyncio.sleep(10)

    start_handler(sandbox, handle_message)
    sandbox.crash()
    sandbox.settle()
    assert [output for output, *_ in runs[0]] == ["slow (4)", "fast (3)"]
    assert (runs[1], model.request_count) == (runs[0], 4)


def test_rerun_skips_a_recorded_reply_and_keeps_the_steps_of_the_next(sandbox):
    model = ToolCallingModel()
    agent = create_durable_agent(model)

    async def handle_message(inbound):
        await inbound.reply(agent.run_stream_events("first"))
        await asyncio.sleep(10)
        await inbound.reply(agent.run_stream_events("second"))

    start_handler(sandbox, handle_message)
    sandbox.crash()
    sandbox.settle()
    assert sandbox.platform.texts() == ["first (1)", "second (2)"]


@pytest.mark.parametrize("is_crash", [True, False])
def test_rerun_keeps_the_response_of_a_fallback_model(sandbox, is_crash):
    counts, fallback, outputs = Counter(), ToolCallingModel(), []

    async def fail_once(messages, info):
        counts["primary"] += 1
        if counts["primary"] == 1:
            raise ModelRateLimitError("primary", "too many requests")
        return ModelResponse([TextPart("primary")])

    capabilities = [ModelFallback("backup", fallback_on=ModelRateLimitError)]
    agent = create_durable_agent(FunctionModel(fail_once), capabilities=capabilities, models={"backup": fallback})

    async def handle_message(inbound):
        outputs.append((await agent.run("hello")).output)
        await asyncio.sleep(10)
        assert is_crash or inbound.attempt > 1

    start_handler(sandbox, handle_message)
    if is_crash:
        sandbox.crash()
    sandbox.settle()
    assert (outputs, counts["primary"], fallback.request_count) == (["hello (1)"] * 2, 1, 1)


def test_handler_retry_continues_at_the_model_call_that_failed(sandbox):
    calls = []

    class UnavailableOnce(ToolCallingModel):
        async def respond(self, messages, info):
            response = await super().respond(messages, info)
            if self.request_count == 2:
                raise ModelHTTPError(503, "model")
            return response

    async def pay():
        calls.append(1)
        return "paid"

    start_agent(sandbox, create_durable_agent(UnavailableOnce(("pay",)), pay))
    sandbox.settle()
    assert (sandbox.platform.texts(), len(calls)) == (["paid (3)"], 1)


@pytest.mark.parametrize("method", ["run_stream", "run_stream_events"])
def test_each_streaming_method_continues_after_a_crash(sandbox, method):
    async def search():
        await asyncio.sleep(10)
        return "found"

    model, tool = ToolCallingModel(("search",)), Tool(search, annotations=ToolAnnotations(read_only=True))
    agent = create_durable_agent(FallbackModel(model, ToolCallingModel()), tool)

    async def handle_message(inbound):
        await inbound.reply(getattr(agent, method)("hello"))
        await inbound.reply("Bye")

    start_handler(sandbox, handle_message)
    sandbox.crash()
    sandbox.settle()
    assert sandbox.platform.texts() == ["found (2)", "Bye"]


def test_toolset_added_to_one_run_is_rejected(sandbox):
    calls, agent = [], create_durable_agent(ToolCallingModel(("pay",)))

    async def pay():
        calls.append(1)

    async def handle_message(inbound):
        await agent.run("hello", toolsets=[FunctionToolset([pay], id="extra")])

    start_handler(sandbox, handle_message)
    sandbox.settle()
    assert (sandbox.platform.texts(), calls) == ([NOTICE], [])


async def test_agent_runs_normally_outside_a_handler():
    assert (await create_durable_agent(ToolCallingModel()).run("hello")).output == "hello (1)"


def test_invalid_timeout_is_rejected():
    with pytest.raises(InvalidConfig, match=r"timeout .* got 0"):
        SendledgerDurability(timeout=0)


async def start_streaming(start, agent):
    bot = await start(lambda inbound: inbound.reply(agent.run_stream_events(inbound.text)))
    bot.platform.say("ann", "hello")
    return bot


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
async def test_model_step_streams_and_is_repeated_if_truncated(start, provider, api):
    first_resume, second_resume = asyncio.Event(), asyncio.Event()
    provider.responses = [
        model_server.ModelResponse(["Checking."], {"find_order": {}}),
        model_server.ModelResponse(["Do not "], is_truncated=True, resume=first_resume),
        model_server.ModelResponse(["It has ", "shipped. "], resume=second_resume),
    ]
    bot = await start_streaming(start, create_agent(provider, api, capabilities=[SendledgerDurability()]))
    for preview, resume in (("Do not", first_resume), ("It has shipped.", second_resume)):
        await wait_until(lambda: bot.platform.texts() == [f"Checking.\n\n{preview}"])  # noqa: B023
        resume.set()
    (event,) = await bot.wait_until_finished(1)
    assert (bot.platform.texts(), event.attempts) == (["Checking.\n\nIt has shipped."], 1)


async def test_agent_inside_a_tool_is_not_posted(start):
    inner_agent = create_durable_agent(ToolCallingModel())

    async def delegate():
        async with inner_agent.run_stream_events("private") as events:
            return len([event async for event in events]) > 0

    bot = await start_streaming(start, create_durable_agent(ToolCallingModel(("delegate",)), delegate))
    await bot.wait_until_finished(1)
    assert bot.platform.texts() == ["True (2)"]


async def test_live_events_do_not_bypass_an_event_filter(start):
    async def drop_events(ctx, *, stream):
        async for event in stream:
            if event.event_kind not in ("part_start", "part_delta"):
                yield event

    hooks = Hooks(run_event_stream=drop_events)
    model = ToolCallingModel()
    agent, written_texts = create_durable_agent(model, capabilities=[hooks]), []

    async def handle_message(inbound):
        async with inbound.live() as live:

            @hooks.on.after_run
            async def record_text(ctx, *, result):
                written_texts.append(live.text)
                return result

            await live.feed(agent.run_stream_events("hello"))

    (bot := await start(handle_message)).platform.say("ann", "hello")
    await bot.wait_until_finished(1)
    assert (written_texts, bot.platform.texts()) == ([""], ["hello (1)"])
