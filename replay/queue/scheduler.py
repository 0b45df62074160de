"""Moves scheduled jobs into their partitions: messages that are due, and handlers whose questions have timed out."""

import asyncio

from ...domain.event import Event
from ...domain.inbound.questions import expire_questions
from ...domain.inbound.state import Inbound
from ...domain.job import JobAggregate
from ...domain.outbound.events import BecameDue
from ...projections import job_queue
from ...projections.job_queue import JobRow, SortKey
from ...store import recorder
from ...store.append import VersionConflict
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Changeset
from ...store.sql import SqlSession
from ..cluster.shard_assignment import ShardAssignment
from .loader import JobLoader

PAGE_SIZE = 200


async def promote_due_jobs(
    store: AsyncEventStore, loader: JobLoader, assignment: ShardAssignment, cursor: SortKey
) -> None:
    """Promote one page of due jobs, each sorted before every job that was accepted after its due time.

    The dispatcher admits no job while one is overdue, so all the jobs to overtake are after `cursor`.
    """
    now, shards, leases = store.runtime.now(), assignment.shard_mask, dict(assignment.leases)
    due_jobs = await store.read(lambda session: _list_due_jobs(session, assignment.queue, shards, cursor, now))
    states = await loader.load([row for row, _ in due_jobs])
    appends = [
        store.append(Changeset(state, _decide_on_due(state, now, after_position), leases[row.shard]))
        for state, (row, after_position) in zip(states, due_jobs, strict=True)
        if state is not None
    ]
    for error in await asyncio.gather(*appends, return_exceptions=True):
        if error is not None and not isinstance(error, VersionConflict):
            raise error


def _decide_on_due(state: JobAggregate, now: float, after_position: int | None) -> list[Event]:
    return expire_questions(state, now) if isinstance(state, Inbound) else [BecameDue(now, after_position)]


def _list_due_jobs(
    session: SqlSession, queue: str, shards: int, cursor: SortKey, now: float
) -> list[tuple[JobRow, int | None]]:
    due_jobs: list[tuple[JobRow, int | None]] = []
    overtaken: JobRow | None = None
    # A job that is committed between this read and the promotion must also be overtaken.
    head_position = recorder.get_head_position(session)
    for row in job_queue.list_scheduled_jobs(session, queue, PAGE_SIZE, shards):
        if row.due_at is None or row.due_at > now:
            break
        # Due times ascend, so each search continues from the previous result.
        if not due_jobs or (overtaken is not None and overtaken.queued_at <= row.due_at):
            after = cursor if overtaken is None else overtaken.sort_key
            overtaken = job_queue.find_first_job_queued_since(session, queue, after, row.due_at, shards)
        due_jobs.append((row, max(cursor[0], head_position if overtaken is None else overtaken.sort_key[0] - 1)))
    return due_jobs
