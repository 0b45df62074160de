"""A write-ahead log, a full fsync on every commit, and several processes on one file."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from sqlalchemy import URL, Column, Subquery, bindparam, column, create_engine, literal_column, select, text
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.engine.interfaces import DBAPIConnection

from ....domain.errors import InvalidConfig, StoreUnavailable
from ...sql import Cursor, Params, RowBatch, SqlSession
from ..base import Backend, parse_lock_timeout
from ..liveness import LivenessDetector, LockFiles
from .connection import FilesReplaced, GuardedConnection
from .cursor import CACHED_STATEMENTS, MultiRowCursor, format_values_placeholder
from .full_text import Fts5Index
from .layout import list_database_files, validate_layout
from .lock_holder import describe_stalled_writer, describe_write_lock_holder

LOCK_TIMEOUT_SECONDS = 5.0
CHECKPOINT_TIMEOUT_SECONDS = 30.0
MIN_VERSION = (3, 33)
"""The first with `UPDATE ... FROM`."""

_PRAGMAS = (
    "synchronous = FULL",
    # macOS only: without it, fsync stops at the drive's cache.
    "fullfsync = ON",
    "cache_size = -16384",
    # A multi-row statement journals each page that it changes, by default in a temporary file beyond 64 KiB.
    "temp_store = MEMORY",
    "wal_autocheckpoint = 4000",
    "journal_size_limit = 67108864",
)

_FILE_CREATION_LOCK = threading.Lock()
"""Closing any descriptor of a file drops the process's locks on it, so no thread may connect before that close."""


class SQLite(Backend):
    identity_sql = "PRAGMA database_list"
    begin_snapshot_sql = "BEGIN"
    create_insert = staticmethod(insert)
    full_text = Fts5Index()
    enforces_column_types = False

    def __init__(self, url: URL) -> None:
        if sqlite3.sqlite_version_info < MIN_VERSION:
            raise InvalidConfig(f"this Python has SQLite {sqlite3.sqlite_version}, and a ledger needs 3.33 or later")
        if url.host or url.username or url.port:
            raise InvalidConfig("a SQLite URL has three slashes before its path, as in sqlite:///bot.db")
        if not url.database or url.database == ":memory:":
            raise InvalidConfig("a ledger in memory cannot survive a crash: name a file, as in sqlite:///bot.db")
        try:
            self.path = Path(url.database).expanduser().resolve()
        except (ValueError, RuntimeError) as error:
            raise InvalidConfig(f"{url.database!r} cannot name the database's file: {error}") from None
        self.name = str(self.path)
        self._workers_directory = Path(f"{self.path}-workers")
        if unknown := url.query.keys() - {"timeout"}:
            raise InvalidConfig(f"unknown option {unknown.pop()!r} in the database URL: only timeout is supported")
        self._lock_timeout = parse_lock_timeout(url, LOCK_TIMEOUT_SECONDS)
        self._is_layout_valid = False
        self._fatal_error: str | None = None
        self.engine = create_engine(
            url.set(database=self.name, query={}),
            creator=self._connect,
            paramstyle="named",
            max_overflow=-1,
            pool_reset_on_return=None,
            # A connection's page cache is invalidated when another one writes, so reuse the latest connection.
            pool_use_lifo=True,
        )

    def _connect(self) -> GuardedConnection:
        if self._fatal_error:
            raise FilesReplaced(self._fatal_error)
        if not self._is_layout_valid:
            validate_layout(self.path)
            self._is_layout_valid = True
        with _FILE_CREATION_LOCK, suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        with suppress(OSError):
            # WAL mode uses no rollback journal, but a connection in another mode may have left one.
            Path(f"{self.path}-journal").chmod(0o600)
        connection = GuardedConnection(self.name, timeout=self._lock_timeout, cached_statements=CACHED_STATEMENTS)
        try:
            for pragma in _PRAGMAS:
                connection.execute(f"PRAGMA {pragma}")
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def prepare(self, session: SqlSession) -> None:
        # Changing the journal mode does not wait for other processes that are doing the same.
        deadline = time.monotonic() + self._lock_timeout
        while True:
            try:
                session.run_text("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def begin_write(self, session: SqlSession) -> None:
        try:
            _get_connection(session).begin_write()
        except sqlite3.OperationalError as error:
            if holder := describe_write_lock_holder(self.path):
                raise sqlite3.OperationalError(f"{error}; {holder}") from error
            raise

    def describe_stalled_writer(self) -> str | None:
        return describe_stalled_writer(self.path)

    def end_write(self, session: SqlSession) -> None:
        _get_connection(session).end_write()

    def verify_storage(self, session: SqlSession) -> None:
        try:
            _get_connection(session).verify_files()
        except FilesReplaced as error:
            # Reconnecting could continue from an older state, and send messages again.
            self._fatal_error = str(error)
            self.engine.dispose()
            raise

    def list_tables(self, session: SqlSession) -> set[str]:
        return {name for (name,) in session.run_text("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def is_rolled_back(self, error: Exception) -> bool:
        # The commit record is written last, so a failed write means no commit. A failed fsync proves nothing.
        rollback_codes = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR_WRITE)
        return getattr(error, "sqlite_errorcode", None) in rollback_codes

    def values_table(self, columns: Sequence[Column[Any]]) -> Subquery:
        fields = [column(f"column{number}", source.type).label(source.name) for number, source in enumerate(columns, 1)]
        padded = select(*fields).select_from(text(format_values_placeholder(len(columns))))
        # SQLite prepares a statement anew whenever a limit that is a bare parameter changes.
        return padded.limit(bindparam("count", 0) + literal_column("0")).subquery("batch")

    def encode_rows(self, rows: RowBatch) -> Params:
        return {"rows": rows}

    def create_cursor(self, connection: DBAPIConnection) -> Cursor:
        return MultiRowCursor(cast(sqlite3.Cursor, connection.cursor()))

    def exists(self) -> bool:
        return self.path.exists()

    def owns_file(self, path: Path) -> bool:
        return path.resolve() in list_database_files(self.path)

    def create_liveness_detector(self) -> LivenessDetector:
        return LockFiles(self._workers_directory)

    def get_journal_location(self) -> tuple[Path, str]:
        return self._workers_directory, ""

    def copy_to_file(self, session: SqlSession, path: Path) -> bool:
        # The backup API restarts after each write by another connection. This statement reads one snapshot.
        session.run_text("VACUUM INTO :path", {"path": str(path)})
        return True

    @contextmanager
    def overwrite_deleted_data(self, session: SqlSession) -> Iterator[None]:
        [(previous,)] = session.run_text("PRAGMA secure_delete")
        session.run_text("PRAGMA secure_delete = ON")
        try:
            yield
        finally:
            session.run_text(f"PRAGMA secure_delete = {('OFF', 'ON', 'FAST')[previous]}")

    def purge_deleted_data(self, session: SqlSession) -> None:
        self.full_text.purge_deleted_tokens(session)
        # Old rows remain in free pages, between a page's cells and in the WAL. Only a rewrite, which blocks writers,
        # removes them all.
        session.run_text("PRAGMA temp_store = FILE")  # The rewrite makes a temporary copy of the whole database.
        try:
            session.run_text("VACUUM")
        finally:
            session.run_text("PRAGMA temp_store = MEMORY")
        deadline = time.monotonic() + CHECKPOINT_TIMEOUT_SECONDS
        while session.run_text("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
            if time.monotonic() > deadline:
                raise StoreUnavailable(f"{self.name}: a reader prevents the truncation of the write-ahead log")
            time.sleep(0.01)


def _get_connection(session: SqlSession) -> GuardedConnection:
    """Bypass the pool's proxy, whose attribute forwarding is slow. The simulator's connection has none."""
    connection: Any = session.connection
    return cast(GuardedConnection, getattr(connection, "dbapi_connection", connection))
