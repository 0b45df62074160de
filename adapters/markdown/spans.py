"""The parsed form of a text: a flat list of spans, so that any slice can be serialized on its own."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, groupby
from typing import Literal

from msgspec import Struct

type Role = Literal["text", "gap", "indent", "marker", "odd_marker"]
"""Text, or layout: the breaks between blocks, a list's indentation, and its bullets and numbers.

An `odd_marker` is one that Markdown cannot reproduce, such as a number out of sequence.
"""


class Mark(Struct, frozen=True, gc=False):
    """A style, link, token or block that covers some spans. The text of a token's span is its plain form."""

    kind: str
    detail: str = ""
    """A link's URL, a token's markup, a code block's language, a heading's level or an item's number."""
    serial: int = 0
    """Distinguishes adjacent elements of the same kind."""


type Marks = tuple[Mark, ...]


class Span(Struct, gc=False):
    text: str
    marks: Marks = ()
    """Outermost first."""
    role: Role = "text"


type Element = tuple[Mark, int, int]
"""A mark, with the start and end index of the spans that it covers."""

STYLES = frozenset({"bold", "italic", "strike"})
BLOCKS = frozenset({"quote", "list", "item", "heading", "code_block"})
LIST_KINDS = frozenset({"list", "item"})
CODE_KINDS = frozenset({"code", "code_block"})
CODE = Mark("code")
SPOILER = Mark("spoiler")
"""It is not in `STYLES`, because it must remain when those are dropped."""


def get_link(span: Span) -> Mark | None:
    """Return the link or token that covers `span`. Neither is ever split."""
    for mark in span.marks:
        if mark.kind in ("link", "token"):
            return mark
    return None


def join_texts(spans: list[Span]) -> str:
    return "".join([span.text for span in spans])


def compute_offsets(spans: list[Span]) -> Sequence[int]:
    """Return the start of each span in their joined text, and then its length."""
    return array("q", accumulate([len(span.text) for span in spans], initial=0))


def get_common_marks(first: Marks, second: Marks) -> Marks:
    if first == second:
        return first
    size = len(first) if len(first) < len(second) else len(second)
    while first[:size] != second[:size]:
        size -= 1
    return first[:size]


def find_elements(spans: list[Span]) -> list[Element]:
    """Return the elements of `spans`. Each follows the elements inside it."""
    elements: list[Element] = []
    starts: list[int] = []
    open_marks: Marks = ()
    for index, marks in enumerate([*[span.marks for span in spans], ()]):
        if marks is open_marks:
            continue
        depth = len(get_common_marks(open_marks, marks)) if marks and open_marks else 0
        while len(starts) > depth:
            start = starts.pop()
            elements.append((open_marks[len(starts)], start, index))
        while len(starts) < len(marks):
            starts.append(index)
        open_marks = marks
    return elements


def remove_marks(spans: Iterable[Span], should_remove: Callable[[Mark], bool]) -> list[Span]:
    """Return `spans` without the matching marks, and merge adjacent spans whose format becomes equal."""

    def get_format(span: Span) -> tuple[Marks, Role]:
        return tuple(mark for mark in span.marks if not should_remove(mark)), span.role

    return [Span("".join(span.text for span in group), *key) for key, group in groupby(spans, get_format)]


def format_url_suffix(label: str, url: str) -> str:
    """Return the text that follows `label` when its link is written as plain text."""
    return "" if not url or url in (label, f"mailto:{label}") else f" ({url})"
