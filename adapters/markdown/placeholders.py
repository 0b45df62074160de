"""Hides pieces of the source from the parser, and restores them in its output."""

import re

ESCAPE_SENTINEL = "\ufdd0"
"""A noncharacter that is inserted to keep syntax from being parsed, and removed after parsing."""
DELIMITER = "\ufdd1"
"""The noncharacter on both sides of a placeholder's index."""

_PLACEHOLDER = re.compile(rf"{DELIMITER}([0-9]{{1,9}}){DELIMITER}")


def append_sentinel(match: re.Match[str]) -> str:
    return match[0] + ESCAPE_SENTINEL


class Placeholders:
    """The parser reads a placeholder as a word. Restoring is lossless, so one may also be created inside code."""

    def __init__(self) -> None:
        self._placeholders: dict[tuple[str, bool], str] = {}
        self._pieces: dict[str, tuple[str, bool]] = {}

    def create(self, text: str, *, is_token: bool = False) -> str:
        """Return the placeholder of `text`. `is_token` is whether it matches `Dialect.tokens`."""
        piece = self.restore(text), is_token
        if (placeholder := self._placeholders.get(piece)) is None:
            index = str(len(self._pieces))
            placeholder = self._placeholders[piece] = f"{DELIMITER}{index}{DELIMITER}"
            self._pieces[index] = piece
        return placeholder

    def replace_match(self, match: re.Match[str]) -> str:
        """Return the placeholder of `match`, as a callback for `re.sub`."""
        return self.create(match[0])

    def split(self, text: str) -> list[tuple[str, bool]]:
        """Return the restored pieces of `text`, each with whether it is a token. Those at odd indexes were hidden."""
        return [
            self._pieces.get(piece, ("", False)) if index % 2 else (piece, False)
            for index, piece in enumerate(_PLACEHOLDER.split(text.replace(ESCAPE_SENTINEL, "")))
        ]

    def restore(self, text: str) -> str:
        """Return `text` without sentinels, and with each placeholder replaced by its source text."""
        if text.isascii():
            return text
        if DELIMITER not in text:
            return text.replace(ESCAPE_SENTINEL, "")
        return "".join([piece for piece, _ in self.split(text)])
