"""Runs statements on the caller's connection: SQLAlchemy's, Django's, psycopg's or sqlite3's.

The driver's exceptions are not translated, because they abort the caller's transaction.
"""

import sqlite3
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cache
from inspect import isawaitable, iscoroutinefunction
from typing import Any

from sqlalchemy import URL, ClauseElement, Connection, Insert, literal_column
lazy import psycopg

from ..domain.errors import InvalidInput
from ..store.sql import Row

type Parameters = Mapping[str, object]


class CallerConnection(ABC):
    """Its methods suspend only if the wrapped connection is asynchronous."""

    def __init__(self, connection: Any, dialect_name: str) -> None:
        self._connection = connection
        self.dialect_name = dialect_name

    @abstractmethod
    async def execute(self, statement: ClauseElement, parameters: Parameters) -> Sequence[Row]:
        """Return the rows of `statement` as tuples, or no rows if it is not a query."""

    @abstractmethod
    async def insert(self, statement: Insert, parameters: Parameters) -> int:
        """Return the number of inserted rows."""


async def wrap_connection(connection: Any, *, allows_async: bool) -> CallerConnection:
    """Raises `InvalidInput` for an unsupported type."""
    if not allows_async and iscoroutinefunction(getattr(type(connection), "commit", None)):
        raise InvalidInput("connection is asynchronous: `await` the method of the same name without `_sync`")
    if hasattr(type(connection), "get_bind"):  # A SQLAlchemy session.
        connection = await _await_if_needed(connection.connection())
    if isinstance(connection, Connection) or hasattr(type(connection), "sync_connection"):
        return _SqlAlchemyConnection(connection, connection.dialect.name)
    if isinstance(connection, sqlite3.Connection):
        return _Sqlite3Connection(connection, "sqlite")
    if "psycopg" in sys.modules and isinstance(connection, psycopg.Connection | psycopg.AsyncConnection):
        return _PsycopgConnection(connection, "postgresql")
    if hasattr(connection, "in_atomic_block"):
        return _DbApiConnection(connection, connection.vendor)
    expected = "a SQLAlchemy connection or session, or a connection of Django, psycopg 3 or sqlite3"
    raise InvalidInput(f"connection must be {expected}, not {type(connection).__name__}")


class _SqlAlchemyConnection(CallerConnection):
    async def execute(self, statement: ClauseElement, parameters: Parameters) -> Sequence[Row]:
        result = await _await_if_needed(self._connection.execute(statement, parameters))
        return list(map(tuple, result)) if result.returns_rows else []

    async def insert(self, statement: Insert, parameters: Parameters) -> int:
        return int((await _await_if_needed(self._connection.execute(statement, parameters))).rowcount)


class _DbApiConnection(CallerConnection):
    """A synchronous DB-API connection, such as Django's."""

    _paramstyle = "pyformat"

    def _create_cursor(self) -> Any:
        return self._connection.cursor()

    async def execute(self, statement: ClauseElement, parameters: Parameters) -> Sequence[Row]:
        with self._create_cursor() as cursor:
            cursor.execute(_compile_statement(statement, self.dialect_name, self._paramstyle), parameters)
            return list(cursor.fetchall()) if cursor.description else []

    async def insert(self, statement: Insert, parameters: Parameters) -> int:
        with self._create_cursor() as cursor:
            cursor.execute(_compile_statement(statement, self.dialect_name, self._paramstyle), parameters)
            return int(cursor.rowcount)


class _Sqlite3Connection(_DbApiConnection):
    _paramstyle = "named"

    def _create_cursor(self) -> Any:
        # Unlike `Connection.cursor`, the constructor does not copy the connection's `row_factory`.
        return closing(sqlite3.Cursor(self._connection))


class _PsycopgConnection(CallerConnection):
    async def execute(self, statement: ClauseElement, parameters: Parameters) -> Sequence[Row]:
        # The connection's `cursor_factory` may expect other placeholders, and its `row_factory` returns any type.
        is_async = isinstance(self._connection, psycopg.AsyncConnection)
        cursor_type: Any = psycopg.AsyncCursor if is_async else psycopg.Cursor
        cursor = cursor_type(self._connection, row_factory=psycopg.rows.tuple_row)
        try:
            sql = _compile_statement(statement, self.dialect_name, "pyformat")
            await _await_if_needed(cursor.execute(sql, parameters))
            return list(await _await_if_needed(cursor.fetchall()))
        finally:
            await _await_if_needed(cursor.close())

    async def insert(self, statement: Insert, parameters: Parameters) -> int:
        # In pipeline mode, `rowcount` is unknown until a fetch.
        return len(await self.execute(_add_returning(statement), parameters))


async def _await_if_needed(result: Any) -> Any:
    return await result if isawaitable(result) else result


@cache
def _add_returning(statement: Insert) -> Insert:
    return statement.returning(literal_column("1"))


@cache
def _compile_statement(statement: ClauseElement, dialect_name: str, paramstyle: str) -> str:
    dialect: Any = URL.create(dialect_name).get_dialect()
    return str(statement.compile(dialect=dialect(paramstyle=paramstyle)))
