"""Copies a ledger, with every event at its position: `backup` to a new file, and `move` to an empty database."""

import os
import sqlite3
from contextlib import closing
from functools import partial
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import URL, bindparam, delete, insert, select, update

from ...domain.errors import InvalidInput, StoreUnavailable
from .. import blobs, hash_chain, recorder, schema
from ..backends.sqlite.layout import list_database_files
from ..event_store import EventStore
from ..existence import ledger_exists
from ..leases import WorkerRegistry
from ..projection import Rows
from ..restore_point import begin_restore_point, read_restore_point, write_restore_point
from ..schema import events, meta, staged, workers
from ..segments import count_events
from ..sql import CompiledStatement, SqlSession
from .rebuild import ProgressCallback

PAGE_SIZE = 200

_NEXT_STAGED = CompiledStatement(
    select(staged).where(staged.c.number > bindparam("after", 0)).order_by(staged.c.number).limit(1)
)
_INSERT_STAGED = CompiledStatement(
    insert(staged).inline().values({name: bindparam(name, None) for name in ("stream", "state", "contents")})
)


def back_up(source: EventStore, destination: Path, progress: ProgressCallback | None = None) -> int:
    """Write a consistent snapshot to the new SQLite file `destination`, without blocking writers.

    Returns the position of the last event. The file appears only once it is complete and synced.
    """
    # SQLite would apply a leftover write-ahead log or journal to the new file.
    for path in list_database_files(destination):
        if path.exists(follow_symlinks=False):
            raise InvalidInput(f"cannot write the destination {destination}: {path} already exists")
    source.open()
    source.database.read(schema.check_writable)
    backup_at = source.runtime.now()
    try:
        with TemporaryDirectory(prefix=f".{destination.name}-", dir=destination.parent) as directory:
            path = Path(directory, "backup.db")
            path.touch(0o600)
            position = _write_backup(source, path, backup_at, progress)
            _fsync_path(path)
            path.rename(destination)
        _fsync_path(destination.parent)
    except OSError as error:
        raise InvalidInput(f"cannot write the destination {destination}: {error.strerror}") from None
    except (StoreUnavailable, sqlite3.Error) as error:
        # SQLite reports a failed write to `destination` as an error of the source's connection.
        raise StoreUnavailable(f"cannot write a backup to {destination}: {error}") from error
    return position


def move(source: EventStore, target: EventStore, progress: ProgressCallback | None = None) -> int:
    """Copy `source` into the empty `target`, and make `source` read-only. Returns the number of events.

    The source is fenced first, so at no time do both accept work. After a crash, the same call finishes the move.
    A backup is only read: it treats its waiting messages as possibly sent, so it may be restored any number of times.
    """
    if not ledger_exists(source.database):
        raise InvalidInput(f"the source {source.database.backend.name} does not exist, or holds no ledger")
    if not (is_backup := source.database.read(partial(_is_backup, source))):
        source.open()
    if source.database.read(_read_first_stream) is None:
        raise InvalidInput(f"{source.database.backend.name} holds no events")
    target.open()
    # Before any lock is taken, since the two may be one database.
    target.database.read(_reject_nonempty)
    event_count = (_transfer if is_backup else _fence_and_transfer)(source, target, progress)
    target.rebuild(progress)
    return event_count


def _is_backup(store: EventStore, session: SqlSession) -> bool:
    """Return whether `store` is a backup that no worker has started on."""
    schema.check_versions(session, store.models.version)
    if schema.needs_migration(session) or schema.get_moved_to(session) is not None:
        return False
    return (point := read_restore_point(session)) is not None and point.event is None


def _fence_and_transfer(source: EventStore, target: EventStore, progress: ProgressCallback | None) -> int:
    fenced_at = source.runtime.now()
    source.database.write(partial(_set_fence, source, target.database.backend.name))
    try:
        source.database.write(lambda session: session.backend.set_inserts_blocked(session, staged, True))
        event_count = _transfer(source, target, progress)
    except Exception:
        # The write lock waits for an uncertain commit to finish. If the target is unreachable, the fence stays.
        if target.write(_read_first_stream) != source.database.read(_read_first_stream):
            source.database.write(_remove_fence)
        raise
    # The target may now send the waiting messages, so a second copy into a recreated target is a restore.
    head = source.database.read(recorder.get_head_position)
    source.database.write(lambda session: begin_restore_point(session, fenced_at, head, head))
    return event_count


def _read_first_stream(session: SqlSession) -> str | None:
    """Return the stream id of the oldest event or staged row, which a ledger shares with its copy."""
    for stream, order in ((events.c.stream, events.c.position), (staged.c.stream, staged.c.number)):
        if rows := session.run_once(select(stream).order_by(order).limit(1)):
            return str(rows[0][0])
    return None


def _write_backup(source: EventStore, path: Path, backup_at: float, progress: ProgressCallback | None) -> int:
    url = URL.create("sqlite", database=str(path)).render_as_string()
    backup = EventStore(source.runtime.create_database(url), source.models, source.runtime)

    def mark_as_backup(session: SqlSession) -> int:
        session.run_once(delete(workers))
        # The copy has no free pages, but its full-text index can have the words of removed messages.
        session.run_text("PRAGMA secure_delete = ON")
        session.backend.full_text.purge_deleted_tokens(session)
        begin_restore_point(session, backup_at, position := recorder.get_head_position(session), shared_position)
        return position

    try:
        if not (is_file_copy := source.database.read(lambda session: session.backend.copy_to_file(session, path))):
            _transfer(source, backup, progress)
        shared_position = backup.database.read(recorder.get_head_position)
        if not is_file_copy:
            backup.rebuild(progress)
        backup.drain_outbox()
        position = backup.database.write(mark_as_backup)
    finally:
        backup.database.close()
    # Checkpoints the write-ahead log. A file in WAL mode could not be read from a read-only directory.
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA journal_mode = DELETE")
    return position


def _set_fence(source: EventStore, target_name: str, session: SqlSession) -> None:
    if (moved_to := schema.get_moved_to(session)) != target_name:
        schema.reject_moved(session, moved_to)
    if WorkerRegistry("", session.backend.create_liveness_detector()).list_live_workers(session, source.runtime.now()):
        raise InvalidInput(f"workers are running on {session.backend.name}: stop them first, or both would send")
    session.run_once(update(meta).values(moved_to=target_name))


def _remove_fence(session: SqlSession) -> None:
    session.backend.set_inserts_blocked(session, staged, False)
    session.run_once(update(meta).values(moved_to=None))


def _reject_nonempty(session: SqlSession) -> None:
    if _read_first_stream(session) is not None:
        raise InvalidInput(f"{session.backend.name} is not empty: copy into a new database or schema")


def _transfer(source: EventStore, target: EventStore, progress: ProgressCallback | None) -> int:
    """Copy one snapshot of `source` in one transaction of `target`. The caller rebuilds the projections."""

    def copy_snapshot(reader: SqlSession) -> int:
        with reader.backend.read_snapshot(reader):
            return target.write(lambda writer: _copy_rows(reader, writer, progress))

    return source.database.read(copy_snapshot)


def _copy_rows(reader: SqlSession, writer: SqlSession, progress: ProgressCallback | None) -> int:
    _reject_nonempty(writer)
    event_count, head = 0, recorder.get_head_position(reader)
    for page in batched(hash_chain.iter_event_rows(reader), PAGE_SIZE, strict=False):
        # Not an append: the rows keep their seals and their positions, including the gaps that erasure left.
        Rows(writer, events).insert(page)
        event_count += sum(count_events(row.topic) for row in page)
        if progress:
            progress(page[-1].position, head)
    for redactions in batched(hash_chain.iter_redactions(reader), PAGE_SIZE, strict=False):
        Rows(writer, schema.redactions).insert(redactions)
    hash_chain.write_chain_end(writer, hash_chain.read_chain_end(reader))
    for digest, data in blobs.iter_all(reader):
        blobs.put(writer, {digest: data})
    number = 0
    while rows := reader.run(_NEXT_STAGED, after=number):
        [(number, stream, payload, contents)] = rows
        writer.run(_INSERT_STAGED, stream=stream, state=payload, contents=contents)
    write_restore_point(writer, read_restore_point(reader))
    # Marks the projections as outdated, so that the next start rebuilds them if this process stops first.
    writer.run_once(update(meta).values(projections_version=0))
    return event_count


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
