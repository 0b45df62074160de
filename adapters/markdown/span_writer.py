"""Appends text to a list of spans, and lays it out.

Layout (line breaks between blocks, list markers and indentation) is deferred until content follows, so empty elements
produce nothing.
"""

from sys import intern

from msgspec import Struct

from .dialect import Dialect
from .placeholders import ESCAPE_SENTINEL
from .spans import BLOCKS, Mark, Marks, Span, get_common_marks

_GAPS = [Span("\n" * count, (), "gap") for count in range(3)]
"""The most frequent gaps by their number of line breaks. They are shared, because only a text span is ever modified."""


class OpenList(Struct, gc=False):
    ordered: bool
    mark: Mark | None = None
    next_number: int | None = None
    is_sequential: bool = True


class SpanWriter:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self.has_sentinels = False
        self._spans: list[Span] = []
        self._text_marks: Marks | None = None
        """The marks of the last span if its role is `text`, in which case more text can be merged into it."""
        self._continuations: dict[int, list[str]] = {}
        """The texts that are still to be appended to a span, by its index."""
        self._marks: Marks = ()
        self._indent = ""
        self._lists: list[OpenList] = []
        self._label: list[str] | None = None
        """The text so far of the innermost open link."""
        self._marker: Span | None = None
        """A bullet or number that is deferred until its item has content."""
        self._is_line_started = False
        self._pending_break_count = 0

    def _finish_spans(self) -> list[Span]:
        for index, texts in self._continuations.items():
            self._spans[index].text += "".join(texts)
        return self._spans

    def _mark_escaped(self, text: str, escaped_count: int) -> str:
        """Mark the first `escaped_count` characters for `neutralize_escaped_mentions` and `mark_spoilers`."""
        if not (escaped_count and (self._dialect.get_mention_pattern() or "|" in text)):
            return text
        self.has_sentinels = True
        return ESCAPE_SENTINEL + ESCAPE_SENTINEL.join(text[:escaped_count]) + text[escaped_count:]

    def _add_text(self, text: str, marks: Marks, escaped_count: int = 0) -> None:
        if ESCAPE_SENTINEL in text:
            text = text.replace(ESCAPE_SENTINEL, "")
        if not text:
            return
        if not self._is_line_started:
            self._begin_line(marks)
        if self._label is not None:
            self._label.append(text)
        if escaped_count:
            text = self._mark_escaped(text, escaped_count)
        if marks == self._text_marks:
            self._continuations.setdefault(len(self._spans) - 1, []).append(text)
        else:
            self._spans.append(Span(text, marks))
            self._text_marks = marks

    def _begin_line(self, marks: Marks) -> None:
        self._is_line_started = True
        marker = self._marker
        if marker is None and not self._indent:
            if self._pending_break_count:
                self._flush_line_breaks(marks)
            return
        blocks = marks and tuple([mark for mark in marks if mark.kind in BLOCKS])
        if marker is not None and marker.marks == blocks:
            self._add_marker(marker)
            return
        self._flush_marker()
        self._flush_line_breaks(marks)
        if self._indent and self._label is None and not (blocks and blocks[-1].kind in ("heading", "code_block")):
            indent_marks = blocks if self._text_marks is None else get_common_marks(self._text_marks, marks)
            self._spans.append(Span(self._indent, indent_marks, "indent"))
            self._text_marks = None

    def _flush_line_breaks(self, marks: Marks) -> None:
        count, self._pending_break_count = self._pending_break_count, 0
        if not (count and self._spans):
            return
        if marks and (last_marks := self._spans[-1].marks):
            block_marks = tuple([mark for mark in get_common_marks(last_marks, marks) if mark.serial])
            self._spans.append(Span("\n" * count, block_marks, "gap"))
        else:
            self._spans.append(_GAPS[count] if count < len(_GAPS) else Span("\n" * count, (), "gap"))
        self._text_marks = None

    def _add_marker(self, marker: Span) -> None:
        self._marker = None
        self._flush_line_breaks(marker.marks)
        self._spans.append(marker)
        self._text_marks = marker.marks if marker.role == "text" else None

    def _flush_marker(self) -> None:
        """Add the deferred marker, if there is one, on a line of its own."""
        if (marker := self._marker) is not None:
            role = marker.role if marker.role == "text" else "odd_marker"
            self._add_marker(Span(intern(marker.text.rstrip()), marker.marks, role))
            self._lists[-1].is_sequential = False
            self._pending_break_count = 1
