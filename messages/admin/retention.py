"""The `retention` setting: one worker prunes messages as they expire.

It follows the log with a cursor, and considers a message whenever one of its events expires. So it reads each event
once, however many tombstones and kept messages precede the cursor.
"""

import asyncio
from collections.abc import Collection, Sequence
from functools import partial
from itertools import takewhile

from ...domain.errors import StoreError
from ...replay.cluster.lease_manager import LeasedService
from ...replay.redacted_logging import log
from ...replay.tasks import TaskSupervisor
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Lease
from ...store.maintenance.log_scan import read_event_times
from .erasure import Eraser
from .erasure_policy import PrunePolicy

NAME = "retention"
INTERVAL_SECONDS = 60.0
BATCH_EVENTS = 250
"""About 50 messages, which bounds the time for which a transaction holds the write lock."""
MIN_PAUSE_SECONDS = 0.02


class RetentionService(LeasedService):
    shutdown_order = 0

    def __init__(self, store: AsyncEventStore, retention_seconds: float) -> None:
        super().__init__(NAME, [NAME])
        self._store = store
        self._retention_seconds = retention_seconds
        self._eraser = Eraser(store.sync_store, "pruned", NAME, False, False)
        self._position = 0
        """Stored with the lease. An outdated value only makes the next owner read some events again."""
        self._tasks = TaskSupervisor()

    async def on_acquire(self, leases: Sequence[Lease], lease_states: Sequence[str]) -> None:
        self._position = int(lease_states[0]) if lease_states else 0
        self._tasks.keep_running(NAME, self._run_loop)

    async def on_release(self, lease_names: Collection[str]) -> None:
        await self._tasks.stop()

    def export_state(self) -> str:
        return str(self._position)

    async def _run_loop(self) -> None:
        while True:
            try:
                await self._prune_expired()
            except StoreError as error:
                log.error("cannot prune expired messages: %s", error)
            await asyncio.sleep(INTERVAL_SECONDS)

    async def _prune_expired(self) -> None:
        store, runtime = self._store, self._store.runtime
        cutoff, event_count = runtime.now() - self._retention_seconds, BATCH_EVENTS
        while event_count == BATCH_EVENTS:
            started_at = runtime.read_monotonic()
            events = await store.read(partial(read_event_times, after=self._position, limit=BATCH_EVENTS))
            expired = list(takewhile(lambda event: event.at < cutoff, events))
            if event_count := len(expired):
                ids = list({event.stream for event in expired})
                await store.run_admin_work(partial(self._eraser.prune_related, ids, PrunePolicy(cutoff, ())))
                self._position = expired[-1].position
                # Other writers get the lock for at least half of the time.
                await asyncio.sleep(max(MIN_PAUSE_SECONDS, runtime.read_monotonic() - started_at))
        await store.run_admin_work(partial(self._eraser.prune_channel_streams, cutoff))
