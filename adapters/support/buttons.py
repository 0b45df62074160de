"""Limits and layout of buttons, for platforms on which they may take several messages."""

from collections.abc import Callable
from itertools import batched, chain

from ...domain.content import Button, ButtonRows
from ...domain.errors import InvalidMessage
from ..markdown.size_limit import measure_length

MAX_BUTTONS = 100
MAX_LABEL_LENGTH = 1000
_MAX_ROW_WIDTH = 3


def validate_buttons(rows: ButtonRows) -> None:
    """Raise `InvalidMessage` if `rows` exceed the limits of a channel that spreads buttons over several messages."""
    buttons = list(chain.from_iterable(rows))
    if len(buttons) > MAX_BUTTONS:
        raise InvalidMessage(f"this channel allows at most {MAX_BUTTONS} buttons, got {len(buttons)}")
    if (length := max((len(button.label) for button in buttons), default=0)) > MAX_LABEL_LENGTH:
        raise InvalidMessage(f"a button's label can have at most {MAX_LABEL_LENGTH} characters, got {length}")


def count_utf16_units(text: str) -> int:
    return measure_length(text, "utf16")


def truncate_label(label: str, limit: int) -> str:
    """Return `label` in at most `limit` UTF-16 units, with an ellipsis if it is truncated."""
    if count_utf16_units(label) <= limit:
        return label
    return label.encode("utf-16-le")[: 2 * (limit - 1)].decode("utf-16-le", "ignore") + "…"


def paginate_rows(
    rows: ButtonRows, measure_row: Callable[[tuple[Button, ...]], int], max_size: int
) -> list[ButtonRows]:
    """Wrap wide `rows`, and divide them into pages in which the sum of `measure_row` is at most `max_size`."""
    pages: list[ButtonRows] = []
    free_size = 0
    for row in (part for wide_row in rows for part in batched(wide_row, _MAX_ROW_WIDTH, strict=False)):
        if (size := measure_row(row)) > free_size:
            pages.append(())
            free_size = max_size
        pages[-1] += (row,)
        free_size -= size
    return pages
