"""Timeouts that rarely expire. They share one timer, and each costs about a tenth of an event loop timer."""

import asyncio
from collections.abc import Callable
from contextvars import Context

RESOLUTION_SECONDS = 0.01
"""The maximum delay of an expiry, which limits how often all deadlines are scanned."""
NEGLIGIBLE_SECONDS = 1e-6


class TimeoutSet[K]:
    def __init__(self, on_timeout: Callable[[K], object]) -> None:
        self._on_timeout = on_timeout
        self._loop = asyncio.get_running_loop()
        self._deadlines: dict[K, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_deadline = float("inf")

    def __len__(self) -> int:
        return len(self._deadlines)

    def add(self, key: K, seconds: float) -> None:
        deadline = self._deadlines[key] = self._loop.time() + seconds
        if deadline < self._timer_deadline - RESOLUTION_SECONDS:
            self._set_timer(deadline)

    def discard(self, key: K) -> bool:
        """Remove the timeout of `key`. Return False if it has already expired."""
        return self._deadlines.pop(key, None) is not None

    def _set_timer(self, when: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        # A new context, or the callbacks of all keys would see the variables of the task that set the timer.
        self._timer, self._timer_deadline = self._loop.call_at(when, self._on_timer, context=Context()), when

    def _on_timer(self) -> None:
        now = self._loop.time()
        self._timer, self._timer_deadline = None, float("inf")
        expired = [key for key, deadline in self._deadlines.items() if deadline <= now + NEGLIGIBLE_SECONDS]
        for key in expired:
            del self._deadlines[key]
        if self._deadlines and (earliest := min(self._deadlines.values())) < float("inf"):
            self._set_timer(max(earliest, now + RESOLUTION_SECONDS))
        for key in expired:
            self._on_timeout(key)


class SharedTimeout:
    """`asyncio.timeout` on a shared timer. With 500 conversations, that saves 3% or more of the CPU time per send."""

    __slots__ = ("_cancelling", "_task", "_timeouts")

    def __init__(self, timeouts: TimeoutSet[SharedTimeout], seconds: float) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._timeouts, self._task, self._cancelling = timeouts, task, task.cancelling()
        timeouts.add(self, seconds)

    def expire(self) -> None:
        self._task.cancel()

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if (
            not self._timeouts.discard(self)
            and self._task.uncancel() <= self._cancelling
            and error_type is asyncio.CancelledError
        ):
            raise TimeoutError
