"""Recovers from the source the indentation that the parser strips from the lines of a paragraph."""

import re

_WHITESPACE = re.compile(rb"[ \t]*")
_QUOTE_PREFIX = re.compile(rb"[ \t>]*")
_CONTAINER_PREFIX = re.compile(rb"(?:[ \t>]|(?:[-+*]|[0-9]{1,9}[.)])[ \t])*+")


def get_line_prefix(source: bytes, position: int) -> bytes:
    """Return the whitespace, quote markers and list markers that start the line at `position`."""
    return _match_prefix(_CONTAINER_PREFIX, source, source.rfind(b"\n", 0, position) + 1)


def get_indentation(source: bytes, line_start: int, first_prefix: bytes) -> str:
    """Return the whitespace by which the line at `line_start` is indented beyond `first_prefix`."""
    prefix = _match_prefix(_QUOTE_PREFIX if b">" in first_prefix else _WHITESPACE, source, line_start)
    return prefix[len(first_prefix) :].rpartition(b">")[2].decode()


def _match_prefix(pattern: re.Pattern[bytes], source: bytes, position: int) -> bytes:
    return match[0] if (match := pattern.match(source, position)) else b""
