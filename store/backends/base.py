"""The interface that hides the differences between SQLite and PostgreSQL."""
# ruff: noqa: B027

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Column, ColumnElement, Engine, Subquery, Table, bindparam, select
from sqlalchemy.engine.interfaces import DBAPIConnection

from ...domain.errors import InvalidConfig
from ..sql import Cursor, Params, RowBatch, SqlSession
from .full_text import FullTextIndex
from .liveness import LivenessDetector


class Backend(ABC):
    engine: Engine
    name: str
    """Identifies the database in error messages. Contains no password."""
    identity_sql: str
    """Its first row is equal on two connections only if they reach the same database."""
    begin_snapshot_sql: str
    create_insert: Callable[[Table], Any]
    """The dialect's `insert`, which supports ON CONFLICT."""
    full_text: FullTextIndex
    schema: str | None = None
    """The schema of the tables. Known after the first connection."""
    shards = 1
    """The number of leases of a queue, and so the maximum number of workers that share it."""
    enforces_column_types = True
    supports_notify = False
    """Whether `listen` reports other processes' commits."""

    @abstractmethod
    def prepare(self, session: SqlSession) -> None:
        """Prepare for writing a database that is empty or holds a supported ledger."""

    @abstractmethod
    def begin_write(self, session: SqlSession) -> None:
        """Start a transaction that holds the ledger's only write lock."""

    @abstractmethod
    def list_tables(self, session: SqlSession) -> set[str]: ...

    @abstractmethod
    def is_rolled_back(self, error: Exception) -> bool:
        """Return whether `error`, raised by a commit, proves that nothing was written."""

    @abstractmethod
    def values_table(self, columns: Sequence[Column[Any]]) -> Subquery:
        """Return a table of bound rows, so that a statement's text does not depend on the row count."""

    @abstractmethod
    def encode_rows(self, rows: RowBatch) -> Params:
        """Return the parameters that fill a `values_table`."""

    @abstractmethod
    def create_liveness_detector(self) -> LivenessDetector: ...

    @abstractmethod
    def get_journal_location(self) -> tuple[Path, str]:
        """Return the local directory of the ledger's call journals, and their names' prefix. May raise `OSError`."""

    @abstractmethod
    def create_cursor(self, connection: DBAPIConnection) -> Cursor: ...

    def in_values(self, column: Column[Any]) -> ColumnElement[bool]:
        """Return the condition that `column` is in a `values_table` of one column."""
        return column.in_(select(self.values_table([column])))

    def build_upsert(self, table: Table) -> Any:
        """Return an insert with a parameter for each column. It has no result, so it needs no round trip."""
        return self.create_insert(table).inline().values({column: bindparam(column.name, 0) for column in table.c})

    @contextmanager
    def read_snapshot(self, session: SqlSession) -> Iterator[None]:
        """Make all reads of `session` in the block see one state of the database, without blocking writers."""
        session.run_text(self.begin_snapshot_sql)
        try:
            yield
        except BaseException:
            with suppress(self.engine.dialect.loaded_dbapi.Error):
                session.run_text("ROLLBACK")
            raise
        session.run_text("COMMIT")

    def end_write(self, session: SqlSession) -> None:
        """Run after every transaction that `begin_write` started, whether or not it committed."""

    def verify_storage(self, session: SqlSession) -> None:
        """Raise the driver's error if this connection's commits would not survive a restart."""

    def exists(self) -> bool:
        """Return False if connecting would create the database."""
        return True

    def owns_file(self, path: Path) -> bool:
        return False

    def try_lock_tables(self, session: SqlSession, tables: Collection[str]) -> bool:
        """Lock all of `tables` or none, without waiting. Return whether they can now be dropped without waiting."""
        return True

    def copy_to_file(self, session: SqlSession, path: Path) -> bool:
        """Write one snapshot to the empty SQLite file `path`. Return False if the database cannot do that itself."""
        return False

    def set_inserts_blocked(self, session: SqlSession, table: Table, is_blocked: bool) -> None:
        """Where inserts do not need the write lock, wait for the open ones into `table` and reject later ones."""

    @contextmanager
    def overwrite_deleted_data(self, session: SqlSession) -> Iterator[None]:
        """Overwrite the rows that the block deletes with zeros, where a client can."""
        yield

    def purge_deleted_data(self, session: SqlSession) -> None:
        """Remove deleted rows from the database's files, where a client can."""

    def set_idle_transaction_timeout(self, lease_seconds: float) -> None:
        """Make the database release the write lock if this process hangs, where it can."""

    def describe_stalled_writer(self) -> str | None:
        """Name the process that holds the write lock without progress, where the database cannot end its transaction.

        It may block for a few seconds.
        """
        return None

    def notify_commit(self, session: SqlSession) -> None:
        """Make the commit of this transaction call back the processes that `listen`."""

    async def listen(self, on_commit: Callable[[], None]) -> None:
        """Call `on_commit` after other processes' commits, until cancelled. Notifications can be lost."""


def parse_lock_timeout(url: URL, default: float) -> float:
    with suppress(ValueError):
        # SQLite treats a timeout that overflows its millisecond counter as 0.
        if 0 <= (seconds := float(str(url.query.get("timeout", default)))) <= 86400:
            return seconds
    raise InvalidConfig("the timeout in the database URL must be a number of seconds, from 0 to 86400")
