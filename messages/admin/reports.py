"""Builds reports from the rollup: outcomes, failure kinds and delay percentiles, by channel, direction and period."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from typing import Literal, NamedTuple, cast, get_args

from ...domain.delay_histogram import estimate_percentiles
from ...domain.errors import InvalidInput
from ...domain.failure import FailureKind
from ...domain.formatting import format_timestamp
from ...domain.message import Direction
from ...domain.outcomes import MAX_TIME, OUTCOME_DIRECTIONS, floor_to_minute
from ...domain.search_filters import Filters, ReportedOutcome, TimeValue
from ...domain.value import Value
from ...projections.rollup import DAY, HOUR, MINUTE, Counters, iter_buckets
from ...store.sql import SqlSession
from ..validation import check_choice
from .filters import build_query

type Grouping = Literal["channel", "direction", "minute", "hour", "day", "week", "month"]
"""What the rows of a `Report` are grouped by."""

PERIOD_RESOLUTIONS = {"minute": MINUTE, "hour": HOUR, "day": DAY, "week": DAY, "month": DAY}
GROUPINGS = get_args(Grouping.__value__)
PERCENTS = (50, 95, 99)

_NO_OUTCOMES = dict.fromkeys(OUTCOME_DIRECTIONS, 0)


class ReportRow(Value, frozen=True, omit_defaults=False):
    """One group of a `Report`. `start`, `channel` and `direction` are None unless it is grouped by them."""

    start: int | None
    """The start of the period, in Unix seconds."""
    channel: str | None
    direction: Direction | None
    outcomes: dict[ReportedOutcome, int]
    """Has every outcome, including those with a count of 0."""
    failures: dict[FailureKind, int]
    """The `failed` and `unknown` outcomes by failure kind."""
    delay_p50: float | None
    """Seconds from due to posted. None if nothing was sent."""
    delay_p95: float | None
    delay_p99: float | None


class Report(Value, frozen=True, omit_defaults=False):
    """The result of `State.stats`."""

    since: int | None
    """This and `until` are the requested bounds, widened to whole minutes."""
    until: int | None
    by: tuple[Grouping, ...]
    rows: list[ReportRow]
    """One for each group that has an outcome, sorted by the fields in `by`."""
    total: ReportRow


class ReportQuery(NamedTuple):
    since: int | None
    until: int | None
    channel: str | None
    by: tuple[Grouping, ...]
    period: str | None
    channels: frozenset[str] | None = None
    """If set, no other channel is counted."""


def build_report_query(
    since: TimeValue | None, until: TimeValue | None, channel: str | None, by: str | Collection[str]
) -> ReportQuery:
    if not isinstance(by, Collection) or not all(isinstance(name, str) for name in by):
        raise InvalidInput(f"by must be a list of names from {', '.join(GROUPINGS)}, got {by!r}")
    names = tuple(dict.fromkeys(name.strip() for name in (by.split(",") if isinstance(by, str) and by else by)))
    for name in names:
        check_choice("grouping", name, GROUPINGS)
    if len(periods := [name for name in names if name in PERIOD_RESOLUTIONS]) > 1:
        raise InvalidInput(f"by can have only one period, got {', '.join(periods)}")
    filters = build_query(Filters(since=since, until=until, channel=channel))
    if filters.since is not None and filters.until is not None and filters.since > filters.until:
        start, end = (format_timestamp(min(max(at, 0), MAX_TIME)) for at in (filters.since, filters.until))
        raise InvalidInput(f"since ({start}) must not be after until ({end})")
    first = None if filters.since is None else floor_to_minute(filters.since)
    last = None if filters.until is None else floor_to_minute(-(-filters.until // MINUTE) * MINUTE)
    return ReportQuery(first, last, filters.channel, cast(tuple[Grouping, ...], names), next(iter(periods), None))


def count_periods(query: ReportQuery, now: float) -> int:
    """Return the number of whole buckets of the query's resolution from `since` to `until`, by default `now`."""
    until = now if query.until is None else query.until
    return int(until - (query.since or 0)) // PERIOD_RESOLUTIONS[query.period or "day"]


def read_report(query: ReportQuery, session: SqlSession) -> Report:
    groups: defaultdict[tuple[int | None, str | None], Counters] = defaultdict(Counters)
    bounds, total = (query.since or 0, MAX_TIME if query.until is None else query.until), Counters()
    # In one snapshot, a message that is pruned meanwhile is counted once.
    with session.backend.read_snapshot(session):
        for key, counters in iter_buckets(session, *bounds, PERIOD_RESOLUTIONS[query.period or "day"]):
            is_visible = query.channels is None or key.channel in query.channels
            if counters.outcomes and is_visible and query.channel in (None, key.channel):
                start = _get_period_start(key.start, query.period) if query.period else None
                groups[start, key.channel if "channel" in query.by else None].add(counters)
    rows: list[ReportRow] = []
    for (start, channel), counters in groups.items():
        total.add(counters)
        rows += (_build_row(part, start, channel, name) for name, part in _split_directions(counters, query))
    fields = ["start" if name == query.period else name for name in query.by]
    rows.sort(key=lambda row: [getattr(row, name) for name in fields])
    return Report(query.since, query.until, query.by, rows, _build_row(total))


def _get_period_start(at: int, period: str) -> int:
    """Periods are in UTC, and a week starts on Monday."""
    start = at - at % PERIOD_RESOLUTIONS[period]
    if period not in ("week", "month"):
        return start
    date = datetime.fromtimestamp(start, UTC)
    return start - DAY * (date.weekday() if period == "week" else date.day - 1)


def _split_directions(counters: Counters, query: ReportQuery) -> Iterator[tuple[Direction | None, Counters]]:
    if "direction" not in query.by:
        yield None, counters
        return
    for direction in ("inbound", "outbound"):
        outcomes = {
            name: count for name, count in counters.outcomes.items() if OUTCOME_DIRECTIONS.get(name) == direction
        }
        if outcomes:
            details = (counters.failures, counters.delays) if direction == "outbound" else ()
            yield direction, Counters(outcomes, *details)


def _build_row(
    counters: Counters, start: int | None = None, channel: str | None = None, direction: Direction | None = None
) -> ReportRow:
    percentiles = estimate_percentiles(counters.delays, PERCENTS)
    outcomes = cast(dict[ReportedOutcome, int], _NO_OUTCOMES | counters.outcomes)
    failures = cast(dict[FailureKind, int], dict(sorted(counters.failures.items())))
    return ReportRow(start, channel, direction, outcomes, failures, *percentiles)
