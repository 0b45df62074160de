"""Connections and transactions. Driver errors are converted to `StoreUnavailable` or `CommitUncertain`."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet, finalize

from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from ..domain.errors import InvalidConfig, StoreError, StoreUnavailable
from .backends.base import Backend
from .backends.sqlite import SQLite
from .sql import SqlSession


class CommitUncertain(StoreError):
    """The commit failed, and may or may not have taken effect."""


class Database:
    def __init__(self, url: str) -> None:
        self.backend = _create_backend(url)
        self._driver_error: type[Exception] = self.backend.engine.dialect.loaded_dbapi.Error
        _FORK_GUARD.databases.add(self)
        # Reading and enqueueing need no running engine, so nothing closes their connections explicitly.
        finalize(self, self.backend.engine.dispose)

    def read[T](self, work: Callable[[SqlSession], T]) -> T:
        """Run `work` outside a transaction. Each statement sees the data that is committed when it starts."""
        with _FORK_GUARD:
            try:
                connection = self.backend.engine.raw_connection()
                try:
                    session = SqlSession(self.backend, connection)
                    self.backend.verify_storage(session)
                    return work(session)
                except self._driver_error, OSError, CommitUncertain:
                    connection.invalidate()
                    raise
                finally:
                    connection.close()
            except (self._driver_error, OSError) as error:
                raise StoreUnavailable(self._format_error(error)) from error

    def write[T](self, work: Callable[[SqlSession], T]) -> T:
        """Run `work` under the write lock, and commit."""

        def run_transaction(session: SqlSession) -> T:
            self.backend.begin_write(session)
            try:
                result = work(session)
            except BaseException:
                with suppress(self._driver_error):
                    session.run_text("ROLLBACK")
                raise
            else:
                self._commit(session)
            finally:
                self.backend.end_write(session)
            try:
                self.backend.verify_storage(session)
            except (self._driver_error, OSError) as error:
                raise CommitUncertain(self._format_error(error)) from error
            return result

        return self.read(run_transaction)

    def _commit(self, session: SqlSession) -> None:
        try:
            session.run_text("COMMIT")
        except self._driver_error as error:
            if self.backend.is_rolled_back(error):
                raise
            raise CommitUncertain(self._format_error(error)) from error

    def _format_error(self, error: Exception) -> str:
        return f"{self.backend.name}: {' '.join(str(error).split())}"

    def close(self) -> None:
        """Close idle connections. The database remains usable."""
        self.backend.engine.dispose()


def is_database_file(path: Path) -> bool:
    """Return whether `path` belongs to a database that this process uses."""
    return any(database.backend.owns_file(path) for database in list(_FORK_GUARD.databases))


def _create_backend(url: str) -> Backend:
    try:
        parsed = make_url(url)
    except ArgumentError, ValueError:
        raise InvalidConfig("the database must be a URL, such as sqlite:///bot.db") from None
    if parsed.get_backend_name() == "sqlite":
        return SQLite(parsed.set(drivername="sqlite"))
    if parsed.get_backend_name() not in ("postgresql", "postgres"):
        raise InvalidConfig(f"{parsed.get_backend_name()!r} databases are not supported: use sqlite or postgresql")
    try:
        from .backends.postgres import Postgres
    except ImportError as error:
        raise InvalidConfig(f"PostgreSQL needs `pip install 'sendledger[postgres]'`: {error}") from None
    return Postgres(parsed)


class _ForkGuard:
    """Makes a fork wait for running database work, then closes every connection.

    A child that inherits a connection assumes that it holds SQLite's file locks. It does not, so it can lose writes.
    """

    def __init__(self) -> None:
        self.databases: WeakSet[Database] = WeakSet()
        self._reset()
        os.register_at_fork(before=self._drain, after_in_parent=self._reopen, after_in_child=self._reset)

    def __enter__(self) -> None:
        with self._entry_lock, self._count_lock:
            self._user_count += 1

    def __exit__(self, *_: object) -> None:
        with self._count_lock:
            self._user_count -= 1
            if self._entry_lock.locked():
                self._idle.notify()

    def _reset(self) -> None:
        self._entry_lock, self._count_lock = threading.Lock(), threading.Lock()
        self._idle = threading.Condition(self._count_lock)
        self._user_count = 0

    def _drain(self) -> None:
        self._entry_lock.acquire()
        with self._idle:
            self._idle.wait_for(lambda: not self._user_count)
        for database in list(self.databases):
            database.close()

    def _reopen(self) -> None:
        self._entry_lock.release()


_FORK_GUARD = _ForkGuard()
