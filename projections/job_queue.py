"""The job queue: one row for each unfinished message, so that start-up time is independent of history.

Runnable jobs are ordered by their `SortKey`. Both of its parts are the log position of the event that enqueued the job,
except that a scheduled message that was promoted late gets an earlier first part.
"""

from collections.abc import Sequence
from math import inf
from typing import Any
from zlib import crc32

from sqlalchemy import Column, Index, Select, bindparam, case, cast, exists, func, select, tuple_
from sqlalchemy.types import BigInteger, Double, Integer, Text

from ..domain.event_registry import JOB_TYPES
from ..domain.job import RUNNABLE, JobAggregate
from ..domain.outbound.state import Outbound
from ..domain.target import Target
from ..store.changeset import Changeset
from ..store.projection import Rows, define_table
from ..store.schema import events
from ..store.sql import SHARDS, CompiledStatement, Row, RowStruct, SqlSession, build_partial_index

type SortKey = tuple[int, int]

ALL_SHARDS = (1 << SHARDS) - 1
"""A set of shards is a bit mask."""


class JobRow(RowStruct):
    id: str
    queue: str
    partition_key: str
    sort_position: int | None
    """None while the job is scheduled or reserved."""
    position: int
    size: int
    queued_at: float
    due_at: float | None
    owner_worker_id: str | None
    is_low_priority: int
    shard: int
    hooks: str | None = None
    """The hooks that a worker needs for it, separated by spaces. None unless it is ready."""

    @property
    def sort_key(self) -> SortKey:
        return (self.sort_position or 0, self.position)


def compute_shard(target: Target) -> int:
    """Hash the chat id, so that one worker has all of a chat's topics and partitions, and enforces its rate limit."""
    return crc32(target.id.casefold().encode(errors="replace")) % SHARDS


def build_job_row(changeset: Changeset[Any]) -> JobRow | None:
    """Return the message's new row, if `changeset` enqueues it."""
    after: JobAggregate = changeset.after
    if not isinstance(after, JOB_TYPES) or (job := after.job).state == "done":
        return None
    if (event_index := job.enqueued_version - after.version - 1) < -len(changeset.events):
        return None
    placement = after.get_queue_placement()
    position = changeset.positions[event_index]
    is_runnable = job.state in RUNNABLE
    sort_position = (
        None if not is_runnable else position if placement.after_position is None else placement.after_position
    )
    queued_at = placement.due_since or changeset.events[event_index].at
    shard = compute_shard(after.intent.target if isinstance(after, Outbound) else after.envelope.incoming.target)
    return JobRow(
        after.id,
        placement.queue,
        placement.partition,
        sort_position,
        position,
        placement.size,
        queued_at,
        placement.due_at,
        job.owner_worker_id if job.state == "reserved" else None,
        int(placement.is_bulk),
        shard,
        " ".join(after.intent.required_hooks) or None if is_runnable and isinstance(after, Outbound) else None,
    )


def get_due_time(row: JobRow) -> float:
    """Return the time from which the job needs a worker: 0 if it is ready or reserved, `inf` if it awaits an event."""
    if row.sort_position is not None or row.owner_worker_id is not None:
        return 0.0
    return inf if row.due_at is None else row.due_at


class JobQueue:
    table = define_table(
        "sendledger_jobs",
        Column("id", Text, primary_key=True),
        Column("queue", Text, nullable=False),
        Column("partition_key", Text, nullable=False),
        Column("sort_position", BigInteger),
        Column("position", BigInteger, nullable=False),
        Column("size", Integer, nullable=False),
        Column("queued_at", Double, nullable=False),
        Column("due_at", Double),
        Column("owner_worker_id", Text),
        Column("is_low_priority", Integer, nullable=False),
        Column("shard", Integer, nullable=False),
        Column("hooks", Text),
        Index("ready", "queue", "sort_position", "position"),
        Index("partition", "queue", "partition_key", "sort_position", "position"),
        build_partial_index("due", "due_at IS NOT NULL", "queue", "due_at", "position"),
        build_partial_index("owner", "owner_worker_id IS NOT NULL", "queue", "owner_worker_id"),
        build_partial_index("hooks", "hooks IS NOT NULL", "queue", "hooks"),
        sqlite_with_rowid=False,
    )

    def apply(self, rows: Rows, changesets: Sequence[Changeset[Any]]) -> None:
        deleted_ids, new_rows = [], []
        for changeset in changesets:
            before, after = changeset.before, changeset.after
            is_job = isinstance(before, JOB_TYPES) and isinstance(after, JOB_TYPES)
            if before is not None and is_job and before.job.enqueued_version == after.job.enqueued_version:
                continue
            if before is not None:
                deleted_ids.append(after.id)
            if row := build_job_row(changeset):
                new_rows.append(row)
        rows.delete(deleted_ids)
        rows.insert(new_rows)


_jobs = JobQueue.table.c
_sort_key = tuple_(_jobs.sort_position, _jobs.position)
_in_queue = select(JobQueue.table).where(_jobs.queue == bindparam("queue", ""))
_ready = _in_queue.where(_sort_key > tuple_(bindparam("sort_position", 0), bindparam("position", 0)))
_ready = _ready.order_by(_jobs.sort_position, _jobs.position).limit(bindparam("limit", 0))
_in_shards = cast(bindparam("shards", 0), BigInteger).bitwise_rshift(_jobs.shard).bitwise_and(1) == 1
_READY = CompiledStatement(_ready.where(_in_shards))
_up_to_last = _sort_key <= tuple_(bindparam("last_sort_position", 0), bindparam("last_position", 0))
_READY_IN_PARTITION = CompiledStatement(_ready.where(_jobs.partition_key == bindparam("partition", ""), _up_to_last))
_READY_NON_BULK = CompiledStatement(_ready.where(_in_shards, _jobs.is_low_priority == 0))
_QUEUED_SINCE = CompiledStatement(_ready.where(_in_shards, _jobs.queued_at > bindparam("since", 0.0)))
_by_due_time = _in_queue.order_by(_jobs.due_at, _jobs.position).limit(bindparam("limit", 0))
_SCHEDULED = CompiledStatement(_by_due_time.where(_in_shards, _jobs.due_at.is_not(None)))
_RESERVED = CompiledStatement(_in_queue.where(_jobs.owner_worker_id.is_not(None)))
_candidate = JobQueue.table.alias("job").c
_first_due = (
    select(_candidate.id)
    .where(_candidate.queue == bindparam("queue", ""), _candidate.owner_worker_id.is_(None))
    .where(func.coalesce(_candidate.due_at, 0) <= bindparam("now", 0.0))
    .limit(1)
)
_in_same_partition = exists().where(_jobs.queue == _candidate.queue, _jobs.partition_key == _candidate.partition_key)
_at_or_ahead = _in_same_partition.where(_sort_key <= tuple_(_candidate.sort_position, _candidate.position))
_FIRST_DUE = CompiledStatement(_first_due)
_FIRST_UNBLOCKED = CompiledStatement(
    lambda backend: _first_due.where(~_at_or_ahead.where(backend.in_values(_jobs.hooks)))
)
_with_hooks = (_jobs.queue == bindparam("queue", ""), _jobs.hooks.is_not(None))
_NEXT_HOOKS = CompiledStatement(
    select(_jobs.hooks).where(*_with_hooks, _jobs.hooks > bindparam("after", "")).order_by(_jobs.hooks).limit(1)
)
_HOOKS_COUNT = CompiledStatement(select(func.count()).where(*_with_hooks, _jobs.hooks == bindparam("hooks", "")))
_IDS = CompiledStatement(
    select(_jobs.id).where(_jobs.id > bindparam("after", "")).order_by(_jobs.id).limit(bindparam("limit", 0))
)
_RESERVED_QUEUES = CompiledStatement(
    select(_jobs.queue).where(_jobs.queue > "", _jobs.owner_worker_id.is_not(None)).distinct().order_by(_jobs.queue)
)


def _select_due_times() -> Select[Any]:
    """Skips through the index from one queue to the next, so its cost does not depend on the number of jobs."""
    queues = select(func.min(_jobs.queue).label("queue")).cte("queues", recursive=True)
    next_queue = select(func.min(_jobs.queue)).where(_jobs.queue > queues.c.queue).scalar_subquery()
    queues = queues.union_all(select(next_queue).where(queues.c.queue.is_not(None)))

    def select_minimum(column: Any) -> Any:
        return select(func.min(column)).where(_jobs.queue == queues.c.queue, column.is_not(None)).scalar_subquery()

    has_work = select_minimum(_jobs.sort_position).is_not(None) | select_minimum(_jobs.owner_worker_id).is_not(None)
    due_at = case((has_work, 0.0), else_=select_minimum(_jobs.due_at))
    return select(queues.c.queue, due_at).where(queues.c.queue.is_not(None))


def _select_due_times_of_new_jobs() -> Select[Any]:
    """Looks each segment's job up by id in a subquery, which cannot be planned as a scan of the jobs."""
    is_new_job = (_jobs.id == events.c.stream) & (_jobs.position > bindparam("after", 0))
    has_work = _jobs.sort_position.is_not(None) | _jobs.owner_worker_id.is_not(None)
    columns = [_jobs.queue.label("queue"), case((has_work, 0.0), else_=_jobs.due_at).label("due_at")]
    jobs = (
        select(*(select(column).where(is_new_job).scalar_subquery().label(column.name) for column in columns))
        .where(events.c.position > bindparam("after", 0), events.c.position <= bindparam("last", 0))
        .subquery("new_jobs")
    )
    return select(jobs.c.queue, func.min(jobs.c.due_at)).group_by(jobs.c.queue)


_DUE_TIMES = CompiledStatement(lambda _: _select_due_times())
_DUE_TIMES_OF_NEW_JOBS = CompiledStatement(lambda _: _select_due_times_of_new_jobs())


def read_due_times(session: SqlSession) -> dict[str, float]:
    """Return the earliest `get_due_time` of each queue that has jobs."""
    return _decode_due_times(session.run(_DUE_TIMES))


def read_due_times_of_new_jobs(session: SqlSession, after: int, last: int) -> dict[str, float]:
    """Like `read_due_times`, for the jobs that were enqueued after the log position `after`, up to `last`."""
    return _decode_due_times(session.run(_DUE_TIMES_OF_NEW_JOBS, after=after, last=last))


def _decode_due_times(rows: Sequence[Row]) -> dict[str, float]:
    return {queue: inf if due_at is None else due_at for queue, due_at in rows if queue is not None}


def list_queues_with_reserved_jobs(session: SqlSession) -> list[str]:
    return [queue for (queue,) in session.run(_RESERVED_QUEUES)]


def list_ready_jobs(
    session: SqlSession, queue: str, after: SortKey, limit: int, shards: int = ALL_SHARDS
) -> list[JobRow]:
    return _read_page(session, _READY, after, queue=queue, shards=shards, limit=limit)


def list_non_bulk_jobs(
    session: SqlSession, queue: str, after: SortKey, limit: int, shards: int = ALL_SHARDS
) -> list[JobRow]:
    """Return the runnable jobs that are not part of a broadcast."""
    return _read_page(session, _READY_NON_BULK, after, queue=queue, shards=shards, limit=limit)


def list_partition_jobs(
    session: SqlSession, queue: str, partition_key: str, after: SortKey, last: SortKey, limit: int
) -> list[JobRow]:
    bounds = {"last_sort_position": last[0], "last_position": last[1]}
    return _read_page(session, _READY_IN_PARTITION, after, queue=queue, partition=partition_key, limit=limit, **bounds)


def list_first_partition_jobs(session: SqlSession, queue: str, partition_key: str, limit: int) -> list[JobRow]:
    return list_partition_jobs(session, queue, partition_key, (0, 0), (1 << 62, 0), limit)


def find_first_job_queued_since(
    session: SqlSession, queue: str, after: SortKey, since: float, shards: int = ALL_SHARDS
) -> JobRow | None:
    return next(iter(_read_page(session, _QUEUED_SINCE, after, queue=queue, shards=shards, since=since, limit=1)), None)


def list_scheduled_jobs(session: SqlSession, queue: str, limit: int, shards: int = ALL_SHARDS) -> list[JobRow]:
    """Return scheduled jobs in the order of their due times."""
    return _read_jobs(session, _SCHEDULED, queue=queue, shards=shards, limit=limit)


def list_reserved_jobs(session: SqlSession, queue: str) -> list[JobRow]:
    return _read_jobs(session, _RESERVED, queue=queue)


def has_work(session: SqlSession, queue: str, now: float, unavailable_hooks: Sequence[frozenset[str]] = ()) -> bool:
    """Return whether any job is ready or due, apart from those that need `unavailable_hooks` or are behind one."""
    if not unavailable_hooks:
        return bool(session.run(_FIRST_DUE, queue=queue, now=now))
    blockers = sorted((" ".join(sorted(hooks)),) for hooks in unavailable_hooks)
    return bool(session.run_batch(_FIRST_UNBLOCKED, blockers, queue=queue, now=now))


def list_required_hooks(session: SqlSession, queue: str) -> list[frozenset[str]]:
    """Return the distinct hook sets that the queue's ready jobs need, at one index lookup each."""
    hook_sets, hooks = [], ""
    while rows := session.run(_NEXT_HOOKS, queue=queue, after=hooks):
        hook_sets.append(frozenset((hooks := rows[0][0]).split()))
    return hook_sets


def count_jobs_requiring(session: SqlSession, queue: str, hooks: frozenset[str]) -> int:
    return int(session.run(_HOOKS_COUNT, queue=queue, hooks=" ".join(sorted(hooks)))[0][0])


def list_job_ids(session: SqlSession, after: str, limit: int) -> list[str]:
    """Return one page of the ids of all unfinished messages, in id order."""
    return [id for (id,) in session.run(_IDS, after=after, limit=limit)]


def _read_page(session: SqlSession, query: CompiledStatement, after: SortKey, **params: object) -> list[JobRow]:
    return _read_jobs(session, query, sort_position=after[0], position=after[1], **params)


def _read_jobs(session: SqlSession, query: CompiledStatement, **params: object) -> list[JobRow]:
    return [JobRow(*row) for row in session.run(query, **params)]
