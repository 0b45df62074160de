"""Emits spans by OpenTelemetry's messaging conventions. docs/tracing.md lists them.

An attribute's value is a channel's name, a message's id, a name from source code, a number or a member of a fixed set.
Addresses, keys, tags, step names and platform ids can identify a person, and an error's message can quote anything.

A provider runs the application's samplers and processors. Their exceptions are logged, and never reach a delivery.
"""

from collections.abc import Awaitable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, override

from opentelemetry import context as context_api
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ..domain.actions import CallPlatform
from ..domain.failure import Failure
from ..domain.inbound.events import Answered, DropReason, QuestionKind
from ..domain.inbound.state import Inbound
from ..domain.outbound.events import AttemptStarted
from ..domain.outbound.result import build_send_result, is_posted_or_finished
from ..domain.outbound.state import Outbound
from ..domain.receipt import Verdict
from ..domain.trace_context import TraceContext
from ..store.changeset import Changeset
from .redacted_logging import format_error, log
from .tracing import NULL_TRACER, CreationRecorder, Tracer

if TYPE_CHECKING:
    from .inbound.handler_context import HandlerContext

SCHEMA_URL = "https://opentelemetry.io/schemas/1.45.0"
MAX_TRACESTATE_LENGTH = 512
"""The length that W3C Trace Context requires a system to propagate. A longer `tracestate` is dropped."""

_OUTCOME = "sendledger.outcome"
_KINDS_BY_TYPE = {"create": SpanKind.PRODUCER, "process": SpanKind.CONSUMER}
_OPERATIONS_WITHOUT_TYPE = ("prepare", "reconcile", "reconcile_preview")
_PROPAGATOR = TraceContextTextMapPropagator()
"""Not the global propagator, which includes baggage."""

type Attributes = Mapping[str, str | int | None]


def get_global_tracer() -> Tracer:
    with _log_provider_errors("create a tracer"):
        return _create_tracer(trace.get_tracer_provider())
    return NULL_TRACER


@lru_cache(maxsize=1)
def _create_tracer(provider: trace.TracerProvider) -> Tracer:
    tracer = provider.get_tracer("sendledger", schema_url=SCHEMA_URL)
    return NULL_TRACER if isinstance(tracer, trace.ProxyTracer | trace.NoOpTracer) else SpanTracer(tracer)


class SpanTracer(Tracer):
    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    @override
    def prepare_creation(self) -> CreationRecorder:
        parent = context_api.get_current()

        @cache
        def record_creation(channel: str, id: str) -> TraceContext | None:
            with self._open_messaging_span("create", "create", channel, id, parent) as span:
                return _serialize_context(span)

        return record_creation

    @override
    async def trace_call(self, call: Awaitable[object], state: Outbound, action: CallPlatform) -> object:
        name = action.unit.action if action.operation == "send" else action.operation
        operation_type = None if action.operation in _OPERATIONS_WITHOUT_TYPE else "send"
        # The span is not made current, because a connection that the adapter opens would inherit it.
        with self._open_outbound_span(name, operation_type, state) as span:
            if isinstance(start := action.start_event, AttemptStarted):
                _set_attributes(span, {"sendledger.attempt": start.number, "sendledger.unit": state.next_unit_index})
            result = await call
            if isinstance(result, Failure):
                _set_error(span, result.kind)
                _set_attributes(span, {"http.response.status_code": result.http_status})
            elif isinstance(result, Verdict):
                _set_attributes(span, {_OUTCOME: result.outcome})
            return result

    @override
    def trace_commit(self, commit: Awaitable[Outbound], changeset: Changeset[Outbound]) -> Awaitable[Outbound]:
        before, after = changeset.before, changeset.after
        was_settled = before is not None and is_posted_or_finished(before)
        return self._trace_settlement(commit, after) if is_posted_or_finished(after) and not was_settled else commit

    async def _trace_settlement(self, commit: Awaitable[Outbound], expected: Outbound) -> Outbound:
        with self._open_outbound_span("settle", "settle", expected) as span:
            if (state := await commit) is expected:  # Otherwise another writer came first, and nothing was committed.
                outcome = build_send_result(state).status
                _set_attributes(span, {_OUTCOME: outcome})
                if outcome not in ("sent", "suppressed"):
                    _set_error(span, outcome if state.failure is None else state.failure.kind)
            return state

    @override
    @contextmanager
    def trace_receive(self, channel: str, id: str, drop_reason: DropReason | None) -> Iterator[TraceContext | None]:
        with self._open_messaging_span("receive", "receive", channel, id, None) as span:
            _set_attributes(span, {"sendledger.drop_reason": drop_reason})
            yield _serialize_context(span)

    @override
    @contextmanager
    def trace_handler(self, context: HandlerContext) -> Iterator[None]:
        state = context.state
        parent = _parse_context(state.trace_context)
        linked = [parent, *(_parse_context(member.trace_context) for member in context.collected)]
        with (
            self._open_messaging_span("process", "process", state.envelope.channel, state.id, parent, linked) as span,
            _attach_context(trace.set_span_in_context(span)),
        ):
            _set_attributes(span, {"sendledger.attempt": context.attempt})
            try:
                yield
            finally:
                _set_attributes(span, {_OUTCOME: context.exit_reason})
                if context.exit_reason == "timed_out" or context.nack_error is not None:
                    _set_error(span, context.exit_reason or "nack")

    @override
    @contextmanager
    def trace_step(self, state: Inbound, name: str, function: object, *, is_reconciliation: bool) -> Iterator[None]:
        while isinstance(function, partial):
            function = function.func
        function_name = _get_qualified_name(function if hasattr(function, "__qualname__") else type(function))
        attributes: Attributes = {
            "code.function.name": function_name,
            "sendledger.step.index": list(state.steps).index(name),
        }
        with (
            self._open_span("reconcile_step" if is_reconciliation else "step", attributes) as span,
            _attach_context(trace.set_span_in_context(span)),
        ):
            yield

    @override
    async def trace_question(self, question: Awaitable[Answered], kind: QuestionKind) -> Answered:
        with (
            self._open_span("ask", {"sendledger.question.kind": kind}) as span,
            _attach_context(trace.set_span_in_context(span)),
        ):
            answer = await question
            outcome = (
                "timed_out" if answer.has_timed_out else "undeliverable" if answer.is_undeliverable else "answered"
            )
            _set_attributes(span, {_OUTCOME: outcome, "sendledger.answer.id": answer.inbound_id})
            return answer

    @override
    async def continue_trace[T](self, work: Awaitable[T], state: Inbound | Outbound) -> T:
        with _attach_context(_parse_context(state.trace_context)):
            return await work

    @override
    def continue_request(self, headers: Mapping[str, str]) -> AbstractContextManager[object]:
        remote = _parse_context(TraceContext(headers.get("traceparent", ""), headers.get("tracestate", "")))
        remote_id, current_id = (
            trace.get_current_span(context).get_span_context().trace_id for context in (remote, None)
        )
        # An instrumented server has already continued the trace, with a span of its own.
        is_current = remote_id in (trace.INVALID_TRACE_ID, current_id)
        return super().continue_request(headers) if is_current else _attach_context(remote)

    @override
    def clear_context(self) -> AbstractContextManager[object]:
        return _attach_context(Context())

    def _open_outbound_span(
        self, name: str, operation_type: str | None, state: Outbound
    ) -> AbstractContextManager[Span]:
        creation = _parse_context(state.trace_context)
        return self._open_messaging_span(name, operation_type, state.intent.channel, state.id, creation, [creation])

    def _open_messaging_span(
        self,
        name: str,
        operation_type: str | None,
        channel: str,
        id: str,
        parent: Context | None,
        linked: Iterable[Context] = (),
    ) -> AbstractContextManager[Span]:
        attributes = {
            "messaging.system": "sendledger",
            "messaging.operation.name": name,
            "messaging.operation.type": operation_type,
            "messaging.destination.name": channel,
            "messaging.message.id": id,
        }
        kind = _KINDS_BY_TYPE.get(operation_type or "", SpanKind.CLIENT)
        return self._open_span(f"{name} {channel}", attributes, kind, parent, linked)

    @contextmanager
    def _open_span(
        self,
        name: str,
        attributes: Attributes,
        kind: SpanKind = SpanKind.INTERNAL,
        parent: Context | None = None,
        linked: Iterable[Context] = (),
    ) -> Iterator[Span]:
        """Unlike `start_as_current_span`, record only an exception's class. `parent` defaults to the current span."""
        span_contexts = [trace.get_current_span(context).get_span_context() for context in linked]
        links = [Link(context) for context in span_contexts if context.is_valid]
        # If no span starts, later spans become children of `parent`, and so stay in its trace.
        span: Span = trace.NonRecordingSpan(trace.get_current_span(parent).get_span_context())
        with _log_provider_errors("start a span"):
            span = self._tracer.start_span(name, parent, kind, _omit_none(attributes), links)
        try:
            yield span
        except Exception as error:
            _set_error(span, _get_qualified_name(type(error)))
            raise
        finally:
            with _log_provider_errors("end a span"):
                span.end()


@contextmanager
def _log_provider_errors(operation: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.error("the OpenTelemetry tracer provider failed to %s: %s", operation, format_error(error))


@contextmanager
def _attach_context(context: Context) -> Iterator[None]:
    token = context_api.attach(context)
    try:
        yield
    finally:
        context_api.detach(token)


def _serialize_context(span: Span) -> TraceContext | None:
    headers: dict[str, str] = {}
    _PROPAGATOR.inject(headers, trace.set_span_in_context(span, Context()))
    return TraceContext(headers["traceparent"], _limit_tracestate(headers.get("tracestate", ""))) if headers else None


def _parse_context(stored: TraceContext | None) -> Context:
    """Return an empty context, in which a span starts a new trace, if `stored` is absent or malformed."""
    if stored is None:
        return Context()
    headers = {"traceparent": stored.traceparent, "tracestate": _limit_tracestate(stored.tracestate)}
    return _PROPAGATOR.extract(headers, Context())


def _limit_tracestate(tracestate: str) -> str:
    return tracestate if len(tracestate) <= MAX_TRACESTATE_LENGTH else ""


def _omit_none(attributes: Attributes) -> dict[str, str | int]:
    return {name: value for name, value in attributes.items() if value is not None}


def _set_attributes(span: Span, attributes: Attributes) -> None:
    with _log_provider_errors("set a span's attributes"):
        span.set_attributes(_omit_none(attributes))


def _set_error(span: Span, error_type: str) -> None:
    _set_attributes(span, {"error.type": error_type})
    with _log_provider_errors("set a span's status"):
        span.set_status(StatusCode.ERROR)


def _get_qualified_name(definition: object) -> str:
    """Return the name of a class or a function, with its module unless it is built in."""
    module, name = getattr(definition, "__module__", None), getattr(definition, "__qualname__", "")
    return name if module in (None, "builtins") else f"{module}.{name}"
