"""Runs SQLAlchemy Core statements on a driver's connection, compiling each only once.

`Connection.execute` costs about as much as the rest of a small commit, and would bypass the transaction-local settings
that the PostgreSQL cursor sends. So compiled text goes straight to a cursor, and columns use only native driver types.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Protocol

from msgspec import Struct
from sqlalchemy import BigInteger, ClauseElement, Index, Integer, Table, text
from sqlalchemy.engine.interfaces import DBAPIConnection
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.schema import CreateIndex, CreateTable
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

lazy from .backends.base import Backend

SHARDS = 48
"""The number of shards of a queue. It is divisible by most small worker counts."""
CACHED_TABLES = 256
"""The size of each cache that is keyed by table. Every rebuild creates tables with new names."""


class RowStruct(Struct, array_like=True, gc=False):
    """A row that, unlike a tuple, the garbage collector does not track. A commit allocates thousands."""


type Row = Sequence[Any]
type RowBatch = Sequence[Row] | Sequence[RowStruct]
type Params = Mapping[str, object]

Position = BigInteger().with_variant(Integer(), "sqlite")
"""SQLite uses a primary key as the rowid only if its type is INTEGER."""


class Cursor(Protocol):
    def run(self, sql: str, params: Params) -> Sequence[Row]: ...


class CompiledStatement:
    """A statement, or a function that builds one for a backend, compiled on first use."""

    def __init__(self, source: ClauseElement | Callable[[Backend], ClauseElement]) -> None:
        self._source = source
        self._cache: dict[type[Backend], tuple[str, dict[str, object]]] = {}

    def compile(self, backend: Backend) -> tuple[str, dict[str, object]]:
        """Return the SQL text and the default parameters."""
        if (entry := self._cache.get(type(backend))) is None:
            statement = self._source if isinstance(self._source, ClauseElement) else self._source(backend)
            compiled = statement.compile(dialect=backend.engine.dialect)
            entry = self._cache[type(backend)] = (str(compiled), dict(compiled.params or {}))
        return entry


def cached_statement(build: Callable[..., Any]) -> Callable[..., CompiledStatement]:
    """Turn `build(backend, *args)` into a function of `args` that returns a cached `CompiledStatement`."""
    return lru_cache(CACHED_TABLES)(lambda *args: CompiledStatement(lambda backend: build(backend, *args)))


class SqlSession:
    def __init__(self, backend: Backend, connection: DBAPIConnection) -> None:
        self.backend = backend
        self.connection = connection
        self.cursor = backend.create_cursor(connection)

    def run(self, query: CompiledStatement, **params: object) -> Sequence[Row]:
        sql, constants = query.compile(self.backend)
        return self.run_text(sql, constants | params)

    def run_once(self, statement: ClauseElement) -> Sequence[Row]:
        return self.run(CompiledStatement(statement))

    def run_batch(self, query: CompiledStatement, rows: RowBatch, **params: object) -> Sequence[Row]:
        """Bind `rows` to the query's `values_table`. That can take several statements, so sort them for a read."""
        if not rows:
            return ()
        sql, constants = query.compile(self.backend)
        return self.run_text(sql, {**constants, **self.backend.encode_rows(rows), **params})

    def run_text(self, sql: str, params: Params | None = None) -> Sequence[Row]:
        return self.cursor.run(sql, params or {})

    def create_table(self, table: Table) -> None:
        for statement in _build_create_statements(table):
            self.run(statement)


@lru_cache(CACHED_TABLES)
def _build_create_statements(table: Table) -> list[CompiledStatement]:
    indexes = sorted(table.indexes, key=lambda index: str(index.name))
    return [CompiledStatement(CreateTable(table)), *(CompiledStatement(CreateIndex(index)) for index in indexes)]


class Utf8(FunctionElement[bytes]):
    """A text column as bytes. If the driver decoded it, one invalid value would fail the whole query."""

    inherit_cache = True


@compiles(Utf8)
def _compile_utf8(element: Utf8, compiler: SQLCompiler, **options: Any) -> str:
    column = compiler.process(element.clauses, **options)
    return f"CAST({column} AS BLOB)" if compiler.dialect.name == "sqlite" else f"convert_to({column}, 'UTF8')"


def build_partial_index(name: str, where: str, *columns: str) -> Index:
    """The PostgreSQL backend reads the same option. `postgresql_where` would make every process import that dialect."""
    return Index(name, *columns, sqlite_where=text(where))
