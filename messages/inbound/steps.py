"""Runs a handler's steps: commits the start, calls the function, and commits the result."""

import asyncio
import enum
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from inspect import isawaitable, iscoroutinefunction
from typing import Any, Required, TypedDict

from msgspec.structs import replace

from ...domain.clock import ClockReading
from ...domain.errors import InvalidInput, StepError
from ...domain.event import Event
from ...domain.ids import derive_id
from ...domain.inbound import events as e
from ...domain.inbound import steps
from ...domain.inbound.state import Inbound
from ...domain.limits import MAX_STEPS
from ...domain.options import compute_backoff
from ...replay.inbound.handler_context import HandlerContext
from ...replay.redacted_logging import format_error, get_message_logger
from ...replay.retry import retry_write
from ...replay.tracing import get_tracer
from ...store.subscriptions import Subscription
from ..validation import check_name
from . import step_codec
from .scope import Scope, enter_scope, get_scope

DEFAULT_TIMEOUT_SECONDS = 300.0
DEFAULT_ATTEMPTS = 3
MAX_BACKOFF_SECONDS = 60.0


class NotRun(enum.Enum):
    """The type of `NOT_RUN`, for the return annotation of a `reconcile` callback."""

    NOT_RUN = enum.auto()


NOT_RUN = NotRun.NOT_RUN
"""What a step's `reconcile` callback returns if the step has had no effect."""

type ExceptionTypes = type[Exception] | tuple[type[Exception], ...]
"""What an `except` clause accepts."""


class StepOptions(TypedDict, total=False):
    """The keyword arguments of `InboundMessage.run_step`, which describes them."""

    idempotent: Required[bool]
    timeout: float
    attempts: int
    backoff: float
    retry_on: ExceptionTypes | None
    reconcile: Callable[..., object] | None
    result_type: Any


@dataclass(slots=True)
class StepRequest:
    name: str
    function: Callable[..., Any]
    arguments: tuple[object, ...]
    is_idempotent: bool
    timeout: float
    attempts: int
    backoff: float
    retry_on: ExceptionTypes | None
    reconcile: Callable[..., Any] | None
    result_type: Any

    def validate(self) -> None:
        if not isinstance(self.is_idempotent, bool):
            raise InvalidInput(f"idempotent must be True or False, got {self.is_idempotent!r}")
        for parameter, value in (("function", self.function), ("reconcile", self.reconcile or self.function)):
            if not callable(value):
                raise InvalidInput(f"{parameter} must be callable, got a {type(value).__name__}: pass it uncalled")
        for parameter, seconds in (("timeout", self.timeout), ("backoff", self.backoff)):
            if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
                raise InvalidInput(f"{parameter} must be a positive, finite number of seconds, got {seconds!r}")
        if not isinstance(self.attempts, int) or self.attempts < 1:
            raise InvalidInput(f"attempts must be an integer, 1 or more, got {self.attempts!r}")
        types = self.retry_on if isinstance(self.retry_on, tuple) else (self.retry_on or Exception,)
        if not all(isinstance(each, type) and issubclass(each, Exception) for each in types):
            raise InvalidInput(f"retry_on must be an exception class or a tuple of them, got {self.retry_on!r}")


class StepTimeout(TimeoutError):
    """The step's own timeout, unlike a `TimeoutError` from its function."""


class Steps:
    """The steps of one handler invocation."""

    def __init__(self, context: HandlerContext) -> None:
        self._context = context
        self._top_scope = Scope()

    async def run(self, request: StepRequest) -> Any:
        context, name = self._context, check_name("name", request.name)
        request.validate()
        if "#" in name:
            raise InvalidInput(f"the name {name!r} contains '#', which numbers the repeats of a name")
        request.name = (get_scope() or self._top_scope).allocate_name("step", name)
        if len(context.state.steps) >= MAX_STEPS and request.name not in context.state.steps:
            raise InvalidInput(f"the step {request.name!r} is over the limit of {MAX_STEPS:,} steps for one event")
        with context.suspend_timeout():
            return await self._create_run(request).run()

    def _create_run(self, request: StepRequest) -> StepRun:
        return StepRun(self._context, request)


class StepRun:
    def __init__(self, context: HandlerContext, request: StepRequest) -> None:
        self._context, self._request, self._name = context, request, request.name
        self._function_info = step_codec.inspect_function(request.function)
        self._result_type = self._function_info.return_type
        if request.result_type is not None:
            self._result_type = step_codec.check_result_type(request.result_type)
        self._digest = step_codec.compute_arguments_digest(request.arguments)
        self._is_within_running_step = (scope := get_scope()) is not None and not scope.is_repeatable
        """It is part of a step that is not idempotent, which has to complete even if the turn is cancelled."""
        self._attempt_count = 0
        self._last_error: Exception | None = None
        self._is_thread_running = threading.Event()
        """A synchronous function cannot be cancelled, so it can outlast its timeout."""

    async def run(self) -> Any:
        context, name = self._context, self._name
        if (step := context.state.steps.get(name)) is not None and step.start.arguments_digest != self._digest:
            await context.record_if_running(lambda _, at: [e.StepDiverged(at, name)])
        while True:
            if not self._is_within_running_step:
                await context.block_if_interrupted()
            step = context.state.steps.get(name)
            match steps.choose_step_action(step, is_idempotent=self._request.is_idempotent):
                case "run" | "reconcile" if (restored_at := self._get_restore_time()) is not None:
                    await self._record_start(restored_at)
                case "run":
                    await self._run_attempt()
                case "reconcile":
                    await self._resolve_unknown_outcome()
                case "return_result":
                    assert step is not None and step.completion is not None
                    completion = step.completion
                    return step_codec.decode_result(name, completion.result, completion.type_name, self._result_type)
                case "raise_error":
                    assert step is not None and step.failure is not None
                    raise StepError(name, step.failure.error) from self._last_error

    def _get_restore_time(self) -> float | None:
        """Return the time of a restore that makes this step's outcome unknown, if there is one."""
        if self._request.is_idempotent or (restored := self._context.store.sync_store.restored) is None:
            return None
        return restored.at if steps.may_have_run_before_restore(self._context.state, self._name, restored.at) else None

    async def _run_attempt(self) -> None:
        # A cancellation would leave the outcome of a step that is not idempotent unknown.
        await (self._attempt() if self._request.is_idempotent else self._context.run_detached(self._attempt))
        step = self._context.state.steps.get(self._name)
        if step is not None and step.status == "cleared" and step.failure is not None:
            await asyncio.sleep(step.failure.delay or 0)

    async def _attempt(self) -> None:
        request, loop = self._request, asyncio.get_running_loop()
        # As for a send, the timeout includes the commit, so that a worker that has stalled makes no late call.
        deadline = loop.time() + request.timeout
        if not await self._record_start():
            return
        self._attempt_count += 1
        if loop.time() >= deadline:
            self._last_error = StepTimeout(f"not called, because recording its start took {request.timeout:g} s")
            await self._record_failure(is_retryable=True)
            return
        try:
            result = await self._call(request.function, self._function_info, deadline)
        except Exception as error:
            self._last_error = error
        else:
            await self._record_result(result)
            return
        is_timeout, retry_on = isinstance(self._last_error, StepTimeout), request.retry_on
        if is_timeout and not request.is_idempotent:
            return
        is_retryable = (
            request.is_idempotent if retry_on is None or is_timeout else isinstance(self._last_error, retry_on)
        )
        may_have_run = not (request.is_idempotent or is_retryable)
        if not (may_have_run and await self._reconcile()):
            await self._record_failure(may_have_run=may_have_run, is_retryable=is_retryable)

    async def _resolve_unknown_outcome(self) -> None:
        """As for a send, an effect that is found counts at once, and its absence only once no call can take effect."""
        first_seen_at = self._context.store.runtime.read_clock()
        if (has_run := await self._reconcile()) is False:
            await self._wait_for_late_effect(first_seen_at)
            if self._is_completed(self._context.state):
                return
            has_run = None if self._is_thread_running.is_set() else await self._reconcile()
        if has_run is None:
            await self._hold()
        elif not has_run and self._last_error is not None and self._attempt_count >= self._request.attempts:
            await self._record_failure()
        elif not has_run:
            await self._record_unless_completed(lambda at: e.StepCleared(at, self._name))

    async def _wait_for_late_effect(self, first_seen_at: ClockReading) -> None:
        """The worker that started the step may still be running it, and then records its result."""
        context, start = self._context, self._context.state.steps[self._name].start
        started_at = start.clock_reading or first_seen_at
        elapsed = context.store.runtime.read_clock().min_elapsed_since(started_at, first_seen_at)
        if (remaining := (start.timeout or self._request.timeout) + context.channel.options.settle - elapsed) > 0:
            context.update_state(await context.store.wait(Subscription(context.state, self._is_completed), remaining))

    async def _reconcile(self) -> bool | None:
        """Return whether the step has had its effect, and record its result if so. Return None if that is unknown."""
        if (callback := self._request.reconcile) is None:
            return None
        info = step_codec.inspect_function(callback)
        deadline = asyncio.get_running_loop().time() + self._request.timeout
        try:
            if (result := await self._call(callback, info, deadline)) is NOT_RUN:
                # A search by other arguments than those of the interrupted call proves nothing about that call.
                start = self._context.state.steps[self._name].start
                # A restore has discarded the arguments of the call that it may have lost.
                are_arguments_known = start.restored_at is None or not self._request.arguments
                is_same_call = are_arguments_known and start.arguments_digest == self._digest
                return False if is_same_call or info.takes_idempotency_key else None
            data, type_name = step_codec.encode_result(result)
            step_codec.decode_result(self._name, data, type_name, self._result_type)
        except Exception as error:
            id = self._context.state.id
            get_message_logger(id).warning("%s: cannot reconcile the step %r: %s", id, self._name, format_error(error))
            return None
        await self._record_completion(data, type_name, "reconcile")
        return True

    async def _hold(self) -> None:
        """End the attempt, unless the worker that started the step has recorded its result meanwhile."""
        context = self._context
        # A rerun would find the outcomes of concurrent steps unknown too. A nested step cannot wait for its parent.
        if not self._is_within_running_step:
            await context.wait_for_detached()
        await self._record_unless_completed(lambda at: e.StepHeld(at, self._name))
        if not self._is_completed(context.state) or context.state.held_step == self._name:
            await context.wait_for_cancellation()

    async def _call(self, function: Callable[..., Any], info: step_codec.FunctionInfo, deadline: float) -> object:
        request, keywords = self._request, {}
        if info.takes_idempotency_key:
            keywords[step_codec.IDEMPOTENCY_KEY_PARAMETER] = derive_id(self._context.state.id, "step", self._name)

        def call_in_thread() -> object:
            is_running = self._is_thread_running if function is request.function else threading.Event()
            is_running.set()
            try:
                return function(*request.arguments, **keywords)
            finally:
                is_running.clear()

        tracer, state = get_tracer(self._context.store.runtime), self._context.state
        try:
            with (
                tracer.trace_step(state, self._name, function, is_reconciliation=function is not request.function),
                enter_scope(self._name, is_repeatable=request.is_idempotent),
            ):
                async with asyncio.timeout_at(deadline) as timeout:
                    if iscoroutinefunction(function):
                        return await function(*request.arguments, **keywords)
                    result = await asyncio.to_thread(call_in_thread)
                    return await result if isawaitable(result) else result
        except TimeoutError:
            if timeout.expired():
                raise StepTimeout(f"no result in {request.timeout:g} s") from None
            raise

    def _is_completed(self, state: Inbound) -> bool:
        return self._name in state.steps and state.steps[self._name].status == "completed"

    async def _record_start(self, restored_at: float | None = None) -> bool:
        """Return False if the turn is cancelled, or a replaced worker has recorded the result of an earlier attempt."""
        request, runtime = self._request, self._context.store.runtime
        events: list[Event] = []

        def decide(state: Inbound, at: float) -> list[Event]:
            nonlocal events
            start = e.StepStarted(at, self._name, 1, self._digest, request.is_idempotent, restored_at)
            if not request.is_idempotent:
                start = replace(start, timeout=request.timeout, clock_reading=runtime.read_clock())
            may_start = state.cancelled_by is None or self._is_within_running_step
            events = steps.start_step(state, start) if may_start else []
            return events

        await self._context.record_if_running(decide)
        return bool(events)

    async def _record_result(self, result: object) -> None:
        try:
            data, type_name = step_codec.encode_result(result)
        except (TypeError, ValueError, RecursionError) as error:
            self._last_error = error
            await self._record_failure(may_have_run=not self._request.is_idempotent)
        else:
            await self._record_completion(data, type_name)

    async def _record_completion(self, data: str, type_name: str | None, by: str | None = None) -> None:
        def decide(state: Inbound, at: float) -> list[Event]:
            return steps.complete_step(state, e.StepCompleted(at, self._name, data, type_name, by))

        # Only this process has the result, so neither a database failure nor a cancellation may discard it.
        async def write() -> None:
            await retry_write(self._context.state.id, self._context.record, decide)

        try:
            await write()
        except asyncio.CancelledError:
            self._context.start_detached(write)
            raise

    async def _record_failure(self, *, may_have_run: bool = False, is_retryable: bool = False) -> None:
        assert self._last_error is not None
        request, error, delay = self._request, format_error(self._last_error), None
        if is_retryable and self._attempt_count < request.attempts:
            jitter = self._context.store.runtime.jitter()
            delay = compute_backoff(request.backoff, MAX_BACKOFF_SECONDS, self._attempt_count - 1, jitter)
        await self._record_unless_completed(lambda at: e.StepFailed(at, self._name, error, may_have_run, delay))

    async def _record_unless_completed(self, create_event: Callable[[float], Event]) -> None:
        """A worker that was replaced may have recorded the result of an earlier attempt."""
        await retry_write(
            self._context.state.id,
            self._context.record_if_running,
            lambda state, at: [] if self._is_completed(state) else [create_event(at)],
        )
