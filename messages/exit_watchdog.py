"""Ends a process that is still blocked at the deadline of its shutdown after SIGTERM.

Python cannot cancel a thread, a blocked event loop or a task that ignores cancellation, and each prevents the exit.
A program that continues to run normally after its engine has stopped is not affected.
"""

import asyncio
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import FrameType

from ..domain.errors import StoreError
from ..replay.redacted_logging import flush_repeat_counts, log
from ..replay.shutdown import Phase, Shutdown

POLL_SECONDS = 0.1
BLOCKED_POLL_COUNT = 5
"""The number of consecutive polls that must find the process blocked."""
FINAL_POLL_COUNT = 20
"""The number of polls for which the watchdog outlives both the deadline and the engine."""
EXIT_TIMEOUT_SECONDS = 0.4


class ExitWatchdog:
    def __init__(self, shutdown: Shutdown, hand_over_handlers: Callable[[], None]) -> None:
        """Observe SIGTERM if the program handles it. `hand_over_handlers` must not need the event loop."""
        self._shutdown = shutdown
        self._hand_over_handlers = hand_over_handlers
        self._loop = asyncio.get_running_loop()
        self._is_signalled = self._is_engine_stopped = False
        self._sentinel: asyncio.Task[object] | None = None
        """A task that never finishes. `asyncio.run` cancels it once the program's main task has ended."""
        self._program_handler = signal.getsignal(signal.SIGTERM)
        if callable(self._program_handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._on_signal)

    def on_engine_stopped(self) -> None:
        self._is_engine_stopped = True
        flush_repeat_counts()
        if signal.getsignal(signal.SIGTERM) == self._on_signal:
            signal.signal(signal.SIGTERM, self._program_handler)

    def _on_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if not (self._is_signalled or self._is_engine_stopped):
            self._is_signalled = True
            self._call_on_loop(self._begin_shutdown, self._loop.time())
            threading.Thread(target=self._watch_process, name="sendledger exit watchdog", daemon=True).start()
        assert callable(self._program_handler)
        self._program_handler(signal_number, frame)

    def _begin_shutdown(self, signalled_at: float) -> None:
        self._sentinel = asyncio.create_task(asyncio.Event().wait())
        self._shutdown.begin(signalled_at)

    def _watch_process(self) -> None:
        time.sleep(self._shutdown.get_timeout(Phase.ENGINE))
        blocked_count = final_count = 0
        while final_count < FINAL_POLL_COUNT or blocked_count:
            self._call_on_loop((loop_responded := threading.Event()).set)
            time.sleep(POLL_SECONDS)
            is_blocked = self._is_exiting() if self._is_engine_stopped else not loop_responded.is_set()
            blocked_count = blocked_count + 1 if is_blocked else 0
            final_count += self._is_engine_stopped
            if blocked_count == BLOCKED_POLL_COUNT:
                self._exit_process()
        if self._sentinel is not None:
            self._call_on_loop(self._sentinel.cancel)

    def _is_exiting(self) -> bool:
        """Return whether `asyncio.run` or the interpreter is waiting for the remaining tasks or threads."""
        if not self._loop.is_closed():
            return self._sentinel is not None and self._sentinel.cancelled()
        try:
            # An executor rejects work from the moment that the interpreter starts to join its threads.
            with ThreadPoolExecutor() as executor:
                executor.submit(int)
        except RuntimeError:
            return True
        return False

    def _exit_process(self) -> None:
        def prepare_exit() -> None:
            cause = "a task or a thread ignores cancellation" if self._is_engine_stopped else "the loop is blocked"
            flush_repeat_counts()
            log.warning("exiting at the shutdown's deadline, because %s", cause)
            if not self._is_engine_stopped:
                with suppress(StoreError):
                    self._hand_over_handlers()
            for stream in (sys.stdout, sys.stderr):
                stream.flush()

        try:
            # In a thread of its own, since the database or an output stream can block too.
            (thread := threading.Thread(target=prepare_exit, daemon=True)).start()
            thread.join(EXIT_TIMEOUT_SECONDS)
        finally:
            os._exit(0 if self._is_engine_stopped else 1)

    def _call_on_loop[*Arguments](self, callback: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(callback, *arguments)
