"""Event loops on one virtual clock.

Each `Process` is an event loop that models one operating-system process. One `Scheduler` runs the callbacks of all of
them in time order, on one thread, so a run is deterministic and a process can be frozen or killed between any two
callbacks. Blocking calls run inline after a random virtual delay.
"""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from functools import partial
from heapq import heappop, heappush
from itertools import count
from random import Random
from typing import Any

MAX_STEPS_PER_INSTANT = 200_000

type AnyFuture[T] = Future[T] | asyncio.Future[T]


class ProcessKilled(BaseException):
    """Unwinds the blocking call that a process was making when it was killed."""


class Scheduler:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Process, asyncio.Handle]] = []
        self._sequence = count()

    def add(self, when: float, process: Process, handle: asyncio.Handle) -> None:
        heappush(self._due, (when, next(self._sequence), process, handle))

    def drain(self) -> None:
        """Move every scheduled callback to its process's backlog, without advancing the clock."""
        while self._due:
            _, _, process, handle = heappop(self._due)
            process.backlog.append(handle)

    def run(self, seconds: float, until: Callable[[], bool] = bool) -> None:
        end, due, outer_loop, step_count = self.now + seconds, self._due, asyncio._get_running_loop(), 0
        try:
            while due and due[0][0] <= end:
                when, _, process, handle = heappop(due)
                if handle.cancelled():
                    continue
                if process.is_dead or process.is_frozen:
                    process.backlog.append(handle)
                    continue
                step_count = 0 if when > self.now else step_count + 1
                assert step_count < MAX_STEPS_PER_INSTANT, f"{process.name} ran {step_count} callbacks at one instant"
                self.now = max(self.now, when)
                asyncio._set_running_loop(process)
                handle._run()
                if until():
                    return
            self.now = max(self.now, end)
        finally:
            asyncio._set_running_loop(outer_loop)


class Process(asyncio.BaseEventLoop):
    """No timer is shorter than `min_timer_delay`, as on a loaded host. That makes the engine's polling cheap."""

    def __init__(self, scheduler: Scheduler, name: str, rng: Random, min_timer_delay: float = 0.0) -> None:
        super().__init__()
        self.name = name
        self.rng = rng
        self.is_dead = self.is_killed = self.is_frozen = False
        self.backlog: list[asyncio.Handle] = []
        self.errors: list[BaseException] = []
        """The exceptions that its callbacks raised."""
        self.tasks: dict[asyncio.Task[Any], None] = {}
        """Kept alive, so that the garbage collector runs no `finally` block of a dead process."""
        self._scheduler = scheduler
        self._min_timer_delay = min_timer_delay

    def resume(self) -> None:
        self.is_frozen = False
        backlog, self.backlog = self.backlog, []
        for handle in backlog:
            self._enqueue(0.0, handle)

    def unwind(self) -> None:
        """Cancel its tasks after the run has been checked. This affects neither the database nor a platform."""
        self.is_dead, outer_loop = True, asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        for _ in range(100):
            if not (running := [task for task in self.tasks if not task.done()]):
                break
            for task in running:
                task.cancel()
            backlog, self.backlog = self.backlog, []
            for handle in backlog:
                if not handle.cancelled():
                    handle._run()
        asyncio._set_running_loop(outer_loop)

    def time(self) -> float:
        return self._scheduler.now

    def schedule(
        self, seconds: float, callback: Callable[..., object], *args: Any, context: Any = None
    ) -> asyncio.Handle:
        return self._enqueue(seconds, asyncio.Handle(callback, args, self, context))

    def _enqueue(self, seconds: float, handle: asyncio.Handle) -> asyncio.Handle:
        # A dead process keeps its callbacks for `unwind`, because the scheduler may never run again.
        if self.is_dead:
            self.backlog.append(handle)
        else:
            self._scheduler.add(self._scheduler.now + seconds, self, handle)
        return handle

    def call_soon[*Ts](self, callback: Callable[[*Ts], object], *args: *Ts, context: Any = None) -> asyncio.Handle:
        return self.schedule(0.0, callback, *args, context=context)

    call_soon_threadsafe = call_soon

    def call_at[*Ts](
        self, when: float, callback: Callable[[*Ts], object], *args: *Ts, context: Any = None
    ) -> asyncio.TimerHandle:
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        self._scheduler.add(max(when, self._scheduler.now + self._min_timer_delay), self, handle)
        return handle

    def create_task[T](self, coro: Coroutine[Any, Any, T], **options: Any) -> asyncio.Task[T]:
        task = super().create_task(coro, **options)
        self.tasks[task] = None
        return task

    def run_in_executor[T, *Ts](self, executor: Any, func: Callable[[*Ts], T], *args: *Ts) -> asyncio.Future[T]:
        future = self.create_future()
        (executor if isinstance(executor, InlineExecutor) else InlineExecutor(self, 2)).start(future, func, args)
        return future

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if "handle" in context and not self.is_dead:
            self.errors.append(context["exception"])


class InlineExecutor(Executor):
    """Runs blocking calls inline after a delay. One thread completes them in order, and several in any order."""

    def __init__(self, process: Process, thread_count: int) -> None:
        self._process = process
        self._is_serial = thread_count == 1
        self._free_at = 0.0

    def submit[T](self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self.start(future, partial(fn, **kwargs), args)
        return future

    def start[T](self, future: AnyFuture[T], work: Callable[..., T], args: tuple[Any, ...]) -> None:
        now, delay = self._process.time(), self._draw_delay()
        if self._is_serial:
            delay += max(0.0, self._free_at - now)
            self._free_at = now + delay
        self._process.schedule(delay, self._run_work, future, work, args)

    def _draw_delay(self) -> float:
        """Return a delay that is usually under 1 ms, and at most about 20 ms."""
        return 0.0001 + 0.02 * self._process.rng.random() ** 8

    def _run_work[T](self, future: AnyFuture[T], work: Callable[..., T], args: tuple[Any, ...]) -> None:
        if self._process.is_dead:
            return
        outcome: tuple[Callable[[Any], None], object]
        try:
            outcome = future.set_result, work(*args)
        except Exception as error:
            outcome = future.set_exception, error
        delay = 0.0 if self._is_serial else self._draw_delay()
        self._process.schedule(delay, lambda: future.done() or outcome[0](outcome[1]))
