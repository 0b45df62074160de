"""What the spans of one bot contain, with every kind of span, and private data in every input."""

import asyncio
import re
from pathlib import Path

import pytest
from opentelemetry.semconv._incubating.attributes import messaging_attributes as messaging
from opentelemetry.semconv.attributes.code_attributes import CODE_FUNCTION_NAME
from opentelemetry.semconv.attributes.error_attributes import ERROR_TYPE
from opentelemetry.semconv.attributes.http_attributes import HTTP_RESPONSE_STATUS_CODE
from opentelemetry.semconv.schemas import Schemas
from opentelemetry.trace import SpanKind, StatusCode

from sendledger import Failure, Messages, StepError
from tests.support.engines import create_qa
from tests.support.wait import wait_until

PRIVATE = "private"
CHAT = f"{PRIVATE}-chat"
OperationType = messaging.MessagingOperationTypeValues
KINDS_BY_TYPE = {
    OperationType.CREATE.value: SpanKind.PRODUCER,
    OperationType.SEND.value: SpanKind.CLIENT,
    OperationType.RECEIVE.value: SpanKind.CLIENT,
    OperationType.PROCESS.value: SpanKind.CONSUMER,
    OperationType.SETTLE.value: SpanKind.CLIENT,
    None: SpanKind.CLIENT,
}


def charge_card(number):
    raise ValueError(f"cannot charge {number}")


def find_charge(number):
    raise ConnectionError(number)


@pytest.fixture
async def bot_spans(spans, database_url):
    channel = create_qa(handler_attempts=1, failure_notice=f"{PRIVATE} notice")
    messages, platform = Messages(database_url, {"qa": channel}), channel.platform

    @messages.on_message
    async def handle_message(inbound):
        with pytest.raises(StepError):
            await inbound.run_step(
                f"{PRIVATE} step", charge_card, f"{PRIVATE} card", idempotent=False, reconcile=find_charge
            )
        answer = await inbound.ask_text(f"{PRIVATE} question", name=f"{PRIVATE} name")
        raise LookupError(answer)

    async with messages:
        platform.lose_answer()
        sent = await messages.send(f"qa:{CHAT}", f"{PRIVATE} text", key=f"{PRIVATE} key", tags=[f"{PRIVATE} tag"])
        await messages.edit(sent, f"{PRIVATE} edit")
        platform.fail(Failure("permission", f"https://chat.test/bot{PRIVATE}/send", True, http_status=403))
        await messages.send(f"qa:{CHAT}", f"{PRIVATE} rejected")
        platform.say(CHAT, f"{PRIVATE} request", sender=f"{PRIVATE}-sender")
        await wait_until(lambda: f"{PRIVATE} question" in platform.texts())
        platform.say(CHAT, f"{PRIVATE} answer", sender=f"{PRIVATE}-sender")
        await wait_until(lambda: f"{PRIVATE} notice" in platform.texts())
        await messages.until_idle()
    operations = {name.split()[0] for name in spans.list_names()}
    assert operations == {
        *("create", "send", "edit", "reconcile", "settle"),
        *("receive", "process", "step", "reconcile_step", "ask"),
    }
    return spans


async def test_no_span_has_private_data(bot_spans):
    exported = "".join(span.to_json() for span in bot_spans.list_spans())
    assert PRIVATE not in exported
    assert not any(span.events or span.status.description for span in bot_spans.list_spans())


async def test_spans_follow_the_semantic_conventions(bot_spans):
    required = {messaging.MESSAGING_SYSTEM, messaging.MESSAGING_OPERATION_NAME, messaging.MESSAGING_MESSAGE_ID}
    for span in bot_spans.list_spans():
        attributes = span.attributes
        assert span.instrumentation_scope.schema_url in {schema.value for schema in Schemas}
        assert (span.status.status_code == StatusCode.ERROR) == (ERROR_TYPE in attributes)
        if span.kind != SpanKind.INTERNAL:
            assert required <= attributes.keys()
            operation = attributes[messaging.MESSAGING_OPERATION_NAME]
            assert span.name == f"{operation} {attributes[messaging.MESSAGING_DESTINATION_NAME]}"
            assert span.kind == KINDS_BY_TYPE[attributes.get(messaging.MESSAGING_OPERATION_TYPE)]
    names = {name for span in bot_spans.list_spans() for name in span.attributes}
    assert {name for name in names if not name.startswith("sendledger.")} == {
        *required,
        *(messaging.MESSAGING_DESTINATION_NAME, messaging.MESSAGING_OPERATION_TYPE),
        *(CODE_FUNCTION_NAME, ERROR_TYPE, HTTP_RESPONSE_STATUS_CODE),
    }
    page = (Path(__file__).parents[3] / "docs" / "tracing.md").read_text()
    assert names <= set(re.findall(r"`([\w.]+)`", page))


async def test_errors_have_a_type_and_the_turn_is_one_trace(bot_spans):
    errors = {(span.name, span.attributes.get(ERROR_TYPE)) for span in bot_spans.list_spans()}
    assert {("send qa", "permission"), ("settle qa", "permission"), ("step", "ValueError")} <= errors
    process, ask = bot_spans.get_span("process qa"), bot_spans.get_span("ask")
    assert process.attributes[ERROR_TYPE] == "LookupError"
    assert bot_spans.get_span("step").attributes[CODE_FUNCTION_NAME] == f"{__name__}.charge_card"
    request, answer = bot_spans.list_spans("receive qa")
    assert process.parent.span_id == process.links[0].context.span_id == request.context.span_id
    assert ask.attributes["sendledger.answer.id"] == answer.attributes[messaging.MESSAGING_MESSAGE_ID]
    later = [span for span in bot_spans.list_spans() if span.start_time >= request.start_time and span is not answer]
    assert {span.context.trace_id for span in later} == {request.context.trace_id}


@pytest.mark.usefixtures("idle_clock")
async def test_debounced_handler_links_to_each_event_and_records_its_timeout(spans, database_url):
    channel = create_qa(dispatch="collect", collect_window=0.2, handler_timeout=0.05, handler_attempts=1)
    messages = Messages(database_url, {"qa": channel})

    @messages.on_message
    async def handle_message(inbound):
        await asyncio.Event().wait()

    for text in ("first", "second"):
        channel.platform.say("ann", text)
    async with messages:
        process, *_ = await wait_until(lambda: spans.list_spans("process qa"))
    received = [span.context.span_id for span in spans.list_spans("receive qa")]
    assert ([link.context.span_id for link in process.links], len(received)) == (received, 2)
    assert process.attributes[ERROR_TYPE] == process.attributes["sendledger.outcome"] == "timed_out"
