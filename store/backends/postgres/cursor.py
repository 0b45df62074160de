"""Sends a transaction in as few round trips as it has reads.

All writers wait while one holds the write lock, and each round trip under that lock must also reacquire
the GIL. So a statement that returns no rows is buffered, and is sent with the next read or with the commit.
This uses libpq's pipeline mode directly, since psycopg's API needs a cursor and a socket wait for each statement.
"""

import select
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGconn, PGresult

from ...sql import Params, Row
from .statements import Command, Statement, StatementCache

MAX_BUFFERED_BYTES = 4 << 20

_WITHOUT_ROWS = ("INSERT", "UPDATE", "DELETE", "DO")


class Connection(psycopg.Connection[Any]):
    statement_cache: StatementCache | None = None


def execute_pipeline(connection: Connection, commands: Sequence[Command]) -> list[PGresult]:
    """Returns a result for each command, and one more if the final implicit commit fails.

    There is one Sync message, at the end. So a pooler gives all the statements to one server connection, and those
    outside a transaction block share an implicit transaction. The server skips every statement after an error.
    """
    pgconn = connection.pgconn
    results: list[PGresult] = []
    try:
        pgconn.enter_pipeline_mode()
        for command in commands:
            command.send(pgconn)
        pgconn.pipeline_sync()
        while pgconn.flush():
            _wait_for_socket(pgconn, select.POLLIN | select.POLLOUT)
        while (result := _receive_result(pgconn)) is None or result.status != ExecStatus.PIPELINE_SYNC:
            if result is not None:
                results.append(result)
            if connection.closed:
                raise psycopg.OperationalError("the server closed the connection")
        pgconn.exit_pipeline_mode()
    except BaseException as error:
        if connection.broken:
            # After a failed send, only an unread result says why the server disconnected.
            results += iter(pgconn.get_result, None)
        # Unread results would be taken for those of the next pipeline.
        connection.close()
        if isinstance(error, psycopg.Error) and (message := get_error_message(results)):
            raise psycopg.OperationalError(message) from None
        raise
    return results


def get_error_message(results: Sequence[PGresult]) -> str | None:
    """The primary message of the first error. The other fields can quote row values."""
    for result in results:
        if result.status == ExecStatus.FATAL_ERROR:
            message = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message
            return message.decode(errors="replace")
    return None


def is_disconnected(connection: Connection) -> bool:
    """For an idle connection, which becomes readable only when the server closes it."""
    return connection.closed or _poll_socket(connection.pgconn, select.POLLIN, 0)


def _receive_result(pgconn: PGconn) -> PGresult | None:
    """None separates the results of two statements."""
    while pgconn.is_busy():
        _wait_for_socket(pgconn, select.POLLIN)
    return pgconn.get_result()


def _wait_for_socket(pgconn: PGconn, events: int) -> None:
    _poll_socket(pgconn, events, None)
    pgconn.consume_input()


def _poll_socket(pgconn: PGconn, events: int, timeout_milliseconds: int | None) -> bool:
    poller = select.poll()
    poller.register(pgconn.socket, events)
    return bool(poller.poll(timeout_milliseconds))


class StatementRejected(psycopg.DatabaseError):
    """The server answered with an error and kept the connection, so the transaction did not commit."""


def build_local_settings(settings: Mapping[str, object]) -> Statement:
    """A statement that applies `settings` until the transaction ends. Unlike SET LOCAL it needs no BEGIN."""
    calls = (f"set_config('{name}', ${number}, true)" for number, name in enumerate(settings, 1))
    return Statement(f"SELECT {', '.join(calls)}".encode(), [str(value).encode() for value in settings.values()])


class BatchingCursor:
    def __init__(self, connection: Connection, local_settings: Statement) -> None:
        """`local_settings` runs first in every transaction, explicit or implicit."""
        self.in_transaction = False
        self.after_commit: Sequence[Statement] = ()
        """Sent in the commit's round trip, as a separate transaction whose errors are ignored."""
        self._connection = connection
        self._statement_cache: StatementCache | None = None
        self._local_settings = local_settings
        self._transformer = Transformer(connection)
        self._buffer: list[Statement] = []
        self._buffered_bytes = 0

    def use_prepared_statements(self) -> None:
        """Reuse the plans of the following statements, if the connection allows it."""
        self._statement_cache = self._connection.statement_cache

    def run(self, sql: str, params: Params) -> Sequence[Row]:
        statement = self._bind_parameters(sql, params)
        if sql.startswith("BEGIN"):
            self.in_transaction = True
            self._buffer += [statement, self._local_settings]
            return ()
        if sql in ("COMMIT", "ROLLBACK"):
            after_commit, self.after_commit, self.in_transaction = self.after_commit, (), False
            if sql == "ROLLBACK":
                self._buffer, after_commit = [], ()
            self._buffer.append(statement)
            return self._flush_buffer(after_commit)
        self._buffer += [statement] if self.in_transaction else [self._local_settings, statement]
        self._buffered_bytes += sum(len(value) for value in statement.values or () if value)
        can_buffer = self.in_transaction and sql.startswith(_WITHOUT_ROWS)
        return () if can_buffer and self._buffered_bytes <= MAX_BUFFERED_BYTES else self._flush_buffer()

    def _bind_parameters(self, sql: str, params: Params) -> Statement:
        if not params:
            return Statement(sql.replace("%%", "%").encode())
        numbered_sql, names = _number_placeholders(sql)
        # PostgreSQL text cannot contain NUL. Event payloads escape it, so this changes only projection values.
        values = [value.replace("\0", "\ufffd") if isinstance(value := params[name], str) else value for name in names]
        dumped_values = self._transformer.dump_sequence(values, [PyFormat.AUTO] * len(values))
        return Statement(numbered_sql, dumped_values, self._transformer.types, self._transformer.formats)

    def _flush_buffer(self, optional_statements: Sequence[Statement] = ()) -> Sequence[Row]:
        statements, self._buffer, self._buffered_bytes = self._buffer, [], 0
        cache = self._statement_cache
        commands = statements if cache is None else list(cache.build_commands(statements))
        results = execute_pipeline(self._connection, [*commands, *optional_statements])
        if optional_statements:
            del results[len(commands) :]
        if (message := get_error_message(results)) is not None:
            if cache is not None:
                cache.invalidate()
            raise StatementRejected(message)
        if results[-1].status != ExecStatus.TUPLES_OK:
            return ()
        self._transformer.set_pgresult(results[-1])
        return self._transformer.load_rows(0, results[-1].ntuples, tuple)


class _Placeholders(dict[str, str]):
    def __missing__(self, name: str) -> str:
        return self.setdefault(name, f"${len(self) + 1}")


@lru_cache(maxsize=512)
def _number_placeholders(sql: str) -> tuple[bytes, tuple[str, ...]]:
    """Replaces each `%(name)s` by `$n`. Also returns the names in the order of their numbers."""
    placeholders = _Placeholders()
    return (sql % placeholders).encode(), tuple(placeholders)
