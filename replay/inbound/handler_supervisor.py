"""Supervises the tasks of a channel's handlers: starts, suspends and cancels them, and records their outcomes."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ...domain.errors import MessageErased, StoreError
from ...domain.event import Event
from ...domain.inbound import commands, decider
from ...domain.inbound import events as e
from ...domain.inbound.state import Inbound
from ...store import stream_reader
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Changeset
from ...store.sql import SqlSession
from ..channel.runtime import ChannelRuntime
from ..queue.job_context import JobContext
from ..redacted_logging import format_error, format_redacted_traceback, get_message_logger
from ..retry import retry_write
from ..shutdown import Phase, Shutdown
from ..tracing import get_tracer
from . import debounce
from .cancellation_watcher import CancellationWatcher
from .handler_context import HandlerContext
from .suspended_handlers import SuspendedHandlers

type Handler = Callable[[HandlerContext], Awaitable[object]]

CANCELLATION_TIMEOUT_SECONDS = 5.0
"""How long a cancelled handler gets to clean up before its task is abandoned."""


class HandlerSupervisor:
    def __init__(
        self,
        channel: ChannelRuntime,
        store: AsyncEventStore,
        shutdown: Shutdown,
        remove_buttons: Callable[[Inbound], Awaitable[None]],
    ) -> None:
        self.suspended = SuspendedHandlers(self._finish_suspended)
        self._channel = channel
        self._options = channel.options
        self._runtime = channel.runtime
        self._store = store
        self._shutdown = shutdown
        self._remove_buttons = remove_buttons
        self._cancellation_watcher = CancellationWatcher(store, channel.tasks)
        self._running_attempts: dict[str, int] = {}
        """By event id."""

    def start_task(self, context: HandlerContext, handler: Handler) -> None:
        """Run `handler` in a task of its own, so that nothing it does can end the partition."""
        context.task = task = asyncio.create_task(_call_handler(handler, context))
        task.add_done_callback(lambda _: context.end("returned"))
        # An exception that is never retrieved would be logged by asyncio without redaction.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def supervise(self, context: HandlerContext, job: JobContext) -> Inbound:
        """Wait until the handler is suspended, or until it has ended and its outcome is recorded."""
        id = context.state.id
        self._running_attempts[id] = context.attempt
        try:
            if (outcome := await self.wait_for_outcome(context, job)) is None:
                self.suspended.add(context)
                return context.state
        except asyncio.CancelledError:
            with suppress(StoreError, MessageErased):
                await self.record_outcome(context, e.HandedOver(self._runtime.now()))
            raise
        else:
            return await retry_write(id, self.record_outcome, context, outcome)
        finally:
            self._running_attempts.pop(id, None)

    async def wait_for_outcome(self, context: HandlerContext, job: JobContext) -> Event | None:
        """Return the outcome of the handler's task, or None if it waits for an answer."""
        watcher = None
        if job.lease is not None and decider.is_interruptible(context.state, self._options):
            watcher = self._channel.tasks.spawn(f"{context.state.id} interrupt", self._wait_to_interrupt(context, job))
        try:
            with self._cancellation_watcher.watch(context):
                await context.needs_runner.wait()
        except BaseException:
            context.end("evicted")
            raise
        finally:
            if watcher is not None:
                watcher.cancel()
            if context.exit_reason is not None:
                await self.stop_task(context)
        if context.exit_reason is None:
            return None
        if context.exit_reason == "evicted":
            return e.HandedOver(self._runtime.now())
        if context.interrupted_by is not None:
            return e.Interrupted(self._runtime.now(), context.interrupted_by)
        is_timeout = context.exit_reason == "timed_out"
        timeout_error = f"timed out after {self._options.handler_timeout:g} s"
        error = timeout_error if is_timeout else _get_error(context.task, context)
        if error is None:
            return e.Handled(self._runtime.now())
        # The next attempt would treat a step that is still in flight as having an unknown outcome.
        await context.wait_for_detached()
        return self.create_failure_event(context.state, error)

    async def stop_task(self, context: HandlerContext) -> None:
        context.end("evicted")
        if context.task.cancel():
            context.task.add_done_callback(lambda done: _get_error(done, context))
            await self._wait_for_cleanup({context.task})

    async def stop_suspended(self) -> None:
        await self._wait_for_cleanup(self.suspended.evict_all())

    def create_failure_event(self, state: Inbound, error: str) -> Event:
        return commands.create_failure_event(state, self._runtime.now(), error, self._options, self._runtime.jitter())

    async def record_outcome(self, context: HandlerContext, outcome: Event) -> Inbound:
        if is_interrupted := isinstance(outcome, e.Interrupted):
            await get_tracer(self._runtime).continue_trace(self._remove_buttons(context.state), context.state)
        state = await context.record(
            lambda latest, _: commands.decide_on_handler_result(latest, context.attempt, outcome)
        )
        if is_interrupted:
            log_abandoned_steps(state)
        return state

    def hand_over_running(self) -> None:
        """Record `HandedOver` for every running handler. It blocks, and does not use the event loop."""
        store, attempts = self._store.sync_store, self._running_attempts.copy()

        def append_events(session: SqlSession) -> None:
            changesets = [
                Changeset(state, [e.HandedOver(self._runtime.now())])
                for id, state in stream_reader.load_states(session, list(attempts)).items()
                if isinstance(state, Inbound) and commands.is_running(state, attempts[id])
            ]
            if changesets:
                store.append_in_transaction(session, changesets)

        if attempts:
            store.write(append_events)

    async def _wait_for_cleanup(self, cancelled_tasks: set[asyncio.Task[object]]) -> None:
        if cancelled_tasks:
            async with self._shutdown.limit(Phase.HANDLER_CLEANUP):
                await asyncio.wait(cancelled_tasks, timeout=CANCELLATION_TIMEOUT_SECONDS)

    def _finish_suspended(self, context: HandlerContext) -> None:
        self._channel.tasks.spawn(f"{context.state.id} outcome", self.supervise(context, JobContext()))

    async def _wait_to_interrupt(self, context: HandlerContext, job: JobContext) -> None:
        context.interrupt(await debounce.wait_for_newer_message_id(self._store, self._channel, context.state, job))


def log_abandoned_steps(state: Inbound) -> None:
    """Warn of each unknown outcome in a turn that has been ended, since no rerun will reconcile or hold it."""
    for name, step in state.steps.items() if state.status in ("handled", "dropped") else ():
        if step.status == "started" and not step.start.is_idempotent:
            get_message_logger(state.id).warning(
                "%s was cancelled; its step %r may or may not have run", state.id, name
            )


async def _call_handler(handler: Handler, context: HandlerContext) -> object:
    """Turn `SystemExit`, which argparse raises, into an error. It would otherwise stop the process at every start."""
    with get_tracer(context.channel.runtime).trace_handler(context):
        try:
            return await handler(context)
        except SystemExit as error:
            raise RuntimeError(f"the handler called sys.exit({error.code!r})") from error


def _get_error(task: asyncio.Task[object], context: HandlerContext) -> str | None:
    """Return why a handler's task counts as failed, if it does. An exception is also logged."""
    if task.cancelled():
        return "the handler was cancelled"
    if (error := task.exception()) is None:
        return context.nack_error
    id, traceback = context.state.id, format_redacted_traceback(error)
    get_message_logger(id).error("%s: its handler raised, on attempt %d\n%s", id, context.attempt, traceback)
    return format_error(error)
