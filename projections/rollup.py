"""The deferred projections behind reports: each message's facts, and their sums by channel and time bucket.

A bucket is one row, with its counters as JSON, so the number of rows that a report reads is independent of traffic.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import BigInteger, Column, LargeBinary, Text, bindparam, delete, select

from ..domain.errors import StoreUnavailable
from ..domain.outcomes import ReportFacts, derive_report_facts
from ..domain.tombstone import Tombstone
from ..store.changeset import Changeset
from ..store.hash_chain import BEFORE_FIRST_POSITION
from ..store.projection import Keys, Rows, SummaryProjection, define_table, get_first_position, list_keys
from ..store.sql import CompiledStatement, Position, Row, SqlSession, cached_statement

MINUTE, HOUR, DAY = RESOLUTIONS = (60, 3600, 86_400)
PAGE_SIZE = 5000

_pack = msgspec.msgpack.encode
_FACTS_DECODER = msgspec.msgpack.Decoder(ReportFacts)
_NAMED_COUNTS_DECODER = msgspec.json.Decoder(dict[str, int])
_HISTOGRAM_DECODER = msgspec.json.Decoder(dict[int, int])


class BucketKey(NamedTuple):
    resolution: int
    start: int
    channel: str


@dataclass(slots=True)
class Counters:
    """No mapping has a count of 0, so equal counters have equal rows."""

    outcomes: dict[str, int] = field(default_factory=dict)
    failures: dict[str, int] = field(default_factory=dict)
    delays: dict[int, int] = field(default_factory=dict)
    """See `domain.delay_histogram`."""
    backlog_change: int = 0

    def add(self, other: Counters) -> None:
        _add_counts(self.outcomes, other.outcomes)
        _add_counts(self.failures, other.failures)
        _add_counts(self.delays, other.delays)
        self.backlog_change += other.backlog_change


def _add_counts[K](target: dict[K, int], counts: Mapping[K, int]) -> None:
    if not target:
        target |= counts
        return
    for key, count in counts.items():
        if total := target.get(key, 0) + count:
            target[key] = total
        else:
            target.pop(key, None)


def get_facts(stream: Changeset[Any]) -> ReportFacts | None:
    if isinstance(stream.after, Tombstone):
        return stream.after.erasure.report_facts
    return derive_report_facts(stream.after, stream.events)


class MessageFacts:
    table = define_table(
        "sendledger_report_facts",
        Column("position", Position, primary_key=True, autoincrement=False),
        # A `ReportFacts` as MessagePack, which is half the size of its JSON.
        Column("facts", LargeBinary, nullable=False),
    )

    def apply(self, rows: Rows, changesets: Sequence[Changeset[Any]]) -> None:
        rows.insert(
            [(get_first_position(stream), _pack(facts)) for stream in changesets if (facts := get_facts(stream))]
        )


class Rollup(SummaryProjection):
    """It must follow `MessageFacts` in `ReadModels.deferred`, since it adds the rows that that has inserted."""

    table = define_table(
        "sendledger_rollup",
        Column("resolution", BigInteger, primary_key=True, autoincrement=False),
        Column("start", BigInteger, primary_key=True, autoincrement=False),
        Column("channel", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("outcomes", "failures", "delays")),
        Column("backlog_change", BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    source = MessageFacts.table

    def apply(self, rows: Rows, changesets: Sequence[Changeset[Any]]) -> None:
        fact_rows = Rows(rows.session, self.source).select(list_keys(self.source, changesets))
        _add_to_buckets(rows, _sum_facts(fact_rows, 1))

    def subtract_streams(self, rows: Rows, source: Rows, keys: Keys) -> None:
        _add_to_buckets(rows, _sum_facts(source.select(keys), -1))

    def find_mismatches(self, session: SqlSession) -> Collection[str]:
        try:
            with session.backend.read_snapshot(session):
                expected = _sum_facts(_iter_fact_rows(session), 1)
                stored = dict(map(_decode_bucket, session.run_once(select(self.table))))
        except StoreUnavailable as error:
            return [str(error)]
        return [
            f"the {key.resolution}-second report bucket at {key.start} of the channel {key.channel!r} is incorrect"
            for key in expected.keys() | stored.keys()
            if expected.get(key, Counters()) != stored.get(key, Counters())
        ]


_facts, _buckets = MessageFacts.table.c, Rollup.table.c
_has_resolution = _buckets.resolution == bindparam("resolution", 0)
_in_range = (_has_resolution, _buckets.start >= bindparam("since", 0), _buckets.start < bindparam("until", 0))
_FACTS_PAGE = CompiledStatement(
    select(MessageFacts.table).where(_facts.position > bindparam("after", 0)).order_by(_facts.position).limit(PAGE_SIZE)
)
_BUCKETS_IN_RANGE = CompiledStatement(select(Rollup.table).where(*_in_range))
_BACKLOG_CHANGES = CompiledStatement(
    select(_buckets.start, _buckets.backlog_change).where(*_in_range, _buckets.backlog_change != 0)
)
_build_bucket_statement = cached_statement(
    lambda backend, build: build(Rollup.table).where(_has_resolution, backend.in_values(_buckets.start))
)


def iter_buckets(
    session: SqlSession, since: int, until: int, max_resolution: int = DAY
) -> Iterator[tuple[BucketKey, Counters]]:
    """Yield the fewest buckets that cover the whole minutes from `since` to `until`, exclusive."""
    for resolution, start, end in _split_range(since, until, max_resolution):
        yield from map(_decode_bucket, session.run(_BUCKETS_IN_RANGE, resolution=resolution, since=start, until=end))


def read_backlog_changes(session: SqlSession, since: int, until: int, max_resolution: int = DAY) -> Counter[int]:
    """Return the change of all channels' backlog by bucket start, for the buckets of `iter_buckets`."""
    changes = Counter[int]()
    for resolution, start, end in _split_range(since, until, max_resolution):
        for bucket_start, change in session.run(_BACKLOG_CHANGES, resolution=resolution, since=start, until=end):
            changes[bucket_start] += change
    return changes


def _split_range(since: int, until: int, resolution: int) -> Iterator[tuple[int, int, int]]:
    """Yield a resolution, a start and an end for each part: `resolution` in the middle, and finer ones at the ends."""
    if since >= until:
        return
    first, last = -(-since // resolution) * resolution, until // resolution * resolution
    finer_resolution = HOUR if resolution == DAY else MINUTE
    if first >= last:
        yield from _split_range(since, until, finer_resolution)
        return
    yield from _split_range(since, first, finer_resolution)
    yield resolution, first, last
    yield from _split_range(last, until, finer_resolution)


def _iter_fact_rows(session: SqlSession) -> Iterator[Row]:
    after = BEFORE_FIRST_POSITION
    while page := session.run(_FACTS_PAGE, after=after):
        yield from page
        after = page[-1][0]


def _sum_facts(fact_rows: Iterable[Row], sign: int) -> dict[BucketKey, Counters]:
    sums: defaultdict[BucketKey, Counters] = defaultdict(Counters)
    for _, data in fact_rows:
        facts = _decode(_FACTS_DECODER, data)
        for minute, change in facts.backlog_changes:
            sums[BucketKey(MINUTE, minute, facts.channel)].backlog_change += sign * change
        for fact in facts.outcomes:
            failures = {} if fact.failure_kind is None else {fact.failure_kind: sign}
            delays = {} if fact.delay_bin is None else {fact.delay_bin: sign}
            sums[BucketKey(MINUTE, fact.minute, facts.channel)].add(Counters({fact.outcome: sign}, failures, delays))
    for key, counters in list(sums.items()):
        for resolution in (HOUR, DAY):
            sums[BucketKey(resolution, key.start // resolution * resolution, key.channel)].add(counters)
    return sums


def _add_to_buckets(rows: Rows, deltas: Mapping[BucketKey, Counters]) -> None:
    """The caller holds the write lock, so a bucket can be read, deleted and inserted again."""
    buckets: defaultdict[BucketKey, Counters] = defaultdict(Counters, deltas)
    for resolution in RESOLUTIONS:
        starts = sorted({(key.start,) for key in deltas if key.resolution == resolution})
        stored_rows = rows.session.run_batch(_build_bucket_statement(select), starts, resolution=resolution)
        rows.session.run_batch(_build_bucket_statement(delete), starts, resolution=resolution)
        for key, counters in map(_decode_bucket, stored_rows):
            buckets[key].add(counters)
    rows.insert([_encode_bucket(key, counters) for key, counters in buckets.items() if counters != Counters()])


def _encode_bucket(key: BucketKey, counters: Counters) -> Row:
    return (*key, *map(_encode, (counters.outcomes, counters.failures, counters.delays)), counters.backlog_change)


def _decode_bucket(row: Row) -> tuple[BucketKey, Counters]:
    resolution, start, channel, outcomes, failures, delays, backlog_change = row
    counts = _decode(_NAMED_COUNTS_DECODER, outcomes), _decode(_NAMED_COUNTS_DECODER, failures)
    return BucketKey(resolution, start, channel), Counters(*counts, _decode(_HISTOGRAM_DECODER, delays), backlog_change)


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _decode[T](decoder: msgspec.json.Decoder[T] | msgspec.msgpack.Decoder[T], data: Any) -> T:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, TypeError) as error:
        raise StoreUnavailable(f"a row of the report tables is corrupt ({error}): run `sendledger rebuild`") from None
