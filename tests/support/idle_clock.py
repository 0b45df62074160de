"""A clock for tests whose short timeouts must not expire because the machine is slow."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from selectors import DefaultSelector
from threading import current_thread, main_thread

from sendledger.adapters.qa import QAPlatform
from sendledger.store.runtime import Runtime

TICK_SECONDS = 1e-6
"""Added by each reading, so that timestamps are strictly increasing."""
THREAD_POLL_SECONDS = 0.001
IDLE_SPEED = 2
"""Clock seconds per real idle second. It compensates for the busy time, which would otherwise lengthen each wait."""


class IdleClock:
    """Advances only while the event loop waits for a timer and no executor has unfinished work.

    Computation, commits and stalls of the process therefore take no time, while sockets and databases stay real.
    Do not use it with a subprocess, whose work counts as idle time, or with a thread that blocks until a timeout.
    """

    def __init__(self):
        self._idle_seconds, self._readings, self._futures = 0.0, count(1), []

    def install(self, monkeypatch):
        select = DefaultSelector.select
        monkeypatch.setattr(
            DefaultSelector,
            "select",
            lambda selector, timeout=None: self._wait_for_events(partial(select, selector), timeout),
        )
        # `run_in_executor` is tracked too, because its result reaches the loop after the executor's future is done.
        for owner, name in ((ThreadPoolExecutor, "submit"), (asyncio.BaseEventLoop, "run_in_executor")):
            monkeypatch.setattr(owner, name, self._track_futures(getattr(owner, name)))
        monkeypatch.setattr(Runtime, "read_monotonic", self._create_reader(Runtime().read_monotonic()))
        for name in ("time", "monotonic"):
            monkeypatch.setattr(time, name, self._create_reader(getattr(time, name)()))
        monkeypatch.setitem(QAPlatform.__init__.__kwdefaults__, "now", time.time)

    def _create_reader(self, start):
        return lambda *_: start + self._idle_seconds + next(self._readings) * TICK_SECONDS

    def _track_futures(self, submit):
        def submit_and_track(*args, **kwargs):
            self._futures.append(future := submit(*args, **kwargs))
            return future

        return submit_and_track

    def _wait_for_events(self, select, timeout):
        if current_thread() is not main_thread():  # psycopg uses a selector while it connects.
            return select(timeout)
        self._futures = [future for future in self._futures if not future.done()]
        if (events := select(0)) or timeout == 0:
            return events
        if self._futures:
            return select(THREAD_POLL_SECONDS)
        started_at = time.perf_counter()
        events = select(timeout and timeout / IDLE_SPEED)
        self._idle_seconds += min((time.perf_counter() - started_at) * IDLE_SPEED, timeout or 0)
        return events
