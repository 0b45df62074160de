"""Finds one queue's jobs, in order, and delivers them to partitions.

The dispatcher has seen every ready row up to its cursor: each is in its partition's buffer, or that partition will
fetch it. While local commits follow one another without a gap in the log, their states go straight to the partitions
and the table is never read. When another process may have changed the queue, it scans the table from the cursor.

Broadcast jobs may open only some of the partitions. While the cursor waits at one of them, a lookahead cursor finds the
other jobs. Their partitions fetch everything up to them, so each conversation keeps its order.

Rows of shards that other workers hold are skipped.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from math import inf

from ...domain.errors import StoreError
from ...domain.job import FINALIZER_PARTITION_PREFIX, JobAggregate
from ...projections import job_queue
from ...projections.job_queue import JobRow, SortKey
from ...store import recorder
from ...store.append import LeaseLost
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Lease
from ...store.sql import SHARDS, SqlSession
from ..cluster.queue_monitor import QueueCommit, QueueMonitor
from ..cluster.shard_assignment import ShardAssignment
from ..redacted_logging import log
from ..retry import STORE_RETRY_SECONDS
from ..tasks import TaskSupervisor
from .loader import JobLoader
from .partitions import NO_LIMIT, DrainLimit, Partition, PartitionPool, RunJob
from .scheduler import promote_due_jobs

MAX_PARTITIONS = 5000
MAX_BROADCAST_PARTITIONS = 2000
"""With this many partitions open, a broadcast job opens no more."""
SCAN_PAGE_SIZE = 1000
EMPTY_SCAN_DELAY_SECONDS = 0.01
"""Every commit by another worker is a gap, and most hold nothing for this one."""

type ListJobs = Callable[[SqlSession, str, SortKey, int, int], list[JobRow]]


class Dispatcher:
    def __init__(
        self, store: AsyncEventStore, monitor: QueueMonitor, assignment: ShardAssignment, run_job: RunJob
    ) -> None:
        self._monitor = monitor
        self._store = store
        self._assignment = assignment
        self._now = store.runtime.now
        self._loader = JobLoader(store)
        self._wakeup = asyncio.Event()
        """Set when a partition closes, a commit is missed or a shard is added."""
        self.partitions = PartitionPool(store, self._loader, assignment, run_job, self._wakeup.set)
        self._new_leases: list[Lease] = []
        """Added to the assignment between scans."""
        self._cursor: SortKey = (0, 0)
        self._lookahead_cursor: SortKey = (0, 0)
        self._last_prefetched_key: SortKey = (0, 0)
        """The last row that a partition may have processed before the cursor reached it."""
        self._seen_position = 0
        """The log position up to which no commit has been missed."""
        self._next_due_at = inf
        self._needs_scan = asyncio.Event()
        self._missed_commits: deque[QueueCommit] = deque(maxlen=8)
        self._needs_lookahead = False
        self._is_stopping = False
        self._needs_scan.set()
        self._tasks = TaskSupervisor()
        self._tasks.keep_running(f"{assignment.queue} dispatcher", self._run_scan_loop)
        monitor.subscribe(assignment.queue, self._on_commit)

    async def stop(self, grace: float, limit: DrainLimit = NO_LIMIT) -> None:
        """Let calls in flight and hooks finish, for up to `grace` seconds."""
        self._is_stopping = True
        self._tasks.cancel()
        try:
            await self.partitions.drain(None, grace, limit)
        finally:
            self._monitor.unsubscribe(self._assignment.queue, self._on_commit)
            await self._tasks.wait()

    def add_shards(self, leases: Sequence[Lease]) -> None:
        self._new_leases += leases
        self._request_scan()

    async def remove_shards(self, lease_names: Collection[str], grace: float, limit: DrainLimit = NO_LIMIT) -> None:
        """Stop the work under these leases, as `stop` does under all."""
        self._new_leases = [lease for lease in self._new_leases if lease.name not in lease_names]
        self._assignment.remove(lease_names)
        await self.partitions.drain(lease_names, grace, limit)

    def try_open_partition(self, name: str, shard: int) -> Partition | None:
        """Open a partition for a job that is not recorded yet, if this worker owns it and knows of no job in it."""
        if self._needs_scan.is_set() or self._is_stopping or shard not in self._assignment.leases:
            return None
        if name in self.partitions or len(self.partitions) >= MAX_PARTITIONS:
            return None
        return self.partitions.open(name, shard)

    def _request_scan(self) -> None:
        self._needs_lookahead = True
        self._wakeup.set()
        self._needs_scan.set()

    def _on_commit(self, commit: QueueCommit) -> None:
        if self._is_stopping:
            # The hooks of calls that finish during a shutdown still run.
            for row, state in commit.jobs:
                if row.partition_key.startswith(FINALIZER_PARTITION_PREFIX):
                    self._deliver(row, state)
        elif self._needs_scan.is_set() or not self._deliver_commit(commit):
            self._missed_commits.append(commit)
            self._request_scan()

    def _deliver_commit(self, commit: QueueCommit) -> bool:
        """Deliver a commit's jobs from memory. Returns False if the table has to be scanned instead."""
        if commit.base > self._seen_position or self._now() >= self._next_due_at:
            return False
        for row, state in commit.jobs:
            if row.shard not in self._assignment.leases:
                continue
            if row.due_at is not None and row.due_at < self._next_due_at:
                return False
            if row.sort_position is not None and row.sort_key > self._cursor and not self._deliver(row, state):
                return False
        self._seen_position = max(self._seen_position, commit.head)
        return True

    def _deliver(self, row: JobRow, state: JobAggregate | None) -> bool:
        """Put a row in its partition. Returns False if that would open one partition too many."""
        if row.shard not in self._assignment.leases:
            return True
        if not self._has_capacity(row):
            return False
        self.partitions.put(row, None if row.sort_key <= self._last_prefetched_key else state)
        self._cursor = row.sort_key
        return True

    def _has_capacity(self, row: JobRow) -> bool:
        limit = min(MAX_BROADCAST_PARTITIONS, MAX_PARTITIONS) if row.is_low_priority else MAX_PARTITIONS
        return row.partition_key in self.partitions or len(self.partitions) < limit

    async def _run_scan_loop(self) -> None:
        while True:
            await self._wait_until_due(self._needs_scan)
            if self._now() >= self._next_due_at:
                self._needs_scan.set()
            try:
                while self._needs_scan.is_set():
                    await self._scan_page()
            except StoreError as error:
                if not isinstance(error, LeaseLost):
                    log.error("%s: cannot read the job queue: %s", self._assignment.queue, error)
                await asyncio.sleep(STORE_RETRY_SECONDS)

    async def _wait_until_due(self, event: asyncio.Event) -> None:
        """Wait for `event`, or for the next scheduled job. That wait is short, because the wall clock may step."""
        max_seconds = self._store.runtime.clock_check_seconds
        timeout = None if self._next_due_at == inf else min(max_seconds, self._next_due_at - self._now() + 0.001)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await event.wait()

    async def _wait_for_capacity(self, row: JobRow) -> None:
        while not self._has_capacity(row):
            self._wakeup.clear()
            await self._wakeup.wait()

    async def _scan_page(self) -> None:
        if self._new_leases:
            # The new shards' rows may be anywhere, so the table is scanned again from its start.
            self._assignment.add(self._new_leases)
            self._new_leases, self._last_prefetched_key = [], max(self._last_prefetched_key, self._cursor)
            self._cursor = self._lookahead_cursor = (0, 0)
        if (page := await self._read_page(job_queue.list_ready_jobs, self._cursor)) is None:
            return
        head_position, rows = page
        self._needs_lookahead = True
        for row in rows:
            while not self._deliver(row, None):
                if not row.is_low_priority:
                    await self._wait_for_capacity(row)
                elif not await self._look_ahead():
                    return
        has_other_owners = len(self._assignment.leases) < SHARDS
        if len(rows) < SCAN_PAGE_SIZE:
            self._seen_position = max(self._seen_position, head_position)
            if has_other_owners:
                # Otherwise each scan would skip over the other workers' whole backlog again.
                self._cursor = max(self._cursor, (head_position, head_position))
            missed = (commit for commit in self._missed_commits if commit.head > self._seen_position)
            if not self._new_leases and all(map(self._deliver_commit, missed)):
                self._needs_scan.clear()
            self._missed_commits.clear()
        if not rows and has_other_owners:
            await asyncio.sleep(EMPTY_SCAN_DELAY_SECONDS)

    async def _read_page(self, list_jobs: ListJobs, after: SortKey) -> tuple[int, list[JobRow]] | None:
        """Return the log's head position and a page of rows, or None if due jobs had to be promoted first."""
        queue, shards = self._assignment.queue, self._assignment.shard_mask

        def read(session: SqlSession) -> tuple[int, list[JobRow], list[JobRow]]:
            head_position = recorder.get_head_position(session)
            scheduled = job_queue.list_scheduled_jobs(session, queue, 1, shards)
            return head_position, scheduled, list_jobs(session, queue, after, SCAN_PAGE_SIZE, shards)

        head_position, scheduled, rows = await self._store.read(read)
        self._next_due_at = next((row.due_at for row in scheduled if row.due_at is not None), inf)
        if self._now() < self._next_due_at:
            return head_position, rows
        self._lookahead_cursor = self._cursor
        await promote_due_jobs(self._store, self._loader, self._assignment, self._cursor)
        return None

    async def _look_ahead(self) -> bool:
        """Make one step while a broadcast job waits for a partition. Returns False if the current page is outdated."""
        if self._new_leases:
            return False
        if not self._needs_lookahead and self._now() < self._next_due_at:
            self._wakeup.clear()
            await self._wait_until_due(self._wakeup)
            return True
        self._needs_lookahead = False
        page = await self._read_page(job_queue.list_non_bulk_jobs, max(self._cursor, self._lookahead_cursor))
        if page is None:
            return False
        head_position, rows = page
        for row in rows:
            await self._wait_for_capacity(row)
            if row.shard in self._assignment.leases:
                self.partitions.prioritize_up_to(row)
                self._lookahead_cursor, self._last_prefetched_key = (
                    row.sort_key,
                    max(self._last_prefetched_key, row.sort_key),
                )
        if len(rows) < SCAN_PAGE_SIZE:
            self._lookahead_cursor = max(self._lookahead_cursor, (head_position, head_position))
        else:
            self._needs_lookahead = True
        return True
