"""Opens a recording, which is a ledger or an export, without writing to it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from functools import partial
from itertools import batched, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
from eventsourcing.persistence import MapperDeserialisationError
from sqlalchemy import URL, bindparam

from ...domain.errors import InvalidInput
from ...domain.event_registry import EVENT_TYPES
from ...domain.tombstone import Erased
from ...projections import READ_MODELS
from ...store import schema
from ...store.database import Database, is_database_file
from ...store.event_store import EventStore
from ...store.hash_chain import EventRow
from ...store.mapper import decode
from ...store.projection import Rows
from ...store.runtime import Runtime
from ...store.segments import event_rows
from ...store.sql import CompiledStatement, Row, SqlSession
from .databases import TemporaryDatabase, open_read_only
from .ledger import LedgerReader

_PAGE_ROWS = 3000
_SQLITE_HEADER = b"SQLite format 3\0"
_position = schema.events.c.position
_EVENT_PAGE = CompiledStatement(
    event_rows.where(_position > bindparam("after", 0)).order_by(_position).limit(_PAGE_ROWS)
)


class Recording(LedgerReader):
    is_export = False
    """An export can lack the other chats that its handlers wrote to."""


class _ExportedEvent(msgspec.Struct):
    version: int
    type: str
    at: datetime
    data: dict[str, Any]


class _ExportedMessage(msgspec.Struct):
    id: str
    direction: str
    events: list[_ExportedEvent]


@contextmanager
def open_recording(source: str | Path | Database, *, needs_deferred_projections: bool) -> Iterator[Recording]:
    """`source` is a database URL, a SQLite file or an export. What lacks current projections is read from a copy."""
    with ExitStack() as stack:
        if isinstance(origin := source if isinstance(source, Database) else _identify_source(source), Path):
            rows = _iter_exported_rows(origin)
        else:
            database = stack.enter_context(closing(open_read_only(origin)))
            if not database.backend.exists() or (version := database.read(_read_projections_version)) is None:
                raise InvalidInput(f"there is no ledger in {database.backend.name}")
            if version == READ_MODELS.version and not needs_deferred_projections:
                yield Recording(database)
                return
            rows = _iter_ledger_rows(database)
        copy = TemporaryDatabase(Path(stack.enter_context(TemporaryDirectory(prefix="sendledger-")), "recording.db"))
        stack.callback(copy.disconnect)
        store = _create_ledger(copy, rows)
        if needs_deferred_projections:
            store.catch_up()
        recording = Recording(copy)
        recording.is_export = isinstance(origin, Path)
        yield recording


def _identify_source(source: str | Path) -> Database | Path:
    """Return a ledger, or the path of an export."""
    if isinstance(source, str) and "://" in source:
        return Database(source)
    # Closing a descriptor of a ledger would drop this process's locks on it, and a pipe can be read only once.
    if not is_database_file(path := Path(source)):
        if not (path.is_file() and os.access(path, os.R_OK)):
            return path
        with path.open("rb") as file:
            if file.read(len(_SQLITE_HEADER)) != _SQLITE_HEADER:
                return path
    return Database(URL.create("sqlite", database=str(path)).render_as_string())


def _read_projections_version(session: SqlSession) -> int | None:
    return schema.check_versions(session, READ_MODELS.version)


def _create_ledger(database: Database, rows: Iterable[Row]) -> EventStore:
    runtime = Runtime()
    runtime.catches_up_eagerly = False
    store = EventStore(database, READ_MODELS, runtime)
    store.open()
    for page in batched(rows, _PAGE_ROWS, strict=False):
        database.write(partial(_insert_rows, page))
    store.rebuild()
    return store


def _insert_rows(rows: Iterable[Row], session: SqlSession) -> None:
    """The rows get no seal, because nothing verifies the copy."""
    Rows(session, schema.events).insert(
        [
            EventRow(position, stream, version, topic, payload.decode(errors="replace"), commit_id=0)
            for position, stream, version, topic, payload in rows
        ]
    )


def _iter_ledger_rows(database: Database) -> Iterator[Row]:
    def read_page(session: SqlSession) -> list[Row]:
        return list(session.run(_EVENT_PAGE, after=after))

    after = 0
    while rows := database.read(read_page):
        yield from rows
        after = rows[-1][0]


def _iter_exported_rows(path: Path) -> Iterator[Row]:
    """A message that occurs twice, as in two overlapping exports in one file, is read once."""
    positions, seen_ids = count(1), set[str]()
    try:
        with path.open("rb") as file:
            for line_number, line in enumerate(file, 1):  # noqa: B007
                if line.strip() and (message := msgspec.json.decode(line, type=_ExportedMessage)).id not in seen_ids:
                    seen_ids.add(message.id)
                    yield from (_convert_event(message, event, next(positions)) for event in message.events)
    except OSError as error:
        raise InvalidInput(f"cannot read the source {path}: {error.strerror}") from None
    except (msgspec.MsgspecError, MapperDeserialisationError, UnicodeDecodeError) as error:
        raise InvalidInput(f"{path}, line {line_number}, is not a line of `sendledger export`: {error}") from None


def _convert_event(message: _ExportedMessage, event: _ExportedEvent, position: int) -> Row:
    topic, fields = f"{message.direction}.{event.type}", event.data | {"at": event.at.timestamp()}
    if topic not in EVENT_TYPES and event.type == Erased.get_type_name():
        topic, fields["position"] = Erased.TOPIC, position
    decode(topic, state := msgspec.json.encode(fields))
    return position, message.id, event.version, topic, state
