"""The dialect of platforms that take plain text and a separate list of style ranges."""

import re
from collections.abc import Mapping
from html import unescape
from typing import ClassVar, NamedTuple

from .dialect import Dialect
from .html import HtmlDialect
from .size_limit import measure_length

_TAG = re.compile(r"<(/?[^>]+)>")


class Range(NamedTuple):
    """A styled range, in UTF-16 code units."""

    start: int
    length: int
    style: str
    """The tag's name: `b` for bold, `i` for italic, `s` for strikethrough, `m` for monospace, or a subclass's own."""


class RangesDialect(Dialect):
    """A unit stores one string, so styles are encoded as tags, which `extract_ranges` converts to ranges."""

    escapes: ClassVar[Mapping[str, str]] = HtmlDialect.escapes
    styles: ClassVar[Mapping[str, tuple[str, str]]] = {
        "bold": ("<b>", "</b>"),
        "italic": ("<i>", "</i>"),
        "strike": ("<s>", "</s>"),
        "code": ("<m>", "</m>"),
        "code_block": ("<m>", "</m>"),
    }

    def link(self, inner: str, url: str) -> str:
        return super().link(inner, self.text(url))


def extract_ranges(markup: str) -> tuple[str, list[Range]]:
    """Return the plain text of `markup`, and its style ranges in order."""
    pieces = _TAG.split(markup)
    texts = [unescape(piece) for piece in pieces[::2]]
    starts: list[int] = []
    ranges, offset = [], 0
    for text, tag in zip(texts, pieces[1::2], strict=False):
        offset += measure_length(text, "utf16")
        if not tag.startswith("/"):
            starts.append(offset)
        elif offset > (start := starts.pop()):
            ranges.append(Range(start, offset - start, tag[1:]))
    return "".join(texts), sorted(ranges)
