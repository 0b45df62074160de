"""The context of one handler invocation: its event's latest state, its timeout and its typing indicator."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

from ...domain.errors import IllegalMove, WriteUncertain
from ...domain.event import Event
from ...domain.inbound import commands
from ...domain.inbound.state import Inbound
from ...store import stream_reader
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Changeset, commit_with_retry
from ...store.sql import SqlSession
from ...store.timeouts import TimeoutSet
from ..channel.runtime import ChannelRuntime
from ..retry import retry_write

type ExitReason = Literal["returned", "timed_out", "interrupted", "evicted"]
type Timers = TimeoutSet[Callable[[], None]]
"""Delayed callbacks. An event loop timer copies the context variables, which puts a turn in a reference cycle."""

TYPING_AFTER_SECONDS = 1.0
"""The typing indicator starts after this delay, so a fast handler makes no call for it."""


class HandlerContext:
    task: asyncio.Task[object]
    """Runs the handler."""

    def __init__(
        self,
        state: Inbound,
        collected: Sequence[Inbound],
        channel: ChannelRuntime,
        store: AsyncEventStore,
        timers: Timers,
    ) -> None:
        self.state = state
        self.attempt = state.attempts
        self.collected = collected
        self.channel = channel
        self.store = store
        self.nack_error: str | None = None
        self.exit_reason: ExitReason | None = None
        self.detached_tasks: set[asyncio.Task[Any]] = set()
        """The work of its steps that a cancellation must not interrupt."""
        self.interrupted_by: str | None = None
        """The id of the message that ends this turn, once there are no `detached_tasks`."""
        self._record_lock = asyncio.Lock()
        self._resume_waiters: list[asyncio.Future[None]] = []
        self._loop = asyncio.get_running_loop()
        self.needs_runner = asyncio.Event()
        """Set when the handler has ended, or waits for an answer."""
        self._remaining_seconds = channel.options.handler_timeout
        self._suspension_count = 0
        self._timers = timers
        self._start_timeout()
        self._typing_task: asyncio.Task[None] | None = None
        if channel.options.typing and state.envelope.incoming.is_message_or_command:
            timers.add(self._start_typing, TYPING_AFTER_SECONDS)

    async def record(self, decide: Callable[[Inbound, float], Iterable[Event]]) -> Inbound:
        now = self.store.runtime.now
        # Concurrent steps would otherwise meet version conflicts.
        async with self._record_lock:
            state = await commit_with_retry(
                self.state, lambda latest: Changeset(latest, decide(latest, now())), self._commit
            )
            self.update_state(state)
        return state

    async def _commit(self, changeset: Changeset[Inbound]) -> Inbound:
        """Resolve an uncertain write, or a step that was never called would look as if it had been interrupted."""
        try:
            return await self.store.append_or_reload(changeset)
        except WriteUncertain:
            latest = await retry_write(self.state.id, self.store.append_or_reload, changeset)
        is_committed = latest is changeset.after or await retry_write(
            self.state.id, self.store.read, partial(_is_committed, changeset=changeset)
        )
        return changeset.after if is_committed else latest

    async def run_detached(self, work: Callable[[], Awaitable[None]]) -> None:
        """Await `work()`, which continues if the caller is cancelled."""
        if (error := await asyncio.shield(self.start_detached(work))) is not None:
            raise error

    def start_detached(self, work: Callable[[], Awaitable[None]]) -> asyncio.Task[BaseException | None]:
        """Run `work()` in a task that only a shutdown cancels. Its result is the exception of `work`, if any."""

        async def capture_error() -> BaseException | None:
            try:
                await work()
            except (Exception, SystemExit) as error:
                return error
            return None

        def on_done(task: asyncio.Task[Any]) -> None:
            self.detached_tasks.discard(task)
            if self.interrupted_by is not None:
                self.interrupt(self.interrupted_by)

        task = self.channel.tasks.spawn(f"{self.state.id} step", capture_error())
        self.detached_tasks.add(task)
        task.add_done_callback(on_done)
        return task

    async def wait_for_detached(self) -> None:
        while self.detached_tasks:
            await asyncio.wait(self.detached_tasks)

    async def record_if_running(self, decide: Callable[[Inbound, float], Iterable[Event]]) -> Inbound:
        """Raise `IllegalMove` if this attempt has ended, so that a replaced worker starts no step or question."""
        try:
            return await self.record(lambda latest, at: decide(self.require_running(latest), at))
        finally:
            if self.exit_reason == "interrupted":
                await self.block_if_interrupted()

    def is_running(self, state: Inbound) -> bool:
        return commands.is_running(state, self.attempt)

    def require_running(self, state: Inbound) -> Inbound:
        if not self.is_running(state) or self.exit_reason is not None:
            raise IllegalMove(f"attempt {self.attempt} of the handler of {state.id} has ended")
        return state

    def update_state(self, state: Inbound) -> None:
        if state.version > self.state.version:
            self.state = state
            if state.cancelled_by is not None:
                self.interrupt(state.cancelled_by)

    def interrupt(self, by: str) -> None:
        """End the turn, but first let the steps in flight that are not idempotent record their results."""
        self.interrupted_by = self.interrupted_by or by
        if not self.detached_tasks:
            self.end("interrupted")

    async def block_if_interrupted(self) -> None:
        """Wait for the task's cancellation. Raising here would let that cancellation abort the handler's cleanup."""
        while self.interrupted_by is not None and not (self.task.done() or self.task.cancelling()):
            await self._wait_for_resume()

    def end(self, exit_reason: ExitReason) -> None:
        self._timers.discard(self._on_timeout)
        self.stop_typing()
        self.exit_reason = self.exit_reason or exit_reason
        self.needs_runner.set()
        for waiter in self._resume_waiters if exit_reason == "returned" else ():
            waiter.cancel()

    async def suspend(self) -> None:
        """Release the partition, once the wait is recorded. Return when the runner has resumed the handler."""
        # An interruption that waits for a step is known only to the runner that has the partition.
        await self.block_if_interrupted()
        if self.require_running(self.state).status == "waiting":
            self.needs_runner.set()
            await self._wait_for_resume()

    async def _wait_for_resume(self) -> None:
        self._resume_waiters.append(waiter := self._loop.create_future())
        await waiter

    def resume(self, state: Inbound) -> None:
        self.update_state(state)
        if self.exit_reason is None:
            self.needs_runner.clear()
        waiters, self._resume_waiters = self._resume_waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def wait_for_cancellation(self) -> None:
        """End the attempt without raising, so that the handler cannot take an unknown outcome for a failure."""
        self.end("evicted")
        while True:
            await self._wait_for_resume()

    @contextmanager
    def suspend_timeout(self) -> Iterator[None]:
        """Suspend the handler's timeout while it waits for the engine or for a user."""
        if not self._suspension_count:
            self._remaining_seconds = self._deadline - self._loop.time()
            self._timers.discard(self._on_timeout)
        self._suspension_count += 1
        try:
            yield
        finally:
            self._suspension_count -= 1
            if not self._suspension_count and self.exit_reason is None:
                self._start_timeout()

    def _start_timeout(self) -> None:
        self._deadline = self._loop.time() + self._remaining_seconds
        self._timers.add(self._on_timeout, self._remaining_seconds)

    def _on_timeout(self) -> None:
        self.end("timed_out")

    async def show_typing(self) -> None:
        channel, target = self.channel, self.state.envelope.incoming.target
        receiver = channel.adapter.receiver
        if not (receiver and receiver.typing_duration_seconds):
            return
        if permit := await channel.acquire_typing_permit(target):
            try:
                result = await channel.call_with_timeout(receiver.typing(target))
                await channel.record_call_result(permit, target, result, may_post=False)
            finally:
                permit.release()

    def stop_typing(self) -> None:
        self._timers.discard(self._start_typing)
        if self._typing_task is not None:
            self._typing_task.cancel()

    def _start_typing(self) -> None:
        async def refresh_indicator(indicator_seconds: float) -> None:
            while True:
                await self.show_typing()
                await asyncio.sleep(indicator_seconds * 0.9)

        receiver = self.channel.adapter.receiver
        # The handler's timeout can expire in the same batch of timers.
        if self.exit_reason is None and receiver and (seconds := receiver.typing_duration_seconds):
            self._typing_task = self.channel.tasks.spawn(f"{self.state.id} typing", refresh_indicator(seconds))


def _is_committed(session: SqlSession, changeset: Changeset[Inbound]) -> bool:
    [stream] = stream_reader.read_streams(session, [changeset.after.id])
    end_index = len(stream.events) - (stream.after.version - changeset.after.version)
    return list(stream.events[end_index - len(changeset.events) : end_index]) == list(changeset.events)
