"""Binds many rows to one statement, as a `VALUES` list.

That takes a third of the time of a JSON array. `executemany` would reacquire the GIL for every row.
"""

import re
import sqlite3
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import batched
from typing import Any

from msgspec.structs import astuple

from ...sql import Row, RowStruct

MAX_ROWS = 512
"""For one statement, which stays within SQLite's limit of 32,766 parameters."""
CACHED_STATEMENTS = 512

_PARAMETER = re.compile(r":(\w+)")
_VALUES_PLACEHOLDER = re.compile(r"VALUES :rows_of_(\d+)")


def format_values_placeholder(width: int) -> str:
    """Return the placeholder for rows of `width` columns. They are padded, so the statement needs `LIMIT :count`."""
    return f"(VALUES :rows_of_{width})"


class MultiRowCursor:
    def __init__(self, cursor: sqlite3.Cursor) -> None:
        self._cursor = cursor

    def run(self, sql: str, params: Mapping[str, Any]) -> Sequence[Row]:
        if (rows := params.get("rows")) is None:
            return self._cursor.execute(sql, params).fetchall()
        if len(rows) > MAX_ROWS:
            chunks = batched(rows, MAX_ROWS, strict=False)
            return [row for chunk in chunks for row in self.run(sql, {**params, "rows": chunk})]
        text, names, value_count = _expand_placeholders(sql, _PADDED_ROW_COUNTS[len(rows)])
        values: list[object] = []
        for name in names:
            if name.startswith("rows_of_"):
                end = len(values) + value_count
                for row in map(astuple, rows) if rows and isinstance(rows[0], RowStruct) else rows:
                    values += row
                values += [0] * (end - len(values))
            else:
                values.append(len(rows) if name == "count" else params[name])
        return self._cursor.execute(text, values).fetchall()


def _round_up_row_count(count: int) -> int:
    """Rounds up to two significant bits, so that few sizes of each statement are ever prepared."""
    step = 1 << max(0, count.bit_length() - 2)
    return max(1, -(-count // step) * step)


_PADDED_ROW_COUNTS = [_round_up_row_count(count) for count in range(MAX_ROWS + 1)]


@lru_cache(CACHED_STATEMENTS)
def _expand_placeholders(sql: str, row_count: int) -> tuple[str, list[str], int]:
    """Return the SQL with positional parameters, the original parameter names, and the number of row values."""
    [width] = map(int, _VALUES_PLACEHOLDER.findall(sql))
    row = f"({','.join('?' * width)})"
    text = _VALUES_PLACEHOLDER.sub(f"VALUES {','.join([row] * row_count)}", sql)
    return _PARAMETER.sub("?", text), _PARAMETER.findall(sql), row_count * width
