"""Finds the tables in Markdown source, for the platforms that show a table natively and render each cell on its own."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .preprocessor import get_parser

CELL_PREFIX = "x "
"""Keeps a cell such as `-` or `# 1` from being parsed as a block."""


class Table(NamedTuple):
    alignments: Sequence[str]
    """For each column: `Left`, `Center`, `Right` or `None`."""
    rows: list[list[str]]
    """The Markdown of each cell, after `CELL_PREFIX`. The first row is the header."""


def split_at_tables(text: str) -> list[str | Table] | None:
    """Return the top-level tables of `text` and the Markdown around them, or None if the cells would lose content."""
    if "|" not in text:
        return [text]
    source, position, depth = text.encode(), 0, 0
    sections: list[str | Table] = []
    events: Iterator[Any] = iter(get_parser().events_with_range(text))
    for event, location in events:
        match event:
            case {"Start": {"Table": alignments}} if not depth:
                # A cell on its own would lack the definitions of reference links.
                if "]:" in text or (rows := _read_rows(events, source)) is None:
                    return None
                sections += [source[position : location["start"]].decode(), Table(alignments, rows)]
                position = location["end"]
            case {"Start": _}:
                depth += 1
            case {"End": _}:
                depth -= 1
    return [*sections, source[position:].decode()]


def _read_rows(events: Iterator[Any], source: bytes) -> list[list[str]] | None:
    """Consume the events of one table. Return None if a row has cells that the header has no column for."""
    rows: list[list[str]] = [[]]
    cell, position = b"", 0
    for event, location in events:
        match event:
            case {"Start": "TableCell"}:
                cell, position = b"", location["start"]
            case {"Code": _}:
                # Only a table needs a backslash before a pipe in code. Elsewhere the backslash keeps text literal.
                code = source[location["start"] : location["end"]].replace(b"\\|", b"|")
                cell, position = cell + source[position : location["start"]] + code, location["end"]
            case {"End": "TableCell"}:
                cell, position = cell + source[position : location["end"]], location["end"]
                rows[-1].append(CELL_PREFIX + cell.decode().strip())
            case {"End": "TableHead" | "TableRow"}:
                if source[position : location["end"]].strip(b"| \t\r\n"):
                    return None
                rows.append([])
            case {"End": "Table"}:
                break
    return rows[:-1]
