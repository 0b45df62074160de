"""Limits a slow replacement to the lines or paragraphs that a fast search finds."""

import re
from collections.abc import Callable


def replace_segments(text: str, pattern: re.Pattern[str], separator: str, replace: Callable[[str], str]) -> str:
    """Return `text` with `replace` applied to each segment in which a match of `pattern` starts.

    A segment starts with `separator`, unless it is the first one, and ends before the next `separator`.
    """
    pieces: list[str] = []
    end = 0
    while match := pattern.search(text, end):
        start = max(end, text.rfind(separator, end, match.start() + len(separator)))
        pieces.append(text[end:start])
        if (end := text.find(separator, match.start() + 1)) < 0:
            end = len(text)
        pieces.append(replace(text[start:end]))
    return "".join([*pieces, text[end:]]) if pieces else text
