"""The statements that run on a caller's connection. That has its own search path, so they name the schema."""

from functools import cache
from typing import NamedTuple

from sqlalchemy import ClauseElement, Insert, MetaData, Text, bindparam, delete, false, insert, select

from .schema import meta, staged
from .sql import Utf8

LIKE_ESCAPE = "/"


class OutboxStatements(NamedTuple):
    insert: Insert
    """Inserts no row into a ledger that was moved."""
    select_by_stream: ClauseElement
    select_by_payload: ClauseElement
    """Takes a LIKE `pattern`. Both queries return stream ids and payloads, oldest first."""
    acquire_write_lock: ClauseElement
    """For SQLite. Changes no row."""


@cache
def build_statements(schema: str | None) -> OutboxStatements:
    table, meta_table = (source.to_metadata(MetaData(), schema=schema) for source in (staged, meta))  # type: ignore[arg-type]
    columns = [table.c.stream, table.c.state, table.c.contents]
    values = select(*(bindparam(column.name, type_=column.type) for column in columns))
    insert_row = insert(table).from_select(columns, values.where(meta_table.c.moved_to.is_(None)))
    rows = select(table.c.stream, Utf8(table.c.state)).order_by(table.c.number)
    return OutboxStatements(
        insert_row.execution_options(preserve_rowcount=True),
        rows.where(table.c.stream == bindparam("stream", type_=Text)),
        rows.where(table.c.state.like(bindparam("pattern", type_=Text), escape=LIKE_ESCAPE)),
        delete(table).where(false()),
    )
