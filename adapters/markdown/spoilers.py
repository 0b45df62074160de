"""Finds `||spoilers||` in parsed spans, because the parser has no such syntax."""

import re
from functools import reduce

from .dialect import Dialect
from .placeholders import ESCAPE_SENTINEL
from .spans import CODE, SPOILER, Span, compute_offsets, get_common_marks

SPOILER_OPENER = rf"\|\|(?<![A-Za-z0-9_)\]}}|{ESCAPE_SENTINEL}]..)(?<![^\s(]['\"]..)(?![\s|])"
"""An operator, as in `a || b` or `a||b`, has whitespace after it or an operand before it."""

_SPOILER = re.compile(rf"{SPOILER_OPENER}(?:(?!\|\|)[^\0])++(?<![\s{ESCAPE_SENTINEL}])\|\|(?![A-Za-z0-9_^(|])")

PLAIN_MARKERS = ("||\u2060", "\u2060||")
"""Surround a spoiler in `Part.plain`. The word joiners distinguish them from a literal `||`."""
_PLAIN_SPOILER = re.compile("(.+?)".join(map(re.escape, PLAIN_MARKERS)), re.DOTALL)


def parse_plain_spoilers(text: str) -> list[Span]:
    """Return the spans of `text`, a `Part.plain`, with no marks but its spoilers."""
    pieces = _PLAIN_SPOILER.split(text)
    return [Span(piece, (SPOILER,) if index % 2 else ()) for index, piece in enumerate(pieces) if piece]


def mark_spoilers(spans: list[Span], dialect: Dialect) -> list[Span]:
    """Return `spans` with each pair of markers replaced by a mark. An escaped `|` follows an `ESCAPE_SENTINEL`."""
    matches = list(_SPOILER.finditer("".join(map(_mask_span, spans))))
    if not matches:
        return spans
    offsets = compute_offsets(spans)
    result: list[Span] = []
    index = 0

    def slice_spans(start: int, end: int) -> list[Span]:
        nonlocal index
        pieces = []
        while index < len(spans) and offsets[index] < end:
            span = spans[index]
            if text := span.text[max(0, start - offsets[index]) : end - offsets[index]]:
                pieces.append(Span(text, span.marks, span.role))
            if offsets[index + 1] > end:
                break
            index += 1
        return pieces

    position = 0
    for match in matches:
        result += slice_spans(position, match.start())
        result += _add_mark(slice_spans(match.start() + 2, match.end() - 2), dialect)
        position = match.end()
    return result + slice_spans(position, offsets[-1])


def _mask_span(span: Span) -> str:
    """Return text of the span's length, with NUL where a spoiler cannot continue and no `|` that is literal."""
    kind = span.marks[-1].kind if span.marks else ""
    if span.role not in ("text", "indent") or kind == "code_block":
        return "\0" * len(span.text)
    return "x" * len(span.text) if kind in ("code", "token") else span.text


def _add_mark(spans: list[Span], dialect: Dialect) -> list[Span]:
    common_marks = reduce(get_common_marks, [span.marks for span in spans])
    depth = sum(mark.kind not in ("code", "token") for mark in common_marks)
    result = []
    for span in spans:
        text, inner_marks = span.text, span.marks[depth:]
        if inner_marks[-1:] == (CODE,) and not dialect.styled_code:
            # Code would be visible, so it becomes literal text.
            text, inner_marks = ESCAPE_SENTINEL + ESCAPE_SENTINEL.join(text), inner_marks[:-1]
        result.append(Span(text, (*span.marks[:depth], SPOILER, *inner_marks), span.role))
    return result
