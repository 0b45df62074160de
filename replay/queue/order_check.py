"""The check that both fast paths make between their commit and the work that it starts."""

from functools import partial

from ...domain.errors import StoreError
from ...domain.job import JobAggregate
from ...projections import job_queue
from ...store.async_event_store import AsyncEventStore
from ...store.sql import SqlSession
lazy from .partitions import Partition


async def is_first_in_partition(store: AsyncEventStore, partition: Partition, state: JobAggregate) -> bool:
    """Return whether no job precedes that of `state`. The database is read only if the dispatcher is behind."""
    if partition.buffer:
        return partition.buffer[0].row.id == state.id
    try:
        return await store.read(partial(_is_first_job, state, partition.shard, store.runtime.now()))
    except StoreError:
        return False


def _is_first_job(state: JobAggregate, shard: int, now: float, session: SqlSession) -> bool:
    placement = state.get_queue_placement()
    # The dispatcher admits no job while a scheduled one is overdue, since its promotion can sort that one ahead.
    if any((row.due_at or 0) <= now for row in job_queue.list_scheduled_jobs(session, placement.queue, 1, 1 << shard)):
        return False
    rows = job_queue.list_first_partition_jobs(session, placement.queue, placement.partition, 1)
    return [row.id for row in rows] == [state.id]
