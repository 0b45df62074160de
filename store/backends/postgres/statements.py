"""The commands of a pipeline, and a connection's cache of prepared statements."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from psycopg.abc import Buffer
from psycopg.pq import Format
from psycopg.pq.abc import PGconn

MAX_PLAN_AGE_SECONDS = 2.0
"""A plan is chosen for the tables' sizes, and the server keeps it until their next ANALYZE, however much they grow."""

_PREPARABLE = (b"SELECT", b"INSERT", b"UPDATE", b"DELETE")


class Statement(NamedTuple):
    """The server parses and plans it for each execution."""

    sql: bytes
    values: Sequence[Buffer | None] | None = None
    types: tuple[int, ...] | None = None
    formats: Sequence[Format] | None = None

    def send(self, pgconn: PGconn) -> None:
        pgconn.send_query_params(*self)


class _Prepare(NamedTuple):
    name: bytes
    statement: Statement

    def send(self, pgconn: PGconn) -> None:
        pgconn.send_prepare(self.name, self.statement.sql, self.statement.types)


class _ExecutePrepared(NamedTuple):
    name: bytes
    statement: Statement

    def send(self, pgconn: PGconn) -> None:
        pgconn.send_query_prepared(self.name, self.statement.values, self.statement.formats)


type Command = Statement | _Prepare | _ExecutePrepared
"""The server returns one result for each."""


class StatementCache:
    """Prepared statements are session state, so a connection to a pooler has no cache."""

    def __init__(self) -> None:
        self._names: dict[tuple[bytes, tuple[int, ...] | None], bytes] = {}
        self._name_numbers = count()
        self._expires_at = 0.0

    def build_commands(self, statements: Iterable[Statement]) -> Iterator[Command]:
        """Yield the commands that execute `statements`. If any of them fails, the caller must call `invalidate`."""
        for statement in statements:
            if not statement.sql.startswith(_PREPARABLE):
                yield statement
                continue
            if (now := time.monotonic()) >= self._expires_at:
                self._names, self._expires_at = {}, now + MAX_PLAN_AGE_SECONDS
                yield Statement(b"DEALLOCATE ALL")
            if (name := self._names.get(key := (statement.sql, statement.types))) is None:
                name = self._names[key] = b"sendledger_%d" % next(self._name_numbers)
                yield _Prepare(name, statement)
            yield _ExecutePrepared(name, statement)

    def invalidate(self) -> None:
        """Prepare every statement again, since the server skips a pipeline's commands after an error."""
        self._expires_at = 0.0
