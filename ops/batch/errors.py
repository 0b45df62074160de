"""Collects the errors of a file's rows, and summarises them in a bounded number of lines."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, islice

from ...domain.errors import InvalidInput

MAX_LISTED_ITEMS = 20
MAX_ERROR_LENGTH = 400


class RowErrors:
    def __init__(self) -> None:
        self.by_line: dict[int, str] = {}
        """The first error of each invalid row."""

    def add(self, line: int, error: object) -> None:
        self.by_line.setdefault(line, truncate_text(str(error), MAX_ERROR_LENGTH))

    @contextmanager
    def capture(self, line: int) -> Iterator[None]:
        try:
            yield
        except InvalidInput as error:
            self.add(line, error)

    def format_summary(self) -> Iterator[str]:
        """Yields one line for each distinct error, up to `MAX_LISTED_ITEMS`, and one for the remaining rows."""
        lines_by_error: dict[str, list[int]] = defaultdict(list)
        for line, error in sorted(self.by_line.items()):
            lines_by_error[error].append(line)
        groups = iter(lines_by_error.items())
        for error, lines in islice(groups, MAX_LISTED_ITEMS):
            yield f"{format_line_numbers(lines)}: {error}"
        if remaining_lines := sorted(line for _, lines in groups for line in lines):
            yield f"{format_line_numbers(remaining_lines)}: other errors, which --json lists"


def format_list(items: Iterable[str]) -> str:
    listed = list(items)
    omitted_count = len(listed) - MAX_LISTED_ITEMS
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(truncate_text(item, 60) for item in listed[:MAX_LISTED_ITEMS]) + suffix


def truncate_text(text: str, max_length: int) -> str:
    """Removes the middle, because an error message has its value there and its remedy at the end."""
    return text if len(text) <= max_length else f"{text[: max_length // 2]}...{text[-max_length // 2 :]}"


def format_line_numbers(lines: Sequence[int]) -> str:
    runs = ([line for _, line in run] for _, run in groupby(enumerate(lines), lambda pair: pair[1] - pair[0]))
    ranges = format_list(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"line {ranges}" if len(lines) == 1 else f"lines {ranges}"
