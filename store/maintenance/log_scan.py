"""Finds streams by the content or the age of their events, without folding them."""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice
from math import inf
from typing import NamedTuple

from msgspec import DecodeError, json
from sqlalchemy import bindparam, or_, select

from ...domain.event import Event
from ..database import Database
from ..recorder import get_head_position
from ..schema import events
from ..segments import event_rows, unpack_rows
from ..sql import CompiledStatement, SqlSession

SCAN_POSITIONS = 50_000
"""The range that one statement scans, so that it ends within the statement timeout."""

_decode_event = json.Decoder(Event).decode
_NEXT_ROWS = CompiledStatement(
    event_rows.where(events.c.position > bindparam("after", 0)).order_by(events.c.position).limit(bindparam("limit", 0))
)


class EventTime(NamedTuple):
    position: int
    stream: str
    at: float


def iter_streams_containing(database: Database, substrings: Collection[str]) -> Iterator[str]:
    """Yield each stream with an event that contains one of `substrings`, ignoring ASCII case. Scans the whole log.

    A stream is repeated if such events are in several ranges of `SCAN_POSITIONS`.
    """
    # Events are stored as JSON, which escapes some characters.
    conditions = [events.c.state.icontains(json.encode(text).decode()[1:-1], autoescape=True) for text in substrings]
    in_range = events.c.position.between(bindparam("first", 0), bindparam("last", 0))
    query = CompiledStatement(select(events.c.stream).where(in_range, or_(*conditions)).order_by(events.c.position))
    for first in range(1, database.read(get_head_position) + 1, SCAN_POSITIONS):
        rows = database.read(partial(SqlSession.run, query=query, first=first, last=first + SCAN_POSITIONS - 1))
        yield from dict.fromkeys(stream for (stream,) in rows)


def read_event_times(session: SqlSession, after: int, limit: int) -> list[EventTime]:
    """Return the next `limit` events after the position `after`. An event that cannot be decoded is infinitely old."""
    rows = session.run(_NEXT_ROWS, after=after, limit=limit)
    records = (record for record in unpack_rows(rows) if record[0] > after)
    return [
        EventTime(position, stream, _decode_time(payload)) for position, stream, _, _, payload in islice(records, limit)
    ]


def _decode_time(payload: bytes) -> float:
    try:
        return _decode_event(payload).at
    except DecodeError, UnicodeDecodeError, RecursionError:
        return -inf
