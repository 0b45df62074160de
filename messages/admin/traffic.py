"""The time series of the console's charts, read from the rollup."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ...domain.delay_histogram import estimate_percentiles
from ...domain.errors import StoreError
from ...domain.outcomes import floor_to_minute
from ...projections.rollup import DAY, HOUR, MINUTE, Counters, iter_buckets, read_backlog_changes
from ...store import deferred, recorder
from ...store.event_store import EventStore
from ...store.sql import SqlSession
from ..validation import check_choice

FAILURE_OUTCOMES = ("failed", "unknown", "undeliverable")


class TimeRange(NamedTuple):
    label: str
    bucket_count: int
    bucket_seconds: int
    sample_seconds: int
    """The interval at which the backlog is sampled."""


TIME_RANGES = {
    "1h": TimeRange("1 hour", 60, MINUTE, MINUTE),
    "6h": TimeRange("6 hours", 36, 10 * MINUTE, MINUTE),
    "24h": TimeRange("24 hours", 24, HOUR, MINUTE),
    "7d": TimeRange("7 days", 42, 4 * HOUR, HOUR),
    "30d": TimeRange("30 days", 30, DAY, HOUR),
    "90d": TimeRange("90 days", 90, DAY, HOUR),
}


class TimeBucket(NamedTuple):
    start: int
    sent_count: int
    failed_count: int
    """The number of `FAILURE_OUTCOMES`."""
    median_latency: float | None
    p95_latency: float | None
    peak_backlog: int


class Traffic(NamedTuple):
    time_range: TimeRange
    buckets: list[TimeBucket]
    """The last one contains the current time."""
    total: TimeBucket
    unapplied_event_count: int
    """The number of earlier events that the rollup does not include yet."""


def read_traffic(store: EventStore, range_name: str, catch_up_seconds: float) -> Traffic:
    """Unlike a report, this waits neither for a long catch-up nor for a database that cannot be written."""
    check_choice("range", range_name, TIME_RANGES)
    runtime, database = store.runtime, store.database
    head, deadline = database.read(recorder.get_head_position), runtime.read_monotonic() + catch_up_seconds
    catch_up = deferred.CatchUp(database, store.models, head)
    with suppress(StoreError):
        while runtime.read_monotonic() < deadline and not catch_up.apply_next_batch():
            pass
    return database.read(partial(_read_series, TIME_RANGES[range_name], runtime.now(), head))


def _read_series(time_range: TimeRange, now: float, head: int, session: SqlSession) -> Traffic:
    width, until = time_range.bucket_seconds, floor_to_minute(now) + MINUTE
    since = (int(now // width) + 1 - time_range.bucket_count) * width
    groups, total = [Counters() for _ in range(time_range.bucket_count)], Counters()
    resolution = next(seconds for seconds in (DAY, HOUR, MINUTE) if seconds <= width)
    with session.backend.read_snapshot(session):
        position = deferred.read_cursor(session).position
        for key, counters in iter_buckets(session, since, since + len(groups) * width, resolution):
            groups[(key.start - since) // width].add(counters)
        backlog = read_backlog_changes(session, 0, since).total()
        changes = sorted(read_backlog_changes(session, since, until, time_range.sample_seconds).items(), reverse=True)
    buckets = []
    for index, counters in enumerate(groups):
        start, peak = since + index * width, backlog
        while changes and changes[-1][0] < start + width:
            peak = max(peak, backlog := backlog + changes.pop()[1])
        buckets.append(_build_bucket(start, counters, peak))
        total.add(counters)
    peak = max(bucket.peak_backlog for bucket in buckets)
    return Traffic(time_range, buckets, _build_bucket(since, total, peak), max(0, head - position))


def _build_bucket(start: int, counters: Counters, peak_backlog: int) -> TimeBucket:
    failed_count = sum(counters.outcomes.get(name, 0) for name in FAILURE_OUTCOMES)
    median, p95 = estimate_percentiles(counters.delays, (50, 95))
    return TimeBucket(start, counters.outcomes.get("sent", 0), failed_count, median, p95, peak_backlog)
