"""Which trace each span belongs to."""

import asyncio
import json
import subprocess
import sys

import msgspec
import pytest
from aiohttp import ClientSession
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace.export import ConsoleSpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased
from sqlalchemy import create_engine

from sendledger import Messages
from sendledger.adapters.qa.receiver import SECRET_HEADER
from sendledger.domain.trace_context import TraceContext
from sendledger.messages.config import Config
from sendledger.ops.web.auth import Authenticator
from sendledger.ops.web.server import run_server
from sendledger.replay import spans as spans_module
from sendledger.testkit.simulation.run import simulate
from tests.ops.web.clients import MESSAGES_PATH, TOKENS, build_auth_header
from tests.support.engines import create_qa, create_rejection
from tests.support.processes import KILLED, CrashAt, kill_current_process, run_worker
from tests.support.tracing import SpanStore, set_tracer_provider, start_span
from tests.support.wait import wait_for_event, wait_until

SEND_SPANS = ["create qa", "send qa", "settle qa"]
TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
TRACEPARENT = f"00-{TRACE_ID}-00f067aa0ba902b7-01"
MALFORMED_TRACEPARENTS = ["", "nonsense", TRACEPARENT[:-1], TRACEPARENT.replace(TRACE_ID, "0" * 32)]


def get_trace_id(span):
    return span.get_span_context().trace_id


async def get_stored_context(messages, id):
    return (await wait_for_event(messages, id, "intent_recorded")).trace_context


async def enqueue(messages, _):
    await messages.enqueue("qa:ann", "Hi")


async def enqueue_sync(messages, _):
    await asyncio.to_thread(messages.enqueue_sync, "qa:ann", "Hi")


async def enqueue_in_transaction(messages, database_url):
    engine = create_engine(database_url)
    with engine.begin() as connection:
        messages.enqueue_sync("qa:ann", "Hi", connection=connection)
    engine.dispose()


async def broadcast(messages, _):
    await messages.broadcast(["qa:ann"], "Hi", key="news")


@pytest.mark.parametrize("produce", [enqueue, enqueue_sync, enqueue_in_transaction, broadcast])
async def test_worker_continues_the_producers_trace(spans, start, database_url, produce):
    producer = Messages(database_url, {"qa": create_qa()})
    await (await start(create_qa())).until_idle()
    with start_span() as request:
        await produce(producer, database_url)
    await wait_until(lambda: spans.list_spans("settle qa"))
    assert (spans.list_names(), spans.get_trace_ids()) == (SEND_SPANS, {get_trace_id(request)})
    create, send, settle = spans.list_spans()
    assert create.parent.span_id == request.get_span_context().span_id
    assert send.parent.span_id == send.links[0].context.span_id == settle.parent.span_id == create.context.span_id
    assert settle.attributes["sendledger.outcome"] == "sent"


@pytest.mark.parametrize("durability", ["required", "disabled"])
async def test_each_attempt_has_a_span(spans, start, durability):
    messages = await start(channel := create_qa(), durability=durability)
    channel.platform.fail(create_rejection("transient"))
    await messages.send("qa:ann", "Hi")
    attempts = [
        (span.attributes["sendledger.attempt"], span.attributes.get("error.type"))
        for span in spans.list_spans("send qa")
    ]
    assert (attempts, len(spans.get_trace_ids())) == ([(1, "transient"), (2, None)], 1)


async def test_live_message_and_its_edit_are_in_their_callers_traces(spans, start):
    messages = await start(channel := create_qa())
    with start_span() as request:
        async with messages.live("qa:ann") as live:
            await live.append("A preview that is long enough to be shown at once. ")
            await wait_until(channel.platform.texts)
    await messages.until_idle()
    assert "update_preview qa" in spans.list_names()
    assert (len(spans.list_spans("create qa")), spans.get_trace_ids()) == (1, {get_trace_id(request)})
    spans.clear()
    with start_span() as request:
        await messages.edit(live.result, "Edited")
    assert (spans.list_names(), spans.get_trace_ids()) == (
        ["create qa", "edit qa", "settle qa"],
        {get_trace_id(request)},
    )


async def test_hooks_run_in_the_messages_trace(spans, database_url):
    messages, trace_ids = Messages(database_url, {"qa": create_qa()}), []

    def record_trace_id(*_):
        trace_ids.append(get_trace_id(trace.get_current_span()))

    messages.before_send(record_trace_id)
    messages.after_commit(record_trace_id)
    async with messages:
        with start_span() as request:
            await messages.send("qa:ann", "Hi")
        await messages.until_idle()
    assert trace_ids == [get_trace_id(request)] * 2


async def test_repeated_key_in_another_trace_is_a_duplicate(spans, start):
    messages = await start(channel := create_qa())
    first, second = [await messages.send("qa:ann", "Hi", key="greeting") for _ in range(2)]
    assert (first, channel.platform.texts()) == (second, ["Hi"])
    assert (spans.list_names(), len(spans.get_trace_ids())) == ([*SEND_SPANS, "create qa"], 2)


async def test_provider_set_after_the_start_is_used(start):
    messages = await start(create_qa())
    untraced = await messages.send("qa:ann", "Hi")
    spans = set_tracer_provider(SpanStore())
    await messages.send("qa:ann", "Hi")
    assert (spans.list_names(), await get_stored_context(messages, untraced.id)) == (SEND_SPANS, None)


async def test_worker_keeps_the_producers_sampling_decision(start):
    spans = set_tracer_provider(SpanStore(), sampler=ParentBased(ALWAYS_OFF))
    messages = await start(create_qa())
    await messages.send("qa:ann", "Not sampled")
    remote = trace.SpanContext(1, 1, is_remote=True, trace_flags=trace.TraceFlags(trace.TraceFlags.SAMPLED))
    with trace.use_span(trace.NonRecordingSpan(remote)):
        await messages.send("qa:ann", "Sampled")
    assert (spans.list_names(), spans.get_trace_ids()) == (SEND_SPANS, {1})


async def test_baggage_is_not_stored(spans, start):
    messages = await start(create_qa())
    token = context.attach(baggage.set_baggage("user", "private"))
    result = await messages.send("qa:ann", "Hi")
    context.detach(token)
    created = spans.get_span("create qa").context
    traceparent = f"00-{created.trace_id:032x}-{created.span_id:016x}-{created.trace_flags:02x}"
    assert await get_stored_context(messages, result.id) == TraceContext(traceparent)


@pytest.mark.parametrize("traceparent", MALFORMED_TRACEPARENTS)
async def test_malformed_stored_context_is_ignored(spans, start, monkeypatch, traceparent):
    monkeypatch.setattr(spans_module, "_serialize_context", lambda _: TraceContext(traceparent, "=,="))
    messages = await start(create_qa())
    assert (await messages.send("qa:ann", "Hi")).status == "sent"
    send = spans.get_span("send qa")
    assert (send.parent, send.links) == (None, ())


async def test_http_api_continues_only_a_valid_traceparent(spans, database_url):
    config = Config(database_url, channels={"qa": {"type": "qa"}})
    with start_span("start-up"):
        async with run_server(config, Authenticator(TOKENS), "127.0.0.1:0") as url, ClientSession(url) as session:
            for traceparent in (TRACEPARENT, *MALFORMED_TRACEPARENTS):
                trace_headers = {"Traceparent": traceparent, "Tracestate": "vendor=1"}
                headers = build_auth_header() | trace_headers | {"Idempotency-Key": f"key-{traceparent}"}
                async with session.post(
                    MESSAGES_PATH, json={"to": "qa:ann", "text": "Hi"}, headers=headers
                ) as response:
                    assert response.ok
    valid, *malformed = spans.list_spans("create qa")
    assert (valid.context.trace_id, valid.context.trace_state["vendor"]) == (int(TRACE_ID, 16), "1")
    assert [span.parent for span in malformed] == [None] * len(MALFORMED_TRACEPARENTS)


async def test_listener_and_webhook_server_do_not_inherit_the_span_of_the_start(spans, database_url):
    channels = {"qa": create_qa(), "hook": create_qa(webhook_secret="secret")}
    messages = Messages(database_url, channels, webhooks="127.0.0.1:0")

    @messages.on_message
    async def handle_message(inbound):
        await inbound.reply("Hello")

    with start_span("start-up") as start_up:
        async with messages, ClientSession(f"http://127.0.0.1:{messages.webhook_port}") as session:
            channels["qa"].platform.say("ann", "Hi")
            body = msgspec.json.encode(channels["hook"].platform.say("bob", "Hi"))
            async with session.post("/webhooks/hook", data=body, headers={SECRET_HEADER: "secret"}) as response:
                assert response.ok
            await wait_until(lambda: {"settle qa", "settle hook"} <= set(spans.list_names()))
    assert len(spans.get_trace_ids() - {get_trace_id(start_up)}) == len(spans.get_trace_ids()) == 2


def create_bot(database_url, platform_path, before_reply=lambda: None):
    messages = Messages(database_url, {"qa": create_qa(platform_path)})

    @messages.on_message
    async def handle_message(inbound):
        text = await inbound.run_step("compose", str.upper, inbound.text, idempotent=True)
        before_reply()
        await inbound.reply(text)

    return messages


async def run_bot_until_killed(database_url, platform_path, spans_path, crash_point):
    with spans_path.open("w") as output:
        set_tracer_provider(ConsoleSpanExporter(out=output, formatter=lambda span: f"{span.to_json(indent=None)}\n"))
        if crash_point == "after_post":
            CrashAt(2).watch_calls("send")
        before_reply = kill_current_process if crash_point == "before_reply" else lambda: None
        await create_bot(database_url, platform_path, before_reply).run()


@pytest.mark.both_databases
@pytest.mark.parametrize(
    ("crash_point", "before_crash", "after_crash"),
    [
        ("before_reply", {"receive qa", "step"}, {"process qa", "create qa", "send qa", "settle qa"}),
        ("after_post", {"receive qa", "step", "create qa"}, {"process qa", "reconcile qa", "settle qa"}),
    ],
)
async def test_one_trace_runs_from_an_update_across_a_sigkill_to_the_receipt(
    spans, database_url, tmp_path, crash_point, before_crash, after_crash
):
    platform_path, spans_path = tmp_path / "platform.jsonl", tmp_path / "spans.jsonl"
    platform = create_qa(platform_path).platform
    platform.say("ann", "hello")
    assert await run_worker(run_bot_until_killed, database_url, platform_path, spans_path, crash_point) == KILLED
    killed_spans = [json.loads(line) for line in spans_path.read_text().splitlines()]
    [trace_id] = {int(span["context"]["trace_id"], 16) for span in killed_spans}
    assert {span["name"] for span in killed_spans} == before_crash

    async with create_bot(database_url, platform_path) as messages:
        await wait_until(lambda: {"settle qa", "process qa"} <= set(spans.list_names()))
        settle = spans.get_span("settle qa")
        reply = await messages.state.get(settle.attributes["messaging.message.id"])
    # The platform may redeliver the update, and the redelivery has a `receive` span in a trace of its own.
    continued = [span for span in spans.list_spans() if span.name != "receive qa"]
    assert {span.name for span in continued} >= after_crash
    assert {span.context.trace_id for span in continued} == {trace_id}
    assert [(message.id, message.text) for message in platform.shown()] == [(reply.receipt.primary_id, "HELLO")]


def test_simulation_is_the_same_with_a_provider():
    expected = simulate(1).digest
    spans = set_tracer_provider(SpanStore())
    assert (simulate(1).digest, spans.list_spans()) == (expected, [])


def test_process_without_a_provider_imports_no_opentelemetry(sqlite_url):
    program = f"""
import asyncio, sys
from sendledger import Messages
from sendledger.adapters.qa import QA

async def main():
    async with Messages({sqlite_url!r}, {{"qa": QA()}}) as messages:
        print((await messages.send("qa:ann", "Hi")).status, "opentelemetry" in sys.modules)

asyncio.run(main())"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "sent False\n"
