"""Deferred projections: `ReadModels.deferred`, which follow the log from a stored position and not in its commits.

They implement the same interface as the others. Catching up replaces all rows of each stream that has new events, so
`apply` always gets whole streams, with `before` None, and gets a stream again after each change. An aggregate over
streams is therefore a pair: a `Projection` with each stream's contribution, and a `SummaryProjection` that adds it in
`apply` and subtracts the stored one in `subtract_streams`.

Read them through `EventStore.read_deferred`, or call `catch_up` and check the cursor in the reading snapshot.
Erasure deletes their rows in its own transaction, `verify` checks the streams that they have reached, and a rebuild
empties them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Column, Text, bindparam, func, select, update

from ..domain.errors import StoreUnavailable
from . import schema
from .append import find_changed_streams
from .backends import full_text
from .changeset import Changeset
from .database import Database
from .projection import ReadModels, define_table, reproject
from .recorder import get_head_position
from .schema import events
from .segments import count_events
from .sql import CompiledStatement, SqlSession
from .stream_reader import read_streams

MAX_BATCH_EVENTS = 1000
MAX_BATCH_CHARACTERS = 500_000
"""These two bound the time for which a batch holds the write lock."""
MAX_TRACKED_STREAMS = 100_000
"""Bounds the memory of a `CatchUp`. A stream beyond it is applied again for each batch that has one of its events."""

cursor_table = define_table(
    "sendledger_deferred_cursor",
    Column("generation", Text, nullable=False),
    Column("position", BigInteger, nullable=False),
)

_CURSOR = CompiledStatement(select(cursor_table))
_ADVANCE = CompiledStatement(update(cursor_table).values(position=bindparam("last", 0)))
_NEXT_ROWS = CompiledStatement(
    select(events.c.position, events.c.stream, events.c.topic, func.length(events.c.state))
    .where(events.c.position > bindparam("after", 0))
    .order_by(events.c.position)
    .limit(MAX_BATCH_EVENTS)
)


class Cursor(NamedTuple):
    generation: str
    """Changed by each rebuild."""
    position: int
    """Every event up to this position is applied. Later events of the same streams may be too."""


def read_cursor(session: SqlSession) -> Cursor:
    if len(rows := session.run(_CURSOR)) != 1:
        raise StoreUnavailable(f"{cursor_table.name} has {len(rows)} rows, expected 1: run `sendledger rebuild`")
    return Cursor(*rows[0])


def has_reached(session: SqlSession, position: int) -> bool:
    """A PostgreSQL snapshot that precedes a rebuild's swap sees the new tables without any row, not even a cursor."""
    return any(Cursor(*row).position >= position for row in session.run(_CURSOR))


def find_cursor_mismatches(session: SqlSession) -> list[str]:
    try:
        position = read_cursor(session).position
    except StoreUnavailable as error:
        return [str(error)]
    if position <= get_head_position(session):
        return []
    return [f"{cursor_table.name} has the position {position!r}, which is not in the log"]


def list_table_names(models: ReadModels) -> set[str]:
    return {cursor_table.name, full_text.TABLE_NAME, *(projection.table.name for projection in models.deferred)}


def reset_tables(session: SqlSession, models: ReadModels, generation: str) -> None:
    """Create the tables empty, replacing any that exist."""
    for name in sorted(list_table_names(models)):
        session.run_text(f'DROP TABLE IF EXISTS "{name}"')
    for table in (cursor_table, *(projection.table for projection in models.deferred)):
        session.create_table(table)
    session.backend.full_text.create_table(session)
    session.run_once(cursor_table.insert().values(generation=generation, position=0))


class CatchUp:
    """Advances the cursor to the position `target`, in batches.

    Any number of processes may do so at once. A moved ledger accepts it too, since it writes only derived data.
    """

    def __init__(self, database: Database, models: ReadModels, target: int) -> None:
        self._database, self._models, self._target = database, models, target
        self._written_cursor: Cursor | None = None
        self._applied_positions: dict[str, int] = {}
        """The last applied position of each stream that is ahead of `_written_cursor`. Its events up to that position
        are in later batches too, which need not apply it again."""

    def apply_next_batch(self) -> Cursor | None:
        """Return the cursor if it has reached the target. Otherwise apply one batch, and return None."""
        if (cursor := self._database.read(read_cursor)).position >= self._target:
            return cursor
        if cursor != self._written_cursor:
            self._applied_positions.clear()
        # Folding takes most of the time, so it runs outside the write lock.
        last, streams = self._database.read(partial(self._read_batch, cursor.position))
        if self._database.write(partial(self._write_batch, cursor, last, streams)):
            self._written_cursor = cursor._replace(position=last)
            for stream in streams:
                if stream.positions[-1] > last and len(self._applied_positions) < MAX_TRACKED_STREAMS:
                    self._applied_positions[stream.after.id] = stream.positions[-1]
        return None

    def _read_batch(self, after: int, session: SqlSession) -> tuple[int, list[Changeset[Any]]]:
        last, ids, event_count, character_count = self._target, [], 0, 0
        for position, stream, topic_list, length in session.run(_NEXT_ROWS, after=after):
            last = position
            if position == (applied_position := self._applied_positions.get(stream, 0)):
                del self._applied_positions[stream]
            elif position > applied_position:
                ids.append(stream)
                event_count += count_events(topic_list)
                character_count += length
            if event_count >= MAX_BATCH_EVENTS or character_count > MAX_BATCH_CHARACTERS:
                break
        return last, list(read_streams(session, ids))

    def _write_batch(self, cursor: Cursor, last: int, streams: Sequence[Changeset[Any]], session: SqlSession) -> bool:
        """Return False if another process has changed `cursor`."""
        schema.check_versions(session, self._models.version)
        if read_cursor(session) != cursor:
            return False
        # A stream that has changed since it was read may have been erased.
        changed_ids = find_changed_streams(session, [(stream.after.id, stream.after.version) for stream in streams])
        unchanged = [stream for stream in streams if stream.after.id not in changed_ids]
        reproject(session, self._models.deferred_tables, [*unchanged, *read_streams(session, list(changed_ids))])
        session.run(_ADVANCE, last=last)
        return True
