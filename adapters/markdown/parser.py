"""Converts pyromark's events into a flat list of spans.

Each span carries the marks of all the elements that enclose it. Elements that the dialect lacks are degraded here: a
heading to bold, a link to its label and URL, and a table to a code block.
"""

import re
import textwrap
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

from .dialect import Dialect
from .emphasis import get_literal_delimiter
from .indentation import get_indentation, get_line_prefix
from .mentions import neutralize_code_mentions, neutralize_escaped_mentions, neutralize_mentions, renders_as_prose
from .placeholders import DELIMITER, ESCAPE_SENTINEL, Placeholders
from .preprocessor import escape_ambiguous_syntax, get_parser
from .span_writer import OpenList, SpanWriter
from .spans import CODE, STYLES, Mark, Marks, Role, Span, format_url_suffix, join_texts
from .spoilers import mark_spoilers
from .tables import format_table
from .user_mentions import MENTION_LINK, parse_mention_url

type _Finish = Callable[[], object] | None

MAX_NESTING_DEPTH = 12
"""Deeper blocks are flattened, which bounds the work for each span."""
HORIZONTAL_RULE = "———"

_STYLES = {"Strong": Mark("bold"), "Emphasis": Mark("italic"), "Strikethrough": Mark("strike")}
_CODE_MARKS = (CODE,)
_LANGUAGE = re.compile(r"[\w+#.-]{0,32}", re.ASCII)
_BACKSLASH = ord("\\")
_NUMBER = re.compile(rb"[\s>]*(\d+)([.)])")


def _skip_end() -> None:
    """A marker that is never called. A handler returns it if it has read its element's End event."""


def parse(text: str, dialect: Dialect, mentions: bool) -> list[Span]:
    """Return the spans of the Markdown `text`, without the mentions that are escaped or in unformatted code."""
    if not dialect.parses_markdown:
        return _parse_verbatim(text, dialect, mentions)
    builder = _SpanBuilder(text, dialect, mentions)
    spans = builder.read()
    has_spoilers = "||" in text and "spoiler" in dialect.styles
    if has_spoilers:
        spans = mark_spoilers(spans, dialect)
    if builder.has_sentinels or has_spoilers:
        spans = neutralize_escaped_mentions(spans, dialect, mentions)
    if not builder.has_code or dialect.always_marks_code:
        return spans
    return neutralize_code_mentions(spans, join_texts(spans), dialect, mentions, partial(renders_as_prose, dialect))


def _parse_verbatim(text: str, dialect: Dialect, mentions: bool) -> list[Span]:
    """Return `text` unparsed, except for the links that `mention` created."""
    spans, position = [], 0
    for link in (*MENTION_LINK.finditer(text), None):
        spans.append(Span(text[position : link and link.start()].replace("\\", "\\" + ESCAPE_SENTINEL)))
        if link:
            spans += _SpanBuilder(link[0], dialect, mentions).read()
            position = link.end()
    return neutralize_escaped_mentions(spans, dialect, mentions)


@lru_cache(maxsize=1024)
def _format_marker(indent: str, symbol: str) -> tuple[str, str]:
    """Return an item's marker and the indentation of its content. The cache lets equal items share the strings."""
    return indent + symbol, indent + " " * len(symbol)


class _SpanBuilder(SpanWriter):
    """Reads the events. Each of `_START_HANDLERS` returns the callback for its End event, None or `_skip_end`."""

    def __init__(self, text: str, dialect: Dialect, mentions: bool) -> None:
        super().__init__(dialect)
        self._placeholders = Placeholders()
        self._restore = self._placeholders.restore
        text = escape_ambiguous_syntax(text, dialect.tokens, self._placeholders)
        self._events: Iterator[Any] = iter(get_parser().events_with_range(text))
        self._source = text.encode()
        self._mentions = mentions
        self._has_backslashes = "\\" in text
        self.has_code = self._is_line_indented = False
        self._first_prefix: bytes | None = None
        """The container markers in the current block's first line. It is read when a later line needs it."""
        self._block_start = self._content_end = self._text_end = 0
        self._open_elements: list[tuple[Marks, str, _Finish]] = []
        """For each open element: the marks and indentation to restore at its end, and a callback to run first."""

    def read(self) -> list[Span]:
        open_elements, has_backslashes = self._open_elements, self._has_backslashes
        for event, location in self._events:
            if type(event) is str:
                self._add_break(event, location)
            elif "Text" in event:
                escaped_count = self._count_escaped(location) if has_backslashes else 0
                if DELIMITER in (text := event["Text"]):
                    self._add_hidden_text(text, escaped_count)
                else:
                    self._add_text(text, self._marks, escaped_count)
                self._content_end = location["end"]
            elif "End" in event:
                marks, indent, finish = open_elements.pop()
                if finish is not None:
                    finish()
                self._marks, self._indent = marks, indent
            elif "Start" in event:
                name, detail = event["Start"], None
                if type(name) is dict:
                    name, detail = name.popitem()
                marks, indent = self._marks, self._indent
                if (finish := _START_HANDLERS[name](self, name, detail, location)) is not _skip_end:
                    open_elements.append((marks, indent, finish))
            else:
                self._add_code(self._restore(event.popitem()[1]))
                self._content_end = location["end"]
        return self._finish_spans()

    def _count_escaped(self, location: Any) -> int:
        """Return 1 if a Text event starts with an escaped character, whose backslash is in no event's range, else 0."""
        start, previous_end, self._text_end = location["start"], self._text_end, location["end"]
        return 1 if start > previous_end and self._source[start - 1] == _BACKSLASH else 0

    def _read_destination(self, detail: Any, location: Any) -> tuple[str, bool]:
        """Return a link's URL, or "" for an escaped mention, and whether it has escaped characters."""
        url = self._restore(detail["dest_url"])
        if not self._has_backslashes:
            return url, False
        start, end = location["start"], location["end"]
        is_escaped = self._source.find(b"\\", max(start, self._source.rfind(b"](", start, end)), end) >= 0
        return "" if is_escaped and (parse_mention_url(url) or self._dialect.is_mention_link(url)) else url, is_escaped

    def _add_hidden_text(self, text: str, escaped_count: int) -> None:
        """Add `text`, which has placeholders. What they hide is literal like an escaped value, except for a token."""
        for index, (piece, is_token) in enumerate(self._placeholders.split(text)):
            if is_token and self._label is None:
                self._add_token(piece, self._dialect.token(piece))
            else:
                self._add_text(piece, self._marks, len(piece) if index % 2 and not is_token else escaped_count)
            escaped_count = 0

    def _add_token(self, text: str, markup: str | None, escaped_count: int = 0) -> None:
        """Add `text`, which is sent as `markup` unless that is None."""
        if not self._is_line_started:
            self._begin_line(self._marks)
        token = () if markup is None else (Mark("token", markup, len(self._spans) + 1),)
        self._add_text(text, self._marks + token, escaped_count)

    def _add_mention(self, user_id: str, is_image: bool) -> None:
        if is_image:
            # The exclamation mark belongs to the preceding text.
            self._add_text("!", self._marks)
        name, dialect = self._read_label().strip().removeprefix("@") or user_id, self._dialect
        inner = dialect.prose(neutralize_mentions(name, dialect, mentions=self._mentions, in_link=True), False)
        markup = dialect.mention_user(inner, user_id) if self._label is None else None
        self._add_token(f"@{name}", markup, len(name) + 1)

    def _read_label(self) -> str:
        """Consume the events of the current link, and return its text."""
        pieces, depth = [], 1
        for event, _ in self._events:
            if type(event) is str:
                pieces.append(" ")
            elif (depth := depth + ("Start" in event) - ("End" in event)) == 0:
                break
            else:
                pieces.append(event.get("Text") or event.get("Code", ""))
        return self._restore("".join(pieces))

    def _start_block(self, start: int) -> None:
        """Preserve the number of line breaks that precede a block in the source."""
        if self._marker is None and self._spans:
            break_count = self._source.count(b"\n", self._content_end, start) or 1
            if break_count > self._pending_break_count:
                self._pending_break_count = break_count
        self._block_start = self._content_end = start
        self._is_line_started = self._is_line_indented = False
        self._first_prefix = None

    def _add_break(self, event: str, location: Any) -> None:
        if event == "Rule":
            self._start_block(location["start"])
            self._add_text(HORIZONTAL_RULE, self._marks)
            self._content_end = location["end"] - 1
        else:
            self._add_text("\n", self._marks)
            self._is_line_started = self._is_line_indented = False
            if self._source[location["end"] : location["end"] + 1] in b" \t>":
                self._add_indentation(location["end"])

    def _add_indentation(self, line_start: int) -> None:
        if self._first_prefix is None:
            prefix = get_line_prefix(self._source, self._block_start)
            self._first_prefix = prefix if self._lists or b">" in prefix else b""
        if indentation := get_indentation(self._source, line_start, self._first_prefix):
            self._add_text(indentation, self._marks)
            self._is_line_indented = True

    def _add_code(self, text: str) -> None:
        marks, self.has_code = self._marks, True
        if not marks:
            self._add_text(text, _CODE_MARKS)
            return
        if self._dialect.styled_code:
            marks = (*marks, CODE)
        elif not any(mark.kind == "link" for mark in marks):
            marks = (*[mark for mark in marks if mark.kind not in STYLES], CODE)
        # Without the code mark, the text is literal like an escaped value.
        self._add_text(text, marks, 0 if marks[-1:] == _CODE_MARKS else len(text))

    def _start_paragraph(self, name: str, detail: Any, location: Any) -> _Finish:
        self._start_block(start := location["start"])
        if not self._open_elements and self._source.endswith(b"  ", 0, start):
            self._add_indentation(self._source.rfind(b"\n", 0, start) + 1)
        return None

    def _start_emphasis(self, name: str, detail: Any, location: Any) -> _Finish:
        if delimiter := get_literal_delimiter(self._source, location["start"], location["end"], name):
            self._add_text(delimiter, self._marks)
            return partial(self._add_text, delimiter, self._marks)
        self._add_style(_STYLES[name])
        return None

    def _start_code_block(self, name: str, detail: Any, location: Any) -> _Finish:
        start = location["start"]
        continues_text = detail == "Indented" and self._is_line_indented
        self._start_block(start)
        language, text = ("", self._read_table(detail)) if name == "Table" else self._read_code_block(detail)
        if continues_text:
            text = textwrap.indent(text, "    ")
            self._add_text(text, self._marks, len(text))
        elif text.strip():
            self.has_code = True
            self._add_text(text, (*self._marks, Mark("code_block", language, start + 1)))
        self._content_end = location["end"] - 1
        return _skip_end

    def _start_list(self, name: str, detail: Any, location: Any) -> _Finish:
        if self._marker is not None:
            self._start_block(location["start"])
            self._flush_marker()
        self._lists.append(OpenList(detail is not None))
        return self._lists.pop

    def _start_heading(self, name: str, detail: Any, location: Any) -> _Finish:
        self._start_block(start := location["start"])
        if self._dialect.headings:
            self._marks += (Mark("heading", detail["level"][1], start + 1),)
        else:
            self._add_style(_STYLES["Strong"])
        return partial(self._set_content_end, location["end"] - 1)

    def _start_quote(self, name: str, detail: Any, location: Any) -> _Finish:
        self._start_block(start := location["start"])
        if len(self._marks) < MAX_NESTING_DEPTH and (
            self._dialect.nested_quotes or all(mark.kind != "quote" for mark in self._marks)
        ):
            self._marks += (Mark("quote", "", start + 1),)
            self._indent = ""
        return None

    def _set_content_end(self, position: int) -> None:
        self._content_end = position

    def _start_item(self, name: str, detail: Any, location: Any) -> _Finish:
        self._start_block(start := location["start"])
        parent_list = self._lists[-1]
        number, symbol = "", "• "
        if parent_list.ordered and (match := _NUMBER.match(self._source, start)):
            number = match[1].decode()
            symbol = f"{number}{match[2].decode()} "
            if parent_list.next_number not in (None, int(number)):
                parent_list.mark, parent_list.is_sequential = None, False
            parent_list.next_number = int(number) + 1
        if len(self._marks) >= MAX_NESTING_DEPTH or len(self._lists) > MAX_NESTING_DEPTH // 2:
            self._marker = Span(self._indent + symbol, self._marks)
        else:
            if self._dialect.block_tags:
                parent_list.mark = parent_list.mark or Mark("list", "", start + 1)
                self._marks += (parent_list.mark, Mark("item", number, start + 1))
            role: Role = "marker" if parent_list.is_sequential else "odd_marker"
            text, self._indent = _format_marker(self._indent, symbol)
            self._marker = Span(text, self._marks, role)
        return self._flush_marker

    def _add_style(self, style: Mark) -> None:
        if style.kind in self._dialect.styles and style not in self._marks:
            self._marks += (style,)

    def _start_link(self, name: str, detail: Any, location: Any) -> _Finish:
        url, is_escaped = self._read_destination(detail, location)
        if user_id := parse_mention_url(url):
            self._add_mention(user_id, name == "Image")
            self._content_end = location["end"]
            return _skip_end
        dialect = self._dialect
        if not self._is_line_started:
            self._begin_line(self._marks)
        outer_label = self._label
        label: list[str] = []
        is_link = outer_label is None and dialect.links and dialect.allows_link(url)
        if is_escaped and self._mentions and dialect.mentions_in_urls:
            is_link = is_link and neutralize_mentions(url, dialect, mentions=True) == url
        if is_link:
            self._marks += (Mark("link", url, location["start"] + 1),)
        self._label = label

        def finish() -> None:
            label_text = "".join(label)
            self._label = outer_label
            if outer_label is not None and label_text:
                outer_label.append(label_text[:1])
            if not label_text.strip():
                self._add_text(url, self._marks, len(url) if is_escaped else 0)
            elif not is_link:
                suffix = format_url_suffix(label_text, url)
                self._add_text(suffix, self._marks, len(suffix) if is_escaped else 0)

        return finish

    def _read_code_block(self, kind: Any) -> tuple[str, str]:
        info = "" if kind == "Indented" else self._restore(kind["Fenced"])
        # An info string that is not a language name is content.
        language, lines = (info, []) if _LANGUAGE.fullmatch(info) else ("", [*info.split("\r"), "\n"])
        for event, _ in self._events:
            if "End" in event:
                break
            lines.append(event["Text"])
        return language, self._restore("".join(lines)).strip("\n")

    def _neutralize_cell(self, text: str) -> str:
        if ESCAPE_SENTINEL not in text:
            return text
        return neutralize_escaped_mentions([Span(text)], self._dialect, self._mentions)[0].text

    def _read_table(self, alignments: Any) -> str:
        rows: list[list[str]] = [[]]
        cell: list[str] = []
        links: list[tuple[int, str, bool]] = []
        cell_end = 0
        for event, location in self._events:
            name, detail = event.popitem()
            if name == "Text" or name == "Code":
                escaped_count = self._count_escaped(location) if self._has_backslashes and name == "Text" else 0
                text = self._restore(detail)
                cell.append(self._mark_escaped(text, len(text) if DELIMITER in detail else escaped_count))
            elif detail == "TableCell":
                if name == "End":
                    rows[-1].append(" ".join(self._neutralize_cell("".join(cell)).split()))
                    cell, cell_end = [], location["end"]
            elif name == "Start" and type(detail) is dict:
                url, is_escaped = self._read_destination(next(iter(detail.values())), location)
                if parse_mention_url(url):
                    label = "@" + self._read_label().removeprefix("@")
                    cell.append(self._mark_escaped(label, len(label)))
                else:
                    links.append((len(cell), url, is_escaped))
            elif type(detail) is str and detail in _STYLES:
                # A code block has no styles, so strikethrough keeps its markers to preserve its meaning.
                delimiter = get_literal_delimiter(self._source, location["start"], location["end"], detail)
                cell.append(delimiter or ("~~" if detail == "Strikethrough" else ""))
            elif name == "Start":
                continue
            elif detail in ("Link", "Image"):
                first, url, is_escaped = links.pop()
                suffix = format_url_suffix(cell[first] if len(cell) == first + 1 else "", url)
                cell.append(self._mark_escaped(suffix, len(suffix) if is_escaped else 0))
            elif detail in ("TableHead", "TableRow"):
                # The parser drops the cells that the header has no column for.
                extra_cells = self._restore(self._source[cell_end : location["end"]].decode())
                if extra_cells := extra_cells.strip("| \t\n"):
                    rows[-1].append(self._neutralize_cell(extra_cells.replace("\\", "\\" + ESCAPE_SENTINEL)))
                rows.append([])
            elif detail == "Table":
                break
        return format_table(rows[:-1], alignments)


_START_HANDLERS: dict[str, Callable[[_SpanBuilder, str, Any, Any], _Finish]] = {
    "Paragraph": _SpanBuilder._start_paragraph,
    "Heading": _SpanBuilder._start_heading,
    "BlockQuote": _SpanBuilder._start_quote,
    "List": _SpanBuilder._start_list,
    "Item": _SpanBuilder._start_item,
    **dict.fromkeys(("CodeBlock", "Table"), _SpanBuilder._start_code_block),
    **dict.fromkeys(("Link", "Image"), _SpanBuilder._start_link),
    **dict.fromkeys(_STYLES, _SpanBuilder._start_emphasis),
}
