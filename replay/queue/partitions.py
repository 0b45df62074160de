"""Runs each partition's jobs one at a time, in order, with a bounded number of them in memory.

A partition is a task and a buffer, and exists only while it has jobs. When the buffers of all partitions are full, a
partition only notes the sort key of the last job that it had no room for, and later fetches up to it from the table.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple

from ...domain.actions import FINAL
from ...domain.errors import MessageErased, StoreError
from ...domain.job import FINALIZER_PARTITION_PREFIX, JobAggregate, is_same_job
from ...projections import job_queue
from ...projections.job_queue import JobRow, SortKey
from ...store.append import LeaseLost
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Lease
from ..cluster.shard_assignment import ShardAssignment
from ..redacted_logging import log
from ..retry import STORE_RETRY_SECONDS
from ..tasks import ABORT_MESSAGE, log_task_error
from .job_context import JobContext
from .loader import JobLoader

BUFFER_BYTES = 24 << 20
JOB_OVERHEAD_BYTES = 1500
"""What a buffered job takes in memory besides its text."""
PAGE_SIZE = 32
PAGE_BYTES = 64 << 10

type RunJob = Callable[[Any, JobContext], Awaitable[object]]
"""Processes a message until its job state changes, or the context is stopping."""
type DrainLimit = AbstractAsyncContextManager[None]
"""Ends its block at a deadline."""
NO_LIMIT: DrainLimit = nullcontext()


class BufferedJob(NamedTuple):
    row: JobRow
    state: JobAggregate | None
    """None until it is loaded."""


class Partition(JobContext):
    __slots__ = (
        "buffer",
        "last_buffered_key",
        "last_unbuffered_key",
        "lease_name",
        "name",
        "processed_job_state",
        "shard",
    )

    def __init__(self, name: str, shard: int, lease: Lease) -> None:
        super().__init__(lease)
        self.name = name
        self.shard = shard
        self.lease_name = lease.name
        self.buffer: deque[BufferedJob] = deque()
        self.last_buffered_key: SortKey = (0, 0)
        self.last_unbuffered_key: SortKey = (0, 0)
        self.processed_job_state: JobAggregate | None = None
        """The buffered state of a job that was processed before the dispatcher delivered it."""

    @property
    def has_unbuffered_jobs(self) -> bool:
        return self.last_unbuffered_key > self.last_buffered_key

    def update_head(self, buffered: JobAggregate, latest: JobAggregate) -> None:
        """Replace the state `buffered` at the head of the buffer. That saves a version conflict and a reload."""
        if not is_same_job(latest, buffered):
            self.processed_job_state = buffered
        elif self.buffer and self.buffer[0].state is buffered:
            self.buffer[0] = BufferedJob(self.buffer[0].row, latest)


class PartitionPool:
    def __init__(
        self,
        store: AsyncEventStore,
        loader: JobLoader,
        assignment: ShardAssignment,
        run_job: RunJob,
        on_close: Callable[[], None],
    ) -> None:
        """`on_close` is called whenever a partition has ended."""
        self._store = store
        self._loader = loader
        self._assignment = assignment
        self._run_job = run_job
        self._on_close = on_close
        self._partitions: dict[str, Partition] = {}
        self._buffered_bytes = 0

    def __len__(self) -> int:
        return len(self._partitions)

    def __contains__(self, name: str) -> bool:
        return name in self._partitions

    def open(self, name: str, shard: int) -> Partition:
        """Add an empty partition. The caller must `start` it."""
        partition = self._partitions[name] = Partition(name, shard, self._assignment.leases[shard])
        return partition

    def start(self, partition: Partition, run_first: Callable[[], Awaitable[None]] | None = None) -> Partition:
        """Start the partition's task. `run_first` begins at once, so that it appends in its caller's order."""
        work = self._run_partition(partition, run_first)
        # A new context, or the hooks of every later job would see the variables of the task that opened the partition.
        partition.task = asyncio.create_task(work, context=Context(), eager_start=run_first is not None)
        return partition

    def put(self, row: JobRow, state: JobAggregate | None) -> None:
        partition = self._partitions.get(row.partition_key)
        if partition is None:
            self._buffer(partition := self.start(self.open(row.partition_key, row.shard)), row, state)
        elif row.sort_key <= partition.last_buffered_key:
            if all(row.sort_key != job.row.sort_key for job in partition.buffer):
                self._buffer(partition, row, state)
        elif partition.has_unbuffered_jobs or self._buffered_bytes > BUFFER_BYTES:
            partition.last_unbuffered_key = max(partition.last_unbuffered_key, row.sort_key)
        else:
            self._buffer(partition, row, state)
        if not row.is_low_priority:
            partition.inherit_priority(FINAL)
        if partition.job_added is not None:
            partition.job_added.set()

    def prioritize_up_to(self, row: JobRow) -> None:
        """Make the row's partition fetch every job up to it, and process them at its priority."""
        partition = self._partitions.get(row.partition_key) or self.start(self.open(row.partition_key, row.shard))
        partition.last_unbuffered_key = max(partition.last_unbuffered_key, row.sort_key)
        partition.inherit_priority(FINAL)

    def get_busy_lease_names(self) -> set[str]:
        return {partition.lease_name for partition in self._partitions.values() if partition.is_uninterruptible}

    async def drain(self, lease_names: Collection[str] | None, grace: float, limit: DrainLimit) -> None:
        """End the partitions under these leases, or all. Calls and hooks get `grace` seconds, within `limit`."""

        def list_partitions() -> list[Partition]:
            partitions = self._partitions.values()
            return [partition for partition in partitions if lease_names is None or partition.lease_name in lease_names]

        def list_running_tasks() -> list[asyncio.Task[None]]:
            return [partition.task for partition in list_partitions() if not partition.task.done()]

        for partition in list_partitions():
            partition.task.add_done_callback(partial(self._close, partition))
            if not partition.name.startswith(FINALIZER_PARTITION_PREFIX):
                partition.is_stopping = True
                if not partition.is_uninterruptible:
                    partition.task.cancel()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(grace), limit:
                    while running := list_running_tasks():
                        await asyncio.wait(running)
        finally:
            # A commit that completes while these tasks end can open another finalizer partition.
            while running := list_running_tasks():
                for partition in list_partitions():
                    # A hook that suppresses the cancellation must not continue with the next job.
                    partition.is_stopping = True
                    partition.task.cancel(ABORT_MESSAGE)
                await asyncio.wait(running)

    def _buffer(self, partition: Partition, row: JobRow, state: JobAggregate | None) -> None:
        partition.buffer.append(BufferedJob(row, state))
        partition.last_buffered_key = max(partition.last_buffered_key, row.sort_key)
        self._buffered_bytes += row.size + JOB_OVERHEAD_BYTES

    async def _run_partition(self, partition: Partition, run_first: Callable[[], Awaitable[None]] | None) -> None:
        while (run_first or partition.buffer or partition.has_unbuffered_jobs) and not partition.is_stopping:
            try:
                step, run_first = run_first() if run_first else self._run_head(partition), None
                await step
            except LeaseLost:
                break
            except Exception as error:
                if isinstance(error, StoreError):
                    log.error("%s: waiting for the database: %s", self._assignment.queue, error)
                else:
                    log_task_error(self._assignment.queue, error)
                if partition.buffer:
                    partition.buffer[0] = BufferedJob(partition.buffer[0].row, None)
                await asyncio.sleep(STORE_RETRY_SECONDS)
        self._close(partition)

    async def _run_head(self, partition: Partition) -> None:
        if not partition.buffer:
            await self._fetch_page(partition)
            return
        row, state = partition.buffer[0]
        if state is None:
            await self._load_page(partition)
            return
        if state is not partition.processed_job_state:
            with suppress(MessageErased):
                await self._run_job(state, partition)
        partition.buffer.popleft()
        self._buffered_bytes -= row.size + JOB_OVERHEAD_BYTES

    async def _fetch_page(self, partition: Partition) -> None:
        queue, after, last = self._assignment.queue, partition.last_buffered_key, partition.last_unbuffered_key
        limit = PAGE_SIZE if self._buffered_bytes < BUFFER_BYTES else PAGE_SIZE // 8
        rows = await self._store.read(
            lambda session: job_queue.list_partition_jobs(session, queue, partition.name, after, last, limit)
        )
        for row in rows:
            self._buffer(partition, row, None)
        if len(rows) < limit:
            partition.last_buffered_key = max(partition.last_buffered_key, last)

    async def _load_page(self, partition: Partition) -> None:
        """Load the states of the first jobs in the buffer, and drop those whose job state has changed."""
        rows: list[JobRow] = []
        size = 0
        for row, state in partition.buffer:
            if state is not None or size > PAGE_BYTES or len(rows) == PAGE_SIZE:
                break
            rows.append(row)
            size += row.size
        states = await self._loader.load(rows)
        for row, state in reversed([(partition.buffer.popleft().row, state) for state in states]):
            if state is None:
                self._buffered_bytes -= row.size + JOB_OVERHEAD_BYTES
            else:
                partition.buffer.appendleft(BufferedJob(row, state))

    def _close(self, partition: Partition, _: object = None) -> None:
        if self._partitions.get(partition.name) is partition:
            del self._partitions[partition.name]
            if partition.buffer:
                self._buffered_bytes -= sum(job.row.size + JOB_OVERHEAD_BYTES for job in partition.buffer)
            self._on_close()
