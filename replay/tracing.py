"""The tracing interface, and its null implementation. `spans.py` has the one that uses OpenTelemetry.

OpenTelemetry is imported only after the application has imported it, so a process that does not trace never loads it.
"""

import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from ..domain.actions import CallPlatform
from ..domain.inbound.events import Answered, DropReason, QuestionKind
from ..domain.inbound.state import Inbound
from ..domain.outbound.state import Outbound
from ..domain.trace_context import TraceContext
from ..store.changeset import Changeset
from ..store.runtime import Runtime
lazy from .spans import get_global_tracer

if TYPE_CHECKING:
    from .inbound.handler_context import HandlerContext

type CreationRecorder = Callable[[str, str], TraceContext | None]
"""Takes a message's channel and id, emits its `create` span unless it has already, and returns that span's context."""

_NO_SPAN = nullcontext()


class Tracer:
    """Emits nothing. A method that takes an awaitable returns one with the same result."""

    def prepare_creation(self) -> CreationRecorder | None:
        """Capture the current span as the parent of a message that may be recorded later."""
        return None

    def trace_call(self, call: Awaitable[object], state: Outbound, action: CallPlatform) -> Awaitable[object]:
        """Trace a platform call, whose result may be a `Failure`."""
        return call

    def trace_commit(self, commit: Awaitable[Outbound], changeset: Changeset[Outbound]) -> Awaitable[Outbound]:
        """Trace the commit of `changeset`, if it records the message's outcome."""
        return commit

    def trace_receive(
        self, channel: str, id: str, drop_reason: DropReason | None
    ) -> AbstractContextManager[TraceContext | None]:
        """Trace the recording of an inbound event, and yield the context to store with it."""
        return _NO_SPAN

    def trace_handler(self, context: HandlerContext) -> AbstractContextManager[object]:
        return _NO_SPAN

    def trace_step(
        self, state: Inbound, name: str, function: object, *, is_reconciliation: bool
    ) -> AbstractContextManager[object]:
        """Trace one call of `function` for the step `name`, whose start is recorded in `state`."""
        return _NO_SPAN

    def trace_question(self, question: Awaitable[Answered], kind: QuestionKind) -> Awaitable[Answered]:
        return question

    def continue_trace[T](self, work: Awaitable[T], state: Inbound | Outbound) -> Awaitable[T]:
        """Make the stored context of `state` current during `work`."""
        return work

    def continue_request(self, headers: Mapping[str, str]) -> AbstractContextManager[object]:
        """Make the context in the HTTP `headers` current, if it is valid."""
        return _NO_SPAN

    def clear_context(self) -> AbstractContextManager[object]:
        """Have no current span in the block, so that a long-lived task or server that it starts inherits none."""
        return _NO_SPAN


NULL_TRACER = Tracer()


def get_tracer(runtime: Runtime | None = None) -> Tracer:
    """Return the global provider's tracer. Do not keep it, because the application can set a provider at any time."""
    if "opentelemetry.trace" not in sys.modules or not (runtime is None or runtime.is_traced):
        return NULL_TRACER
    return get_global_tracer()
