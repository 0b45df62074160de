"""Reads streams from the log, many in one query, and folds them into states."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

from eventsourcing.persistence import MapperDeserialisationError
from sqlalchemy import bindparam

from ..domain.errors import IllegalMove
from ..domain.event import Aggregate, Event
from ..domain.event_registry import Unreadable, fold
from .changeset import Changeset
from .database import Database
from .mapper import decode
from .schema import events
from .segments import EventRecord, event_rows, unpack_rows
from .sql import CompiledStatement, SqlSession

PAGE_STREAMS = 500
PAGE_ROWS = 1000

_get_stream = itemgetter(1)
_by_stream = event_rows.order_by(events.c.stream, events.c.version)
_STREAMS = CompiledStatement(lambda backend: _by_stream.where(backend.in_values(events.c.stream)))
_PAGE = CompiledStatement(_by_stream.where(events.c.stream > bindparam("after", "")).limit(bindparam("limit", 0)))


def iter_stream_pages(database: Database) -> Iterator[list[Changeset[Any]]]:
    """Fold the whole log, in the order of stream ids."""

    def read_page(after: str, session: SqlSession) -> list[Changeset[Any]]:
        rows = session.run(_PAGE, after=after, limit=PAGE_ROWS)
        page = [_fold_records(stream, unpack_rows(stream_rows)) for stream, stream_rows in groupby(rows, _get_stream)]
        if len(rows) == PAGE_ROWS:
            # The limit may have truncated the last stream.
            page[-1:] = read_streams(session, [rows[-1][1]])
        return page

    after = ""
    while page := database.read(partial(read_page, after)):
        yield page
        after = page[-1].after.id


def read_streams(session: SqlSession, streams: Sequence[str]) -> Iterator[Changeset[Any]]:
    """Yield each stream as one changeset with all its events. The state of a corrupt stream is `Unreadable`."""
    rows = session.run_batch(_STREAMS, [(stream,) for stream in sorted(set(streams))])
    for stream, stream_rows in groupby(rows, _get_stream):
        yield _fold_records(stream, unpack_rows(stream_rows))


def load_states(session: SqlSession, streams: Sequence[str]) -> dict[str, Aggregate]:
    return {changeset.after.id: changeset.after for changeset in read_streams(session, streams)}


def read_state(session: SqlSession, stream: str, version: int | None) -> Aggregate | None:
    """Return the state at `version`, or at the last version if that is None. Later events are not decoded."""
    rows = session.run_batch(_STREAMS, [(stream,)])
    records = [record for record in unpack_rows(rows) if version is None or record[2] <= version]
    return _fold_records(stream, records).after if records else None


def fold_stored(stream: str, events: Sequence[Event], first_version: int, last_version: int) -> Aggregate:
    """Fold events that were read from the database. Any inconsistency raises `IllegalMove`."""
    if last_version - first_version + 1 != len(events):
        raise IllegalMove("an event is missing")
    try:
        return fold(stream, None, events, first_version)
    except IndexError:
        raise IllegalMove("an event is incomplete") from None


def _fold_records(stream: str, records: Iterable[EventRecord]) -> Changeset[Any]:
    positions, _, versions, topics, payloads = zip(*records)  # noqa: B905
    changeset: Changeset[Any]
    try:
        decoded_events = list(map(decode, topics, payloads, strict=True))
        changeset = Changeset(fold_stored(stream, decoded_events, versions[0], versions[-1]))
        changeset.events = decoded_events
    except (MapperDeserialisationError, IllegalMove) as error:
        changeset = Changeset(Unreadable(stream, versions[-1], str(error)))
    changeset.before, changeset.positions = None, positions
    return changeset
