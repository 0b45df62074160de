"""Formats a table as aligned monospace text."""

from collections.abc import Sequence
from unicodedata import combining, east_asian_width

MAX_COLUMN_WIDTH = 40
"""A longer cell overflows, so that it does not pad every other row."""
MAX_PADDED_SIZE = 100_000
"""A larger table that would be mostly padding is not aligned."""


def format_table(rows: list[list[str]], alignments: Sequence[str]) -> str:
    widths = [1] * max(map(len, rows))
    for row in rows:
        for column, width in enumerate(map(_measure_width, row)):
            if width > widths[column]:
                widths[column] = min(width, MAX_COLUMN_WIDTH)
    excess_size = sum(widths) * len(rows) - MAX_PADDED_SIZE
    if excess_size > 0 and excess_size > 2 * sum(len(cell) + 3 for row in rows for cell in row):
        widths = [1] * len(widths)
    alignments = [*alignments, *["None"] * (len(widths) - len(alignments))]
    lines = [" | ".join(map(_pad_cell, row, widths, alignments, strict=False)).rstrip() for row in rows]
    lines.insert(1, "-+-".join("-" * width for width in widths))
    return "\n".join(lines)


def _measure_width(cell: str) -> int:
    if cell.isascii():
        return len(cell)
    return sum(2 if east_asian_width(char) in "WF" else 1 for char in cell if not combining(char) and char != "\u200b")


def _pad_cell(cell: str, width: int, alignment: str) -> str:
    padding = width - _measure_width(cell)
    left = padding if alignment == "Right" else padding // 2 if alignment == "Center" else 0
    return " " * left + cell + " " * (padding - left)
