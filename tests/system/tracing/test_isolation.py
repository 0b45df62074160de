"""The application's telemetry neither changes a delivery nor sees a platform's URL."""

import pytest
from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer
from opentelemetry import trace
from opentelemetry.instrumentation.aiohttp_client import AioHttpClientInstrumentor
from opentelemetry.sdk.trace import Span, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ParentBased

from sendledger import Messages
from sendledger.adapters.support.redaction import Secrets
from sendledger.adapters.transport.sse import StreamingHttp
from tests.support.engines import create_qa, create_rejection, get_event_types
from tests.support.tracing import start_span
from tests.support.wait import wait_until


def raise_error(*arguments, **keywords):
    raise RuntimeError("telemetry failed")


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (TracerProvider, "get_tracer"),
        (ParentBased, "should_sample"),
        (SpanProcessor, "on_start"),
        (SpanProcessor, "on_end"),
        (Span, "set_attributes"),
        (Span, "set_status"),
    ],
)
async def test_provider_exception_changes_no_delivery(spans, database_url, monkeypatch, caplog, owner, method):
    trace.get_tracer_provider().add_span_processor(SpanProcessor())
    monkeypatch.setattr(owner, method, raise_error)
    messages = Messages(database_url, {"qa": (channel := create_qa())})
    step_calls = []

    @messages.on_message
    async def handle_message(inbound):
        await inbound.run_step("charge", lambda: step_calls.append("charge"), idempotent=False)
        await inbound.reply(await inbound.ask_text("Name?"))

    async with messages:
        channel.platform.fail(create_rejection("transient"))
        result = await messages.send("qa:bob", "Hi")
        channel.platform.say("ann", "request")
        await wait_until(lambda: channel.platform.texts("ann"))
        channel.platform.say("ann", "Ann")
        await wait_until(lambda: "Ann" in channel.platform.texts("ann"))
        await messages.until_idle()
        assert "outcome_unknown" not in await get_event_types(messages, result.id)
    assert (result.status, channel.platform.texts(), step_calls) == ("sent", ["Hi", "Name?", "Ann"], ["charge"])
    assert "RuntimeError: telemetry failed" in caplog.text


async def test_message_stays_in_callers_trace_if_its_span_cannot_start(spans, database_url, monkeypatch):
    messages = Messages(database_url, {"qa": create_qa()})
    with start_span() as request, monkeypatch.context() as patch:
        patch.setattr(ParentBased, "should_sample", raise_error)
        await messages.enqueue("qa:ann", "Hi")
    await messages.run(until_idle=True)
    assert spans.get_span("send qa").parent.span_id == request.get_span_context().span_id


@pytest.fixture
def instrumented_aiohttp(spans):
    (instrumentor := AioHttpClientInstrumentor()).instrument()
    yield
    instrumentor.uninstrument()


@pytest.mark.usefixtures("instrumented_aiohttp")
async def test_platform_requests_are_hidden_from_client_instrumentation(spans):
    traced_paths = []

    async def handle_request(request):
        if "traceparent" in request.headers:
            traced_paths.append(request.path)
        if (websocket := web.WebSocketResponse()).can_prepare(request):
            await websocket.prepare(request)
            return websocket
        return web.json_response({})

    application = web.Application()
    application.router.add_get("/{path}", handle_request)
    async with TestServer(application) as server, ClientSession() as session:
        http, url = StreamingHttp(Secrets()), server.make_url("/bot-token")
        with start_span():
            assert (await http.request("GET", url)).ok
            await (await http.upgrade(url, None, 1024)).close()
            async with http.open_event_stream(url):
                (await session.get(server.make_url("/application"))).release()
        await http.close()
    exported = "".join(span.to_json() for span in spans.get_finished_spans())
    assert ("/application" in exported, "bot-token" in exported, traced_paths) == (True, False, ["/application"])
