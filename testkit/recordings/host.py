"""The bot's process in a replay. The engine's own work takes no virtual time, and idle time costs nothing."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Executor
from heapq import heapify
from math import inf
from pathlib import Path
from random import Random
from typing import Any

from ...messages.inbound.scope import get_scope
from ...replay.inbound.handler_context import HandlerContext
from ...store.backends.base import Backend
from ...store.call_journal.writer import CallJournal
from ...store.database import Database
from ...store.runtime import Runtime
from ..simulation.loop import InlineExecutor, Process, ProcessKilled, Scheduler
from .databases import TemporaryDatabase
from .sockets import SocketProcess

_MIN_TIMER_SECONDS = 1e-6
_MIN_COMPACTED_TIMERS = 500
_HOUSEKEEPING_SECONDS = 1.0
"""A poll with at least this interval has no effect on messages once its process has recovered."""
_HOUSEKEEPING_COMMIT_COUNT = 500
_RECOVERY_SECONDS = 10.0


class _Scheduler(Scheduler):
    _compaction_size = _MIN_COMPACTED_TIMERS

    def get_idle_seconds(self) -> float:
        return max(0.0, self._due[0][0] - self.now) if self._due else inf

    def discard_cancelled_timers(self) -> None:
        """Every turn leaves timeouts that are due only minutes later."""
        if len(self._due) > self._compaction_size:
            self._due[:] = [entry for entry in self._due if not entry[-1].cancelled()]
            heapify(self._due)
            self._compaction_size = max(_MIN_COMPACTED_TIMERS, 2 * len(self._due))


class _Process(Process):
    check_connection: Callable[[], Awaitable[None]]

    async def getaddrinfo(self, *arguments: Any, **options: Any) -> Any:
        await self.check_connection()
        return await super().getaddrinfo(*arguments, **options)

    async def sock_connect(self, sock: Any, address: Any) -> None:
        await self.check_connection()
        await super().sock_connect(sock, address)

    def create_task[T](self, coro: Coroutine[Any, Any, T], **options: Any) -> asyncio.Task[T]:
        task = super().create_task(coro, **options)
        task.add_done_callback(self.tasks.pop)
        return task

    def run_in_executor[T, *Ts](self, executor: Any, func: Callable[[*Ts], T], *args: *Ts) -> asyncio.Future[T]:
        return super().run_in_executor(_ImmediateExecutor(self, 1), func, *args)


class _SocketProcess(_Process, SocketProcess):
    pass


class _ImmediateExecutor(InlineExecutor):
    def _draw_delay(self) -> float:
        return 0.0


class _Database(TemporaryDatabase):
    def read(self, work: Any) -> Any:
        if isinstance(loop := asyncio._get_running_loop(), Process) and loop.is_dead:
            raise ProcessKilled
        return super().read(work)


class Host(Runtime):
    catches_up_eagerly = False
    is_traced = False
    clock_check_seconds = 86400.0
    process: _Process

    def __init__(self, directory: Path, start_time: float, *, has_sockets: bool) -> None:
        self.calling_contexts: list[HandlerContext] = []
        """The handler of each step function that is running. Those need real time, unless they await an answer."""
        self._process_type = _SocketProcess if has_sockets else _Process
        self.database = _Database(directory / "replay.db")
        self.scheduler = _Scheduler()
        self._start_time = start_time
        self._rng = Random(0)
        self._processes: list[Process] = []
        self._journals: list[CallJournal] = []
        self._commit_waiters: list[asyncio.Future[None]] = []
        self._housekeeping_waiters: list[asyncio.Future[None]] = []
        self._committed_at = self._spawned_at = 0.0
        self._commit_count = 0

    def spawn_process(self, skip_turn: Callable[[str], Awaitable[None]]) -> None:
        """Replace the present process, which must be dead. `skip_turn(reason)` stops a handler that connects."""

        async def check_connection() -> None:
            if get_scope() is None or not self.calling_contexts:
                await skip_turn("opens a connection outside a step")
                raise ConnectionError("a replay opens a connection only for a step, with run_steps")

        self.end_processes()
        self.process = self._process_type(self.scheduler, "bot", self._rng, _MIN_TIMER_SECONDS)
        self.process.check_connection = check_connection
        self._processes.append(self.process)

    def run(self, seconds: float, until: Callable[[], bool] | None = None) -> None:
        """Advance time by at most `seconds`. It returns early if the process dies, and after each wait for I/O."""
        process = self.process

        def should_stop() -> bool:
            return process.is_dead or (until is not None and until())

        if not isinstance(process, SocketProcess):
            self.scheduler.run(seconds, should_stop)
        elif self._needs_real_time():
            process.poll_io(min(seconds, self.scheduler.get_idle_seconds()))
            self.scheduler.run(0.0, should_stop)
        else:
            self.scheduler.run(seconds, lambda: should_stop() or self._needs_real_time())
        self.scheduler.discard_cancelled_timers()

    def _needs_real_time(self) -> bool:
        return any(context.state.wait_deadline is None for context in self.calling_contexts)

    def notify_commit(self) -> None:
        self._committed_at = self.scheduler.now
        self._commit_count += 1
        if self._commit_count % _HOUSEKEEPING_COMMIT_COUNT == 0:
            self._commit_waiters += self._housekeeping_waiters
            self._housekeeping_waiters.clear()
        while self._commit_waiters:
            if not (waiter := self._commit_waiters.pop()).done():
                waiter.set_result(None)

    def close(self) -> None:
        self.end_processes()
        self.database.disconnect()

    def now(self) -> float:
        return self._start_time + self.scheduler.now

    def read_monotonic(self) -> float:
        return self.scheduler.now

    async def wait_for_next_poll(self, seconds: float) -> None:
        if seconds >= _HOUSEKEEPING_SECONDS and self.scheduler.now - self._spawned_at > _RECOVERY_SECONDS:
            self._housekeeping_waiters.append(waiter := self.process.create_future())
            await waiter
        elif self.scheduler.now - self._committed_at > seconds / 2:
            self._commit_waiters.append(waiter := self.process.create_future())
            await waiter
        await asyncio.sleep(seconds)

    def get_boot_id(self) -> str:
        return "replay"

    def random_bits(self, bit_count: int) -> int:
        return self._rng.getrandbits(bit_count)

    def jitter(self) -> float:
        """The shortest backoff, so that a retry is never later than the recorded one."""
        return 0.0

    def create_executor(self, thread_count: int) -> Executor:
        return _ImmediateExecutor(self.process, 1)

    def create_database(self, url: str) -> Database:
        return self.database

    def create_call_journal(self, backend: Backend, worker_id: str) -> CallJournal:
        self._journals.append(super().create_call_journal(backend, worker_id))
        return self._journals[-1]

    def end_processes(self) -> None:
        while self._journals:
            self._journals.pop().close()
        while self._processes:
            process = self._processes.pop()
            process.is_dead = True
            self.scheduler.drain()
            if isinstance(process, SocketProcess):
                process.close_connections()
            process.unwind()
            process.close()
        self._commit_waiters.clear()
        self._housekeeping_waiters.clear()
        self._committed_at = self._spawned_at = self.scheduler.now
