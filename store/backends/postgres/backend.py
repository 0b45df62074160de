"""The PostgreSQL backend. One advisory lock orders commits, and the server disconnects a holder that hangs."""

import asyncio
import hashlib
import os
import re
import secrets
import stat
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import psycopg
from msgspec import json
from psycopg.pq import TransactionStatus
from sqlalchemy import URL, Column, ColumnElement, LargeBinary, Subquery, Table, Text, create_engine, event
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.dialects.postgresql.base import PGDDLCompiler
from sqlalchemy.engine.interfaces import BindTyping
from sqlalchemy.exc import DisconnectionError
from sqlalchemy.pool import ConnectionPoolEntry, PoolProxiedConnection
from sqlalchemy.schema import CreateIndex
from sqlalchemy.sql import any_, bindparam, case, func, literal_column, select

from ....domain.limits import MAX_NAME_LENGTH
from ...sql import SHARDS, Cursor, Params, RowBatch, SqlSession
from ..base import Backend
from ..liveness import LivenessDetector
from .connector import Connector, parse_url
from .cursor import BatchingCursor, Connection, StatementRejected, build_local_settings, is_disconnected
from .full_text import GinIndex
from .liveness import SessionLocks
from .statements import Statement
from .write_lock import build_lock_statement, compute_schema_checksum

MAX_IDLE_TIMEOUT_SECONDS = 5.0
MIN_IDLE_TIMEOUT_SECONDS = 1.0
RECHECK_SECONDS = 0.05
"""A pooled connection that has been idle for longer is checked before use."""
RELISTEN_SECONDS = 0.5
MAX_INDEXED_BYTES = 4 * MAX_NAME_LENGTH + 256

_ESCAPED_NUL = re.compile(r"(\\\\)|\\u0000")
_NOTIFY_SETTINGS = build_local_settings({"synchronous_commit": "off", "lock_timeout": "100ms"})
# The exception block releases the locks that it got, and keeps the transaction usable.
_TRY_LOCK = "DO $$ BEGIN LOCK TABLE {} NOWAIT; EXCEPTION WHEN lock_not_available THEN NULL; END $$"
_HOLDS_LOCK = """SELECT 1 FROM pg_locks
    WHERE pid = pg_backend_pid() AND relation = to_regclass(%(name)s) AND mode = 'AccessExclusiveLock'"""


class _DdlCompiler(PGDDLCompiler):
    """Gives tables and indexes the definitions that they have in SQLite."""

    def visit_create_index(self, create: CreateIndex, *arguments: Any, **options: Any) -> str:
        dialect_options = create.element.dialect_options
        dialect_options["postgresql"]["where"] = dialect_options["sqlite"]["where"]
        return cast(str, super().visit_create_index(create, *arguments, **options))  # type: ignore[no-untyped-call]

    def get_column_specification(self, column: Column[Any], **options: Any) -> str:
        # Bytewise sorting is also faster than by a locale's rules.
        specification: str = super().get_column_specification(column, **options)  # type: ignore[no-untyped-call]
        return f'{specification} COLLATE "C"' if isinstance(column.type, Text) else specification


class Postgres(Backend):
    shards = SHARDS
    supports_notify = True
    begin_snapshot_sql = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    create_insert = staticmethod(insert)
    full_text = GinIndex()
    identity_sql = "SELECT current_database(), CAST(date_part('epoch', pg_postmaster_start_time()) AS text)"

    def __init__(self, url: URL) -> None:
        self._settings = parse_url(url)
        self.name, self.schema = self._settings.name, self._settings.schema
        self._connector = Connector(self._settings)
        self._idle_timeout = MAX_IDLE_TIMEOUT_SECONDS
        self._sender_id = secrets.token_hex(6)
        self.engine = create_engine(
            "postgresql+psycopg://",
            creator=self._connect,
            max_overflow=-1,
            pool_reset_on_return=None,
            use_native_hstore=False,
        )
        # The cursor sends each value's own type. A cast guessed from a placeholder could be too narrow.
        self.engine.dialect.bind_typing = BindTyping.NONE
        self.engine.dialect.ddl_compiler = _DdlCompiler
        event.listen(self.engine, "checkout", _reject_disconnected)
        event.listen(self.engine, "checkin", _discard_open_transaction)

    def _connect(self) -> Connection:
        connection = self._connector.connect()
        self.schema = self._connector.schema
        return connection

    @property
    def _notification_channel(self) -> str:
        """Two schemas that share it cause each other only needless polls."""
        return f"sendledger_{compute_schema_checksum(self.schema)}"

    def set_idle_transaction_timeout(self, lease_seconds: float) -> None:
        self._idle_timeout = min(MAX_IDLE_TIMEOUT_SECONDS, max(MIN_IDLE_TIMEOUT_SECONDS, lease_seconds / 3))

    def create_cursor(self, connection: Any) -> Cursor:
        return self._connector.create_cursor(cast(Connection, cast(PoolProxiedConnection, connection).dbapi_connection))

    def prepare(self, session: SqlSession) -> None:
        def is_missing() -> bool:
            return not session.run_text("SELECT 1 FROM pg_namespace WHERE nspname = %(name)s", {"name": self.schema})

        if self._settings.schema and is_missing():
            self.begin_write(session)
            # IF NOT EXISTS fails on a concurrent CREATE, and needs the CREATE privilege even if the schema exists.
            if is_missing():
                session.run_text(f'CREATE SCHEMA "{self.schema}"')
            session.run_text("COMMIT")

    def begin_write(self, session: SqlSession) -> None:
        # At this level each later statement sees all that the lock's last holder committed.
        session.run_text("BEGIN ISOLATION LEVEL READ COMMITTED")
        session.run_text(
            build_lock_statement(self.schema, self._connector.lock_timeout_milliseconds, self._idle_timeout)
        )
        cursor = self._connector.write_cursors.current = _get_cursor(session)
        # Every commit repeats the same statements. A search's best plan depends on its parameters.
        cursor.use_prepared_statements()

    def list_tables(self, session: SqlSession) -> set[str]:
        query = "SELECT tablename FROM pg_tables WHERE tablename LIKE 'sendledger%%' AND schemaname = %(name)s"
        return {name for (name,) in session.run_text(query, {"name": self.schema})}

    def try_lock_tables(self, session: SqlSession, tables: Collection[str]) -> bool:
        if not (names := [f'"{name}"' for name in self.list_tables(session).intersection(tables)]):
            return True
        session.run_text(_TRY_LOCK.format(", ".join(names)))
        return bool(session.run_text(_HOLDS_LOCK, {"name": names[0]}))

    def set_inserts_blocked(self, session: SqlSession, table: Table, is_blocked: bool) -> None:
        # Unlike a flag in a row, a constraint also applies to a transaction with an older snapshot.
        query = "SELECT 1 FROM pg_constraint WHERE conname = 'ledger_was_moved' AND conrelid = to_regclass(%(name)s)"
        if bool(session.run_text(query, {"name": table.name})) != is_blocked:
            action = "ADD CONSTRAINT {} CHECK (false) NOT VALID" if is_blocked else "DROP CONSTRAINT {}"
            session.run_text(f"ALTER TABLE {table.name} {action.format('ledger_was_moved')}")

    def is_rolled_back(self, error: Exception) -> bool:
        return isinstance(error, StatementRejected)

    def values_table(self, columns: Sequence[Column[Any]]) -> Subquery:
        # JSON rather than an array for each column, which the driver would encode value by value in Python.
        value = func.jsonb_array_elements(bindparam("rows", None)).table_valued("value").c.value
        fields = [
            _convert_json_text(value.op("->>")(literal_column(str(index))), column).label(column.name)
            for index, column in enumerate(columns)
        ]
        return select(*fields).subquery("batch")

    def in_values(self, column: Column[Any]) -> ColumnElement[bool]:
        # Unlike IN, it cannot be planned as a join that reads a table which was empty when last analysed.
        return column == any_(func.array(select(self.values_table([column])).scalar_subquery()))

    def encode_rows(self, rows: RowBatch) -> Params:
        text = json.encode(rows).decode()
        return {"rows": _ESCAPED_NUL.sub(lambda match: match[1] or "\ufffd", text) if "\\u0000" in text else text}

    def create_liveness_detector(self) -> LivenessDetector:
        return SessionLocks(self._connector)

    def get_journal_location(self) -> tuple[Path, str]:
        directory = Path(tempfile.gettempdir(), f"sendledger-calls-{os.geteuid()}")
        directory.mkdir(mode=0o700, exist_ok=True)
        # Any user can create this path first.
        status = directory.lstat()
        if (status.st_uid, status.st_mode & 0o077) != (os.geteuid(), 0) or not stat.S_ISDIR(status.st_mode):
            raise PermissionError(f"{directory} must be a directory of user {os.geteuid()} with mode 0700")
        return directory, hashlib.sha256(f"{self.name} {self.schema}".encode()).hexdigest()[:16] + "-"

    def notify_commit(self, session: SqlSession) -> None:
        # A transaction with a NOTIFY holds a cluster-wide lock until its commit is flushed and replicated
        # (PreCommit_Notify in async.c). So the NOTIFY gets its own transaction, which waits for neither.
        notify = Statement(f"NOTIFY {self._notification_channel}, '{self._sender_id}'".encode())
        _get_cursor(session).after_commit = (_NOTIFY_SETTINGS, notify)

    async def listen(self, on_commit: Callable[[], None]) -> None:
        is_reconnecting = False
        while True:
            with suppress(psycopg.Error):
                if is_reconnecting:
                    await asyncio.to_thread(lambda: self._connector.connect(recheck_pool_mode=True).close())
                if self._connector.pool_mode == "transaction":
                    # A LISTEN would stay on a server connection that other clients use. The caller polls instead.
                    self.supports_notify = False
                    await asyncio.Event().wait()
                await self._receive_notifications(on_commit)
            is_reconnecting = True
            await asyncio.sleep(RELISTEN_SECONDS)

    async def _receive_notifications(self, on_commit: Callable[[], None]) -> None:
        connection = await psycopg.AsyncConnection.connect(self._settings.conninfo, autocommit=True)
        try:
            await connection.execute(f"LISTEN {self._notification_channel}".encode())
            on_commit()
            async for notification in connection.notifies():
                if notification.payload != self._sender_id:
                    on_commit()
        finally:
            await connection.close()


def _get_cursor(session: SqlSession) -> BatchingCursor:
    return cast(BatchingCursor, session.cursor)


def _convert_json_text(text: ColumnElement[Any], column: Column[Any]) -> ColumnElement[Any]:
    if isinstance(column.type, LargeBinary):
        return func.decode(text, literal_column("'base64'"))
    return _truncate_for_index(text.cast(column.type), column)


def _truncate_for_index(value: ColumnElement[Any], column: Column[Any]) -> ColumnElement[Any]:
    """An index rejects a very long value, so one oversized platform id would fail its whole commit group."""
    table = column.table
    is_indexed = table is not None and any(index.columns.contains_column(column) for index in table.indexes)
    if not is_indexed or not isinstance(column.type, Text) or column.name in ("id", "stream"):
        return value
    shortened = func.concat(func.left(value, 100), func.md5(value))
    return case((func.octet_length(value) > MAX_INDEXED_BYTES, shortened), else_=value)


def _reject_disconnected(connection: Connection, entry: ConnectionPoolEntry, _: object) -> None:
    """After a server restart every pooled connection is closed, and each would fail one caller."""
    last_used, entry.info["used"] = entry.info.get("used", 0.0), time.monotonic()
    if entry.info["used"] - last_used > RECHECK_SECONDS and is_disconnected(connection):
        raise DisconnectionError


def _discard_open_transaction(connection: Connection | None, entry: ConnectionPoolEntry) -> None:
    """After an exception inside a read snapshot, the connection's next user would inherit that snapshot."""
    if connection is not None and connection.info.transaction_status != TransactionStatus.IDLE:
        entry.invalidate()
