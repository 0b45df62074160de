"""Real I/O for the steps that a replay calls. While one of them runs, the virtual clock follows the real one."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from time import monotonic
from typing import Any

from ..simulation.loop import Process


class SocketProcess(Process, asyncio.SelectorEventLoop):
    """Its sockets and subprocesses, and the callbacks from other threads, are served only by `poll_io`."""

    _ready: Any
    _selector: Any
    _transports: Any

    def __init__(self, *arguments: Any) -> None:
        self._owner_thread_id = get_ident()
        super().__init__(*arguments)

    def call_soon_threadsafe[*Ts](
        self, callback: Callable[[*Ts], object], *args: *Ts, context: Any = None
    ) -> asyncio.Handle:
        if get_ident() == self._owner_thread_id:
            return self.call_soon(callback, *args, context=context)
        return asyncio.BaseEventLoop.call_soon_threadsafe(self, callback, *args, context=context)

    def poll_io(self, timeout: float) -> None:
        """Wait up to `timeout` real seconds for I/O, advance the clock by the wait, and schedule the callbacks."""
        started_at = monotonic()
        events = self._selector.select(0 if self._ready else timeout)
        self._scheduler.now += min(timeout, monotonic() - started_at)
        self._process_events(events)  # type: ignore[attr-defined]
        while self._ready:
            self._enqueue(0.0, self._ready.popleft())

    def close_connections(self) -> None:
        """A client at a module's top level outlives this loop, and must find its pooled connections closed."""
        for transport in list(self._transports.values()):
            with suppress(AttributeError):  # A read pipe cannot be aborted.
                transport.abort()
        self.create_task(asyncio.sleep(0))  # `unwind` runs callbacks only while a task is left.
