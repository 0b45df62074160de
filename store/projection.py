"""The interface between the store and its projections."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from sqlalchemy import ClauseElement, Column, MetaData, Table, delete, insert, quoted_name, select, update
from sqlalchemy.schema import SchemaItem

from ..domain.tombstone import Tombstone
from .backends.base import Backend
from .changeset import Changeset
from .sql import CACHED_TABLES, Row, RowBatch, RowStruct, SqlSession, cached_statement

type Keys = Sequence[str] | Sequence[int]


def define_table(name: str, *items: SchemaItem, **options: Any) -> Table:
    """Return a projection's table. Its index names get `name` as a prefix, since they must be unique in the schema."""
    table = Table(name, MetaData(), *items, **options)
    for index in table.indexes:
        index.name = quoted_name(f"{name}_{index.name}", None)
    return table


@lru_cache(CACHED_TABLES)
def define_shadow_table(table: Table, suffix: str) -> Table:
    """Return a renamed copy of `table`. It is cached because statements are cached by `Table` object."""
    shadow = table.to_metadata(MetaData(), name=f"{table.name}__{suffix}")
    for index in shadow.indexes:
        index.name = quoted_name(str(index.name).replace(table.name, shadow.name), None)
    return shadow


class _Key(RowStruct):
    key: str | int


def get_key_column(table: Table) -> Column[Any]:
    """Return the column that identifies a row's stream: `id`, or else the smaller `position` of its first event."""
    return table.c.id if "id" in table.c else table.c.position


def get_first_position(stream: Changeset[Any]) -> int:
    """Return the position of a whole stream's first event, which erasure does not change."""
    return stream.after.erasure.position if isinstance(stream.after, Tombstone) else stream.positions[0]


def list_keys(table: Table, streams: Sequence[Changeset[Any]]) -> Keys:
    """Return the values of `get_key_column` for whole streams."""
    return [stream.after.id for stream in streams] if "id" in table.c else list(map(get_first_position, streams))


class Rows:
    """Bulk operations on a table. `keys` are values of `get_key_column`."""

    def __init__(self, session: SqlSession, table: Table) -> None:
        self.session = session
        self.table = table

    def select(self, keys: Keys) -> Sequence[Row]:
        return self.session.run_batch(_build_select(self.table), [_Key(key) for key in sorted(set[Any](keys))])

    def insert(self, rows: RowBatch) -> None:
        self.session.run_batch(_build_insert(self.table), rows)

    def update(self, columns: tuple[str, ...], rows: RowBatch) -> None:
        """Each row is an id, then the new values of `columns`."""
        self.session.run_batch(_build_update(self.table, columns), rows)

    def delete(self, keys: Keys) -> None:
        self.session.run_batch(_build_delete(self.table), [_Key(key) for key in keys])


class Projection(Protocol):
    """A stream's rows depend only on its events, and not on how those were grouped into changesets.

    So a rebuild can apply each stream as one changeset, in any order, and can repeat any of them.
    """

    @property
    def table(self) -> Table: ...

    def apply(self, rows: Rows, changesets: Sequence[Changeset[Any]]) -> None:
        """Update `rows` in the transaction that appends the changesets. Each is for a different stream."""


class SummaryProjection(ABC):
    """A projection that aggregates the table `source`. Its rows span streams, so it has no key column."""

    source: Table

    @abstractmethod
    def subtract_streams(self, rows: Rows, source: Rows, keys: Keys) -> None:
        """Subtract the streams with `keys`, before their rows are deleted from `source`."""

    @abstractmethod
    def find_mismatches(self, session: SqlSession) -> Collection[str]:
        """Describe each difference from `source`. Safe during concurrent writes.

        It must not be a generator, which would run after the connection of `session` has returned to the pool.
        """


type TableSet = Sequence[tuple[Projection, Table]]
"""Each projection with the table to write to: its live table, or a shadow table during a rebuild."""


class ReadModels(NamedTuple):
    version: int
    """Incremented whenever a projection changes, so that older tables are rebuilt and older code stops writing."""
    projections: Sequence[Projection]
    obsolete_tables: frozenset[str] = frozenset()
    """Projection tables of earlier releases, which a rebuild drops."""
    deferred: Sequence[Projection] = ()
    """Updated after the commit of their events. See `store.deferred`."""
    message_positions: Column[int] | None = None
    """The column with each message's first position, to which the tables without an `id` column refer."""

    @property
    def table_names(self) -> set[str]:
        return {projection.table.name for projection in self.projections}

    @property
    def live_tables(self) -> TableSet:
        return [(projection, projection.table) for projection in self.projections]

    @property
    def deferred_tables(self) -> TableSet:
        return [(projection, projection.table) for projection in self.deferred]


def reproject(session: SqlSession, table_set: TableSet, changesets: Sequence[Changeset[Any]]) -> None:
    """Replace the projection rows of whole streams."""
    delete_projection_rows(session, table_set, changesets)
    for projection, table in table_set:
        projection.apply(Rows(session, table), changesets)


def delete_projection_rows(session: SqlSession, table_set: TableSet, streams: Sequence[Changeset[Any]]) -> None:
    rows = {projection.table: Rows(session, table) for projection, table in table_set}
    # Summaries come first, since they read the rows that are deleted.
    for projection, _ in sorted(table_set, key=lambda pair: not isinstance(pair[0], SummaryProjection)):
        if isinstance(projection, SummaryProjection):
            projection.subtract_streams(
                rows[projection.table], rows[projection.source], list_keys(projection.source, streams)
            )
        else:
            rows[projection.table].delete(list_keys(projection.table, streams))


@cached_statement
def _build_insert(backend: Backend, table: Table) -> ClauseElement:
    return insert(table).from_select(list(table.c), backend.values_table(list(table.c)).select())


@cached_statement
def _build_update(backend: Backend, table: Table, columns: tuple[str, ...]) -> ClauseElement:
    values = backend.values_table([table.c[name] for name in ("id", *columns)])
    return update(table).where(table.c.id == values.c.id).values({name: values.c[name] for name in columns})


_build_delete = cached_statement(lambda backend, table: delete(table).where(backend.in_values(get_key_column(table))))
_build_select = cached_statement(lambda backend, table: select(table).where(backend.in_values(get_key_column(table))))
