"""Reads staged rows as the streams that they will become, without writing.

A staged stream's provisional position is the log's head plus its index among the staged streams. That is the
position that it gets if the log receives nothing else first, so paging continues across its move into the log.
Rows that reuse a stream id come last, because only decoding them tells whether they become a stream.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from sqlalchemy import bindparam, exists, func, select

from . import outbox, recorder, stream_reader
from .append import find_changed_streams
from .changeset import Changeset
from .schema import events, staged
from .sql import CompiledStatement, Row, SqlSession

MAX_NUMBER = 1 << 62

_number, _earlier = staged.c.number, staged.alias("earlier")
_is_new_stream = ~exists().where(events.c.stream == staged.c.stream) & ~exists().where(
    _earlier.c.stream == staged.c.stream, _earlier.c.number < _number
)
_is_first_use = outbox.is_message_row & _is_new_stream
_sizes = select(_number, func.length(staged.c.state)).limit(outbox.PAGE_ROWS)
# One bound each: without statistics, PostgreSQL expects few rows between two bounds, and sorts all of them.
_ascending = _sizes.where(_number >= bindparam("bound", 0)).order_by(_number)
_descending = _sizes.where(_number <= bindparam("bound", 0)).order_by(_number.desc())
_FIRST_USES = CompiledStatement(_ascending.where(_is_first_use))
_FIRST_USES_DESCENDING = CompiledStatement(_descending.where(_is_first_use))
_REUSES = CompiledStatement(_ascending.where(outbox.is_message_row, ~_is_new_stream))
_FIRST_USE_COUNT = CompiledStatement(
    select(func.count()).select_from(staged).where(_is_first_use, _number <= bindparam("high", 0))
)
_NUMBER_AT_INDEX = CompiledStatement(
    select(_number).where(_is_first_use).order_by(_number).limit(1).offset(bindparam("row_index", 0))
)


def read_streams(session: SqlSession, first: int, last: int, *, descending: bool = False) -> Iterator[Changeset[Any]]:
    """Yield the staged streams with provisional positions from `first` to `last`. Requires a read snapshot."""
    base = recorder.get_head_position(session) + 1
    start, stop = max(first - base, 0), last - base + 1
    if start >= stop:
        return
    if descending:
        first_use_count = _count_first_uses(session)
        conflicts = _read_conflicts(session, base, start, stop) if stop > first_use_count else ()
        yield from reversed(list(conflicts))
        indexes, query = range(min(stop, first_use_count) - 1, start - 1, -1), _FIRST_USES_DESCENDING
    else:
        indexes, query = range(start, stop), _FIRST_USES
    for (number,) in session.run(_NUMBER_AT_INDEX, row_index=indexes[0]) if indexes else ():
        rows = (row for page in _iter_pages(session, query, number) for row in page)
        for index, row in zip(indexes, rows, strict=False):
            yield _set_position(outbox.build_first_use_stream(row), base + index)
    if not descending:
        yield from _read_conflicts(session, base, start, stop)


def read_streams_after(session: SqlSession, id: str, position: int) -> Iterator[Changeset[Any]]:
    """Continues after the staged stream `id` at the provisional `position`, without counting the rows before it."""
    base = recorder.get_head_position(session) + 1
    if not (first_rows := outbox.read_first_rows(session, [id])):
        yield from read_streams(session, position + 1, MAX_NUMBER)
        return
    for page in _iter_pages(session, _FIRST_USES, first_rows[0][0] + 1):
        for row in page:
            position += 1
            yield _set_position(outbox.build_first_use_stream(row), position)
    yield from _read_conflicts(session, base, 0, MAX_NUMBER)


def find_stream(session: SqlSession, id: str) -> Changeset[Any] | None:
    """Return the staged stream `id` at its provisional position. Requires a read snapshot."""
    if find_changed_streams(session, [(id, 0)]):
        return None
    base = recorder.get_head_position(session) + 1
    for row in outbox.read_first_rows(session, [id]):
        return _set_position(outbox.build_first_use_stream(row), base + _count_first_uses(session, row[0] - 1))
    return next((stream for stream in _read_conflicts(session, base, 0, MAX_NUMBER) if stream.after.id == id), None)


def load_streams(session: SqlSession, ids: Sequence[str]) -> dict[str, Changeset[Any]]:
    """Return whole streams by id, from the log or the outbox. Requires no snapshot."""
    streams = {stream.after.id: stream for stream in stream_reader.read_streams(session, ids)}
    if missing := set(ids) - streams.keys():
        streams |= {
            row[1]: outbox.build_first_use_stream(row) for row in outbox.read_first_rows(session, list(missing))
        }
        if not missing <= streams.keys():
            streams |= {
                stream.after.id: stream for stream in _iter_reuse_streams(session) if stream.after.id in missing
            }
        # A row may have been moved into the log since the first query.
        streams |= {stream.after.id: stream for stream in stream_reader.read_streams(session, list(missing))}
    return streams


def _count_first_uses(session: SqlSession, high: int = MAX_NUMBER) -> int:
    return int(session.run(_FIRST_USE_COUNT, high=high)[0][0])


def _read_conflicts(session: SqlSession, base: int, start: int, stop: int) -> Iterator[Changeset[Any]]:
    offset = _count_first_uses(session)
    indexed = enumerate(_iter_reuse_streams(session), offset)
    for index, changeset in islice(indexed, max(start - offset, 0), max(stop - offset, 0)):
        yield _set_position(changeset, base + index)


def _iter_reuse_streams(session: SqlSession) -> Iterator[Changeset[Any]]:
    for rows in _iter_pages(session, _REUSES, 0):
        yield from filter(None, outbox.build_streams(session, rows))


def _iter_pages(session: SqlSession, query: CompiledStatement, bound: int) -> Iterator[Sequence[Row]]:
    """Starts at the row number `bound`, inclusive."""
    step = -1 if query is _FIRST_USES_DESCENDING else 1
    while numbers := outbox.limit_page(session.run(query, bound=bound)):
        yield outbox.read_rows(session, numbers)[::step]
        bound = numbers[-1] + step


def _set_position(changeset: Changeset[Any], position: int) -> Changeset[Any]:
    changeset.positions = (position,)
    return changeset
