"""The deferred projection behind the `outcome` filters: every outcome that a message has had, and when."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Column, Double, Index, Text, bindparam, or_, select

from ..domain.event_registry import JOB_TYPES, fold
from ..domain.outcomes import OUTCOME_DIRECTIONS, list_new_outcomes
from ..store.changeset import Changeset
from ..store.projection import Rows, define_table
from ..store.sql import CompiledStatement, SqlSession

OUTCOMES = tuple(OUTCOME_DIRECTIONS)
MAX_SORTED_MATCHES = 5000
"""A period with more outcomes is scanned in the order of positions instead."""


class OutcomeIndex:
    table = define_table(
        "sendledger_outcome_index",
        Column("position", BigInteger, primary_key=True, autoincrement=False),
        Column("outcome", Text, primary_key=True),
        Column("at", Double, primary_key=True),
        Index("at", "outcome", "at", "position"),
        sqlite_with_rowid=False,
    )

    def apply(self, rows: Rows, changesets: Sequence[Changeset[Any]]) -> None:
        rows.insert(
            [
                (changeset.positions[0], outcome, at)
                for changeset in changesets
                for outcome, at in set(iter_outcomes(changeset))
            ]
        )


def iter_outcomes(stream: Changeset[Any]) -> Iterator[tuple[str, float]]:
    """Yield each outcome of a whole stream, with its time."""
    if not isinstance(stream.after, JOB_TYPES):
        return
    state: Any = fold(stream.after.id, None, stream.events[:1], 1)
    for event in stream.events[1:]:
        for outcome in list_new_outcomes(state, state := state.apply(event)):
            yield outcome, event.at


class OutcomeCriteria(NamedTuple):
    outcomes: Sequence[str]
    since: float
    until: float

    def matches(self, outcome: str, at: float) -> bool:
        return outcome in self.outcomes and self.since <= at < self.until


class OutcomeFilter:
    def __init__(self, session: SqlSession, criteria: OutcomeCriteria) -> None:
        columns, outcomes = OutcomeIndex.table.c, criteria.outcomes
        period = (columns.at >= criteria.since, columns.at < criteria.until)
        by_time = select(columns.position).where(columns.outcome.in_([bindparam(None, name) for name in outcomes]))
        rows = session.run_once(by_time.where(*period).limit(MAX_SORTED_MATCHES + 1))
        self._positions = {position for (position,) in rows} if len(rows) <= MAX_SORTED_MATCHES else None
        # The concatenation keeps the planner from using the index on the time.
        has_outcome = or_(*(columns.outcome + "" == name for name in outcomes))
        self._by_position = select(columns.position).where(has_outcome, *period)
        self._session = session

    def list_positions(self, first: int, last: int, descending: bool, limit: int) -> tuple[list[int], int | None]:
        if self._positions is None:
            column = OutcomeIndex.table.c.position
            ordered = self._by_position.where(column.between(first, last)).order_by(
                column.desc() if descending else column
            )
            page = [position for (position,) in self._session.run_once(ordered.limit(limit))]
        else:
            page = sorted((match for match in self._positions if first <= match <= last), reverse=descending)[:limit]
        return page, page[-1] if len(page) == limit else None

    def filter_positions(self, positions: Sequence[int]) -> set[int]:
        if self._positions is not None:
            return self._positions.intersection(positions)
        column = OutcomeIndex.table.c.position
        statement = CompiledStatement(self._by_position.where(self._session.backend.in_values(column)))
        return {position for (position,) in self._session.run_batch(statement, [(item,) for item in positions])}
