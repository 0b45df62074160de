"""The dependencies that a simulation replaces: clocks, randomness, threads, the database and the call journal."""

import asyncio
import os
import time
from collections.abc import Awaitable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from random import Random

from ..domain.clock import ClockReading
from .backends.base import Backend
from .call_journal.writer import CallJournal
from .database import Database

# Not the global generator, which a host program may seed the same way in two processes.
_RANDOM = Random()
os.register_at_fork(after_in_child=_RANDOM.seed)


class Runtime:
    catches_up_eagerly = True
    """Whether workers and rebuilds update the deferred projections. Queries always do."""
    is_traced = True
    """False on virtual time, where random span ids would make the stored events differ between runs."""
    clock_check_seconds = 1.0
    """The longest wait for a wall-clock time before the clock is read again, because it may have stepped."""
    _first_offset: float | None = None

    def now(self) -> float:
        return time.time()

    def read_monotonic(self) -> float:
        """Return seconds on a monotonic clock that includes suspended time, where the system has one."""
        return time.clock_gettime(_MONOTONIC_CLOCK_ID)

    def read_clock(self) -> ClockReading:
        wall, monotonic = self.now(), self.read_monotonic()
        if self._first_offset is None:
            self._first_offset = wall - monotonic
        return ClockReading(wall, monotonic, self.get_boot_id(), wall - monotonic - self._first_offset)

    def get_boot_id(self) -> str:
        return _read_boot_id()

    def wait_for_next_poll(self, seconds: float) -> Awaitable[None]:
        """Wait between two polls of the database. A runtime that sees every commit may wait longer, for the next."""
        return asyncio.sleep(seconds)

    def random_bits(self, bit_count: int) -> int:
        return _RANDOM.getrandbits(bit_count)

    def jitter(self) -> float:
        return self.random_bits(32) / (1 << 32)

    def create_rebuild_id(self) -> str:
        """Return a table name suffix that no other rebuild of the database has."""
        return f"{self.random_bits(32):08x}"

    def create_executor(self, thread_count: int) -> Executor:
        return ThreadPoolExecutor(thread_count, thread_name_prefix="sendledger")

    def create_database(self, url: str) -> Database:
        return Database(url)

    def create_call_journal(self, backend: Backend, worker_id: str) -> CallJournal:
        return CallJournal(backend, worker_id)


_MONOTONIC_CLOCK_ID: int = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


@cache
def _read_boot_id() -> str:
    """Processes of one boot share the monotonic clock. Without a boot id, each uses only its own readings."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return f"{_RANDOM.getrandbits(32):08x}"
