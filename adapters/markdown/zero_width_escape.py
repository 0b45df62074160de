"""The dialect of platforms that parse `*a*`, `_b_`, `~c~` and backticks as markup, and have no escape syntax."""

import re

from .dialect import Dialect

WORD_JOINER = "\u2060"
"""A marker counts only at a word boundary. This zero-width character removes that boundary."""

_URL_OR_MARKER = re.compile(r"(https?://[^\s*`]+|(?<=[^\W_])_(?=[^\W_])|(?<= )[*_~](?= [^*_~]))|[*_~`]")


class WordJoinerDialect(Dialect):
    def prose(self, text: str, starts_line: bool) -> str:
        return _URL_OR_MARKER.sub(lambda match: match[1] or f"{WORD_JOINER}{match[0]}{WORD_JOINER}", self.text(text))

    def style(self, kind: str, inner: str) -> str:
        """A style cannot span lines, so each line is styled separately."""
        return "\n".join([Dialect.style(self, kind, line) for line in inner.split("\n")])

    def code(self, text: str) -> str:
        if "`" in text or "code" not in self.styles:
            return self.prose(text, False)
        return self.style("code", self.text(text))

    def code_block(self, text: str, language: str) -> str:
        return self.prose(text, True) if "```" in text else super().code_block(text, language)
