"""The two ways in which a replay opens a database: read-only, or as a temporary file without fsync."""

import sqlite3
from copy import copy
from pathlib import Path
from typing import Any

from sqlalchemy import URL

from ...store.backends.sqlite import SQLite
from ...store.backends.sqlite.connection import GuardedConnection
from ...store.backends.sqlite.cursor import CACHED_STATEMENTS
from ...store.database import Database
from ...store.sql import SqlSession


class _UnguardedSQLite(SQLite):
    def verify_storage(self, session: SqlSession) -> None:
        """No durable commit depends on these files."""


class _ReadOnlySQLite(_UnguardedSQLite):
    """SQLite itself rejects every write, and does not checkpoint when the connection closes."""

    def _connect(self) -> GuardedConnection:
        return GuardedConnection(f"{self.path.as_uri()}?mode=ro", timeout=self._lock_timeout, uri=True)


class _LatestWorkerLiveness:
    """A replay has one worker at a time."""

    def __init__(self) -> None:
        self._worker: str | None = None

    def acquire(self, worker: str) -> None:
        self._worker = worker

    def release(self, worker: str) -> None:
        self._worker = None

    def is_dead(self, worker: str) -> bool:
        return worker != self._worker


class _TemporarySQLite(_UnguardedSQLite):
    def create_liveness_detector(self) -> _LatestWorkerLiveness:
        return _LatestWorkerLiveness()


def open_read_only(original: Database) -> Database:
    database = copy(original)
    if isinstance(database.backend, SQLite):
        database.backend = _ReadOnlySQLite(database.backend.engine.url)
    return database


class TemporaryDatabase(Database):
    """One connection for one thread. It is a file, so that memory does not grow with the recording."""

    def __init__(self, path: Path) -> None:
        self.backend = _TemporarySQLite(URL.create("sqlite", database=str(path)))
        self._driver_error = sqlite3.Error
        self._connection: Any = GuardedConnection(str(path), cached_statements=CACHED_STATEMENTS)
        self._connection.executescript("PRAGMA synchronous = OFF; PRAGMA locking_mode = EXCLUSIVE")

    def read(self, work: Any) -> Any:
        return work(SqlSession(self.backend, self._connection))

    def close(self) -> None:
        """The connection outlives each engine that uses it."""

    def disconnect(self) -> None:
        self._connection.close()
