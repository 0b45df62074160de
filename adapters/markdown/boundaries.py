"""Finds split points in text: paragraph, line, sentence, word and grapheme boundaries."""

import re
from collections.abc import Iterator
from functools import cache

lazy import regex

_BOUNDARY_PATTERNS = [
    re.compile(pattern) for pattern in (r"\n\n", r"\n", r"[.!?…][\"')”’]?\s|[。！？][」』”）]?", r"[ \t\u3000]")
]
_REGIONAL_INDICATORS = "".join(map(chr, range(0x1F1E6, 0x1F200)))
_LOOKBEHIND_LENGTH = 64


def find_split_points(text: str, low: int, high: int) -> Iterator[int]:
    """Yield the ends of paragraphs, then of lines, sentences and words, from `high` down to `low` for each kind.

    A split point may be `high + 1`, because the whitespace before it is dropped.
    """
    for pattern in _BOUNDARY_PATTERNS:
        for match in reversed(list(pattern.finditer(text, low, high + 1))):
            if match.end() <= high or match[0][-1].isspace():
                yield match.end()


@cache
def _compile_grapheme_pattern() -> regex.Pattern[str]:
    return regex.compile(r"\X")


def find_grapheme_start(text: str, start: int, index: int) -> int:
    """Return the last grapheme boundary at or before `index`. `start` must be a boundary."""
    if index <= start or index >= len(text) or (text[index - 1 : index + 1].isascii() and text[index - 1] != "\r"):
        return index
    # A short scan suffices, if it is aligned with the pairs of regional indicators that form flags.
    scan_start = max(start, index - _LOOKBEHIND_LENGTH)
    before = text[start:scan_start]
    scan_start -= (len(before) - len(before.rstrip(_REGIONAL_INDICATORS))) % 2
    graphemes = _compile_grapheme_pattern().findall(text[scan_start : index + 1])
    if len(graphemes) <= 2 and scan_start > start:
        graphemes = _compile_grapheme_pattern().findall(text[start : index + 1])
    return index + 1 - len(graphemes[-1])
