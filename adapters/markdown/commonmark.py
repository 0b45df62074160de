"""The dialect of platforms that parse Markdown themselves."""

import re
from collections.abc import Mapping
from typing import ClassVar
from urllib.parse import quote

from .dialect import AT_NAME, Dialect
from .preprocessor import BARE_URL, get_parser

_SYNTAX_BYTES = b"\\`*_~[]|<&#"
_URL_ADJACENT_SYNTAX = tuple("\\`*_~[]|<")
_SYNTAX = re.compile(
    r"[\\`*~\[\]|]"
    r"|_(?:(?<![^\W_]_)|(?![^\W_]))"  # One underscore inside a word is never emphasis.
    r"|<(?!\s|[@#][!&]?\d+>)"  # Mentions of a user or a channel stay usable.
    r"|&(?=#?\w+;)"
    r"|#(?<!\S#)(?=#*(?:\s|$))"
)
_URL_OR_SYNTAX = re.compile(f"({BARE_URL})|{_SYNTAX.pattern}")
_BLOCK_START = re.compile(r"\n( {0,3})(\d{1,9}(?=[.)](?:\s|$))|(?=[>=]|[-+](?:[-#\s]|$)|:-))")
_CODE_INDENT = re.compile(r"(?<=\n)(?: {4}| {0,3}\t)[ \t]*")
_UNSAFE_IN_TARGET = re.compile(r"[\s()<>\\`]")
_ENTITY_START = re.compile(r"&(?=#?\w+;)")
# pyromark accepts tildes between a letter and punctuation, which stricter parsers show literally.
_AMBIGUOUS_STRIKE = re.compile(r"[^\W_]<del>[\W_]|[\W_]</del>[^\W_]")
_BACKTICKS = re.compile(r"`+")


def _escape_match(match: re.Match[str]) -> str:
    url = match[1]
    if url is None:
        return "\\" + match[0]
    # A parser without autolinks would read an image inside the URL.
    url = url.replace("![", "!%5B")
    # A backslash would become part of the URL, so angle brackets delimit it instead.
    return f"<{url}>" if _SYNTAX.search(url) or match.string.startswith(_URL_ADJACENT_SYNTAX, match.end()) else url


def _build_fence(text: str, min_length: int) -> str:
    return "`" * max(min_length, max(map(len, _BACKTICKS.findall(text)), default=0) + 1)


class MarkdownDialect(Dialect):
    styles: ClassVar[Mapping[str, tuple[str, str]]] = {
        "bold": ("**", "**"),
        "italic": ("*", "*"),
        "strike": ("~~", "~~"),
    }
    links = True
    headings = True
    crowd = re.compile(r"@(?=everyone|here|(?:channel|all)(?![^\W_])|&\d)", re.IGNORECASE)
    mention = re.compile(rf"<[@#](?=[!&]?\d)|{AT_NAME}")

    def text(self, text: str) -> str:
        raw = text.encode()
        if len(raw.translate(None, _SYNTAX_BYTES)) == len(raw):
            return text
        return _URL_OR_SYNTAX.sub(_escape_match, text)

    def prose(self, text: str, starts_line: bool) -> str:
        markup = self.text(text)
        if "\r" in markup:
            markup = markup.replace("\r\n", "\n").replace("\r", "\n")
        if "\n" not in markup and (not starts_line or markup[:1].isalpha()):
            return markup
        markup = _BLOCK_START.sub(r"\n\1\2\\", "\n" * starts_line + markup)
        markup = _CODE_INDENT.sub(lambda indent: "\xa0" * len(indent[0].expandtabs(4)), markup)
        return markup[starts_line:].replace("\n", self.line_break)

    def marker(self, marker: str) -> str:
        # A deeper item would parse as indented code in a part that starts below its parent.
        return self.prose(marker, True) if marker.startswith("    ") else marker.replace("•", "-")

    def code(self, text: str) -> str:
        fence = _build_fence(text, 1)
        loses_spaces = text[0] == text[-1] == " " and text.strip(" ")
        padding = " " if loses_spaces or "`" in (text[0], text[-1]) else ""
        return f"{fence}{padding}{text}{padding}{fence}"

    def code_block(self, text: str, language: str) -> str:
        fence = _build_fence(text, 3)
        return f"{fence}{language}\n{text}\n{fence}"

    def link(self, inner: str, url: str) -> str:
        if inner == f"<{url}>":
            return inner
        target = _UNSAFE_IN_TARGET.sub(lambda unsafe: quote(unsafe[0]), url)
        target = _ENTITY_START.sub("&amp;", target)
        if inner == target:
            return f"<{url}>"
        return f"[{' '.join(inner.splitlines())}]({target})"

    def heading(self, inner: str, level: int) -> str:
        prefix = "#" * level + " "
        return prefix + inner.replace("\n", "\n" + prefix)

    def join(self, pieces: list[str]) -> str:
        for index in range(1, len(pieces)):
            before, first = pieces[index - 1], pieces[index][:1]
            # Concatenated, they would form an image, or enough indentation for a code block.
            if first == "[" and before.endswith("!"):
                pieces[index - 1] = before[:-1] + "\\!"
            elif first in (" ", "\t") and not before.strip(" "):
                pieces[index - 1] = "\xa0" * len(before)
        return "".join(pieces)

    def keeps_styles(self, markup: str, count: int) -> bool:
        """Whether a delimiter is emphasis depends on the adjacent characters, so parse the markup."""
        html = get_parser().html(self.tokens.sub("(token)", markup) if self.tokens else markup)
        if "<del>" in html and _AMBIGUOUS_STRIKE.search(html):
            return False
        return html.count("<strong>") + html.count("<em>") + html.count("<del>") == count


MARKDOWN = MarkdownDialect()
