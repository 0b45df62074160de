"""Message counts by status, so that counting reads one row instead of the message index."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, cast

from sqlalchemy import BigInteger, Column, Table, bindparam, func, select, union_all

from ..domain.event_registry import JOB_TYPES, Unreadable
from ..domain.search_filters import ListedStatus
from ..domain.tombstone import Tombstone
from ..store.backends.base import Backend
from ..store.changeset import Changeset
from ..store.projection import Keys, Rows, SummaryProjection, define_table
from ..store.sql import CompiledStatement, Position, SqlSession, cached_statement
from .message_index import KNOWN_STATUSES, UNREADABLE, MessageIndex, get_listed_status

_COUNTED_TYPES = (*JOB_TYPES, Tombstone)
_messages = MessageIndex.table.c


class StatusCounts(SummaryProjection):
    """One row, with a column for each status."""

    table = define_table(
        "sendledger_counts",
        Column("singleton_id", Position, primary_key=True, autoincrement=False),
        *(Column(status, BigInteger, nullable=False) for status in KNOWN_STATUSES),
    )
    source = MessageIndex.table

    def apply(self, rows: Rows, changesets: Sequence[Changeset[Any]]) -> None:
        deltas = dict.fromkeys(KNOWN_STATUSES, 0)
        for changeset in changesets:
            before, after = changeset.before, changeset.after
            if isinstance(after, _COUNTED_TYPES):
                deltas[get_listed_status(after)] += 1
                if before is not None:
                    deltas[get_listed_status(before)] -= 1
            elif isinstance(after, Unreadable):
                deltas[UNREADABLE] += 1
        _add_deltas(rows, deltas)

    def subtract_streams(self, rows: Rows, source: Rows, keys: Keys) -> None:
        status_index = source.table.c.keys().index("status")
        removed = Counter(row[status_index] for row in source.select(keys))
        _add_deltas(rows, {status: -removed[status] for status in KNOWN_STATUSES})

    def find_mismatches(self, session: SqlSession) -> Collection[str]:
        # One statement, so that both sides come from one snapshot.
        actual = select(_messages.status, func.count()).group_by(_messages.status)
        stored: list[Any] = [
            select(bindparam(None, status), -self.table.c[status]).where(_is_singleton) for status in KNOWN_STATUSES
        ]
        excess: Counter[str] = Counter()
        for status, count in session.run_once(union_all(actual, *stored)):
            excess[status] -= count
        return [f"the count of {status} messages is off by {count:+}" for status, count in excess.items() if count]


_is_singleton = StatusCounts.table.c.singleton_id == 1


def _add_deltas(rows: Rows, deltas: dict[ListedStatus, int]) -> None:
    if any(deltas.values()):
        rows.session.run(_build_increment(rows.table), singleton_id=1, **cast(dict[str, int], deltas))


@cached_statement
def _build_increment(backend: Backend, table: Table) -> Any:
    upsert = backend.build_upsert(table)
    sums = {status: table.c[status] + upsert.excluded[status] for status in KNOWN_STATUSES}
    return upsert.on_conflict_do_update(index_elements=["singleton_id"], set_=sums)


_COUNTS = CompiledStatement(select(*(StatusCounts.table.c[status] for status in KNOWN_STATUSES)).where(_is_singleton))


def read_counts(session: SqlSession) -> dict[ListedStatus, int]:
    """Return the number of messages in each status that has any."""
    counts = (pair for row in session.run(_COUNTS) for pair in zip(KNOWN_STATUSES, row, strict=True))
    return {status: count for status, count in counts if count}
