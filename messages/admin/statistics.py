"""The backlog and the recent activity, for health checks and metrics. No cost depends on the size of the history."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from sqlalchemy import bindparam, func, select

from ...domain.delay_histogram import estimate_percentiles
from ...domain.job import FINALIZER_PARTITION_PREFIX
from ...domain.outbound.state import Outbound, get_send_queue
from ...projections.job_queue import JobQueue, read_due_times
from ...projections.message_index import MessageIndex
from ...projections.rollup import get_facts
from ...projections.search import MAX_POSITION
from ...store import outbox, outbox_reader, stream_reader
from ...store.schema import events, head_position
from ...store.segments import split_topics
from ...store.sql import CompiledStatement, SqlSession

RECENT_EVENT_COUNT = 5000

_jobs, _messages = JobQueue.table.c, MessageIndex.table.c
_in_queue = _jobs.queue == bindparam("queue", "")
_is_send = (func.substr(_jobs.partition_key, 1, 1) != FINALIZER_PARTITION_PREFIX, _jobs.partition_key != _jobs.id)
_READY_JOBS = CompiledStatement(
    lambda _: select(func.count(), func.min(_jobs.queued_at)).where(
        _in_queue, _jobs.sort_position.is_not(None), *_is_send
    )
)
_DUE_SCHEDULED_JOBS = CompiledStatement(
    lambda _: select(func.count(), func.min(_jobs.due_at)).where(_in_queue, _jobs.due_at <= bindparam("now", 0.0))
)
_NEWEST_EVENTS = CompiledStatement(
    lambda _: (
        select(events.c.stream, events.c.position)
        .where(events.c.position > head_position - bindparam("limit", 0))
        .order_by(events.c.position)
    )
)
_EVENT_COUNTS = CompiledStatement(
    lambda _: (
        select(_messages.channel, events.c.topic, func.count())
        .join_from(events, MessageIndex.table, _messages.id == events.c.stream)
        .where(events.c.position > bindparam("after", 0), events.c.position <= bindparam("last", 0))
        .group_by(_messages.channel, events.c.topic)
    )
)


class Backlog(NamedTuple):
    """A channel's messages that are due and have no outcome."""

    size: int = 0
    oldest_wait_seconds: float = 0.0


def read_backlogs(session: SqlSession, channels: Sequence[str], now: float) -> dict[str, Backlog]:
    """Count ready jobs, due jobs that no scheduler has promoted, and due rows in the outbox."""
    backlogs = dict.fromkeys(channels, Backlog())

    def add_messages(channel: str, count: int, due_at: float | None) -> None:
        if channel in backlogs and due_at is not None:
            size, oldest_wait = backlogs[channel]
            backlogs[channel] = Backlog(size + count, max(oldest_wait, now - due_at))

    # In one snapshot, a row that moves from the outbox into the log is counted once.
    with session.backend.read_snapshot(session):
        nonempty_queues = read_due_times(session)
        for channel in (name for name in channels if get_send_queue(name) in nonempty_queues):
            add_messages(channel, *session.run(_READY_JOBS, queue=get_send_queue(channel))[0])
            add_messages(channel, *session.run(_DUE_SCHEDULED_JOBS, queue=get_send_queue(channel), now=now)[0])
        for stream in outbox_reader.read_streams(session, 0, MAX_POSITION) if outbox.has_messages(session) else ():
            state = stream.after
            if isinstance(state, Outbound) and state.status == "pending" and (state.intent.send_at or 0) <= now:
                add_messages(state.intent.channel, 1, max(state.accepted_at, state.intent.send_at or 0))
    return backlogs


def count_events(session: SqlSession, after: int, last: int) -> dict[tuple[str, str], int]:
    counts = Counter[tuple[str, str]]()
    for channel, topic_list, row_count in session.run(_EVENT_COUNTS, after=after, last=last):
        for topic in split_topics(topic_list):
            counts[channel, topic] += row_count
    return counts


class RecentDelays:
    """Reads the log and not the rollup, so that a scrape never writes, and never waits for a catch-up."""

    def __init__(self) -> None:
        self._delay_bins: dict[tuple[str, int], list[int]] = {}
        """By stream and last position, so that a call folds only the streams that changed since the previous one.

        Concurrent calls run in different threads, so it is replaced and never mutated.
        """

    def read_percentiles(self, session: SqlSession, percents: Sequence[int]) -> list[float | None]:
        positions = {row[0]: row[1] for row in session.run(_NEWEST_EVENTS, limit=RECENT_EVENT_COUNT)}
        cached = self._delay_bins
        current = {key: cached[key] for key in positions.items() if key in cached}
        changed_ids = [id for id, position in positions.items() if (id, position) not in current]
        for stream in stream_reader.read_streams(session, changed_ids):
            outcomes = facts.outcomes if isinstance(stream.after, Outbound) and (facts := get_facts(stream)) else ()
            bins = [outcome.delay_bin for outcome in outcomes if outcome.delay_bin is not None]
            current[stream.after.id, stream.positions[-1]] = bins
        self._delay_bins = current
        return estimate_percentiles(Counter(chain.from_iterable(current.values())), percents)
