"""All output of the command line. Control characters are escaped, and no text is interpreted as markup.

A function that returns a bool returns False if the reader has closed the pipe.
"""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TextIO

lazy from rich.console import Console
lazy from rich.padding import Padding
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
lazy from rich.table import Column, Table
lazy from rich.text import Text

from ...domain.formatting import escape_control_characters

_UNLIMITED_WIDTH = 1_000_000


def format_counts[Name: str](counts: Mapping[Name, int]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in counts.items())


def print_lines(*lines: str) -> bool:
    return _write(sys.stdout, "".join(f"{escape_control_characters(line)}\n" for line in lines))


def print_unescaped(text: str) -> bool:
    """For `text` that its own format has already escaped."""
    return _write(sys.stdout, text)


def print_stderr(line: str) -> None:
    _write(sys.stderr, f"{escape_control_characters(line)}\n")


def print_json(objects: Iterable[Mapping[str, object]]) -> bool:
    return print_lines(*map(json.dumps, objects))


def print_styled(line: str, style: str) -> None:
    _print_renderable(Text(escape_control_characters(line), style))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, styles: Iterable[str] = (), indent: int = 0
) -> None:
    """`styles` has one Rich style per row."""
    # Only the last column wraps, so that ids and names can be copied whole.
    columns = [Column(name, no_wrap=name != header[-1], overflow="fold") for name in header]
    table, style = Table(*columns, box=None, pad_edge=False, header_style="dim"), iter(styles)
    for row in rows:
        table.add_row(*(Text(escape_control_characters(str(cell))) for cell in row), style=next(style, ""))
    _print_renderable(Padding(table, (0, 0, 0, indent), expand=False))


@contextmanager
def show_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a `(done, total)` callback, which draws a progress bar if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    columns = (label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _print_renderable(renderable: object) -> None:
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    with console.capture() as captured:
        console.print(renderable)
    _write(sys.stdout, "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))


def _write(stream: TextIO, text: str) -> bool:
    try:
        stream.write(text)
        stream.flush()
    except BrokenPipeError:
        # Keep the command's exit status, and prevent an error from the interpreter's final flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return False
    return True
