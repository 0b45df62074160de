"""Finds values whose type is not their column's. Only SQLite can store them, and the other checks cannot read them."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import Column, Table, func, or_, select

from ..sql import SqlSession

_STORAGE_CLASSES = {int: "integer", float: "real", str: "text", bytes: "blob"}


def find_type_mismatches(session: SqlSession, table: Table, columns: Iterable[Column[Any]]) -> list[str]:
    """Describe the mismatch, if a row of `table` has one in any of `columns`."""
    if session.backend.enforces_column_types:
        return []
    conditions = [
        column.is_not(None) & (func.typeof(column) != _STORAGE_CLASSES[column.type.python_type]) for column in columns
    ]
    [(row_count,)] = session.run_once(select(func.count()).select_from(table).where(or_(*conditions)))
    return [f"{row_count:,} of the rows of {table.name} have a value of the wrong type"] if row_count else []
