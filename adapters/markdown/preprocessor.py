"""Escapes text for the input format: CommonMark with tables and strikethrough, and without raw HTML.

A pattern that scans a whole text starts with a literal or a character class, and looks behind only after that. `re`
then skips to the candidates, instead of trying to match at each position.
"""

import re
from collections import Counter
from functools import cache, partial

lazy import pyromark

from ...domain.strings import normalize_strings
from .backslashes import hide_backslashes, hide_formulas
from .emphasis import DUNDER_NAME, ERROR_UNDERLINE, LITERAL_ASTERISKS
from .line_starts import hide_line_starts
from .placeholders import DELIMITER, ESCAPE_SENTINEL, Placeholders, append_sentinel
from .segments import replace_segments

BARE_URL = r"https?://[!#-;=?-\[\]-_a-~]*[A-Za-z0-9/=]"

_NOT_AN_AUTOLINK = re.compile(r"<(?!https?://[^\s<>]*>)")
_LABEL = re.compile(r"\[([^\[\]]+)\]")
_DEFINED_URL = re.compile(rf" *<?{ESCAPE_SENTINEL}?https?://")
_DISABLED_DEFINITION = f"]{ESCAPE_SENTINEL}:"

_URL_TAIL = re.compile(r"://(?<!\]\(http://)(?<!\]\(https://)[^\s<>]*+")
_NAMED_ENTITY = re.compile(r"&(?=[A-Za-z][A-Za-z0-9]{1,31};)")
_NOT_A_DESTINATION = re.compile(r"\](?=\(\s*+[^\s():/.#]*+(?![:/.#]))")
_SUBSCRIPT_CALL = re.compile(r"\[(?<=[A-Za-z0-9)\]]\[)[^\[\]\n]*+\](?=\((?!\w++\\?:))")

_CJK = r"[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]"
_PUNCTUATION = r"[^\w\s*~\\]"
_WIDE_PUNCTUATION = r"[\u2014-\u2026\u3001-\u303f\uff01-\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff65]"
_DELIMITER_TAIL = r"(?:(?<=\*)\*{0,2}+|(?<=~)~)"
_TIGHT_DELIMITER = re.compile(
    rf"[*~](?:(?:(?<={_PUNCTUATION}.){_DELIMITER_TAIL}(?={_CJK})|(?<={_WIDE_PUNCTUATION}.){_DELIMITER_TAIL}(?=\w))"
    rf"(?P<closer>)|(?<={_CJK}.){_DELIMITER_TAIL}(?={_PUNCTUATION})|(?<=\w.){_DELIMITER_TAIL}(?={_WIDE_PUNCTUATION}))"
)
"""CommonMark requires a space outside a style that starts or ends with punctuation, but CJK text has no spaces."""

_WIDE_NEIGHBOUR = r"(?:(?<=[\u2014-\uffff].)|[\u2014-\uffff])"
_WIDE_ASTERISK, _WIDE_TILDE = re.compile(rf"\*{_WIDE_NEIGHBOUR}"), re.compile(f"~{_WIDE_NEIGHBOUR}")
"""A line that matches `_TIGHT_DELIMITER` matches one of them, and they are faster to search for."""

_INLINE_SYNTAX = b"\\`*_~[<&|\r\t\v\f"
_BLOCK_START = r"[\s#>+=|:-]|\d+[.)]"
_FIRST_LINE_SYNTAX = re.compile(_BLOCK_START)
_LATER_LINE_SYNTAX = re.compile(rf"\n(?:(?<= \n)|(?!\n)(?:{_BLOCK_START}))")

_ESCAPES = {ord(character): "\\" + character for character in "!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~"}
_NEEDS_ENTITY = re.compile(r"[^\S ]|\A | \Z|\\\\|\\\((?![^\s()][^()]+\\\))|\\\[(?![^\s\[\]][^\[\]]+\\\])")
"""In escaped text: collapsible whitespace, and the escapes that could be read as a path or the start of a formula."""


@cache
def get_parser() -> pyromark.Markdown:
    return pyromark.Markdown(options=pyromark.Options.ENABLE_TABLES | pyromark.Options.ENABLE_STRIKETHROUGH)


def escape(value: object) -> str:
    """Return `str(value)` escaped, so that it is literal anywhere in Markdown text except inside code.

    A mention in it notifies nobody. The noncharacter U+FDD0 is dropped, as from any Markdown.
    """
    escaped = str(normalize_strings(value)).translate(_ESCAPES)
    return _NEEDS_ENTITY.sub(lambda match: f"&#{ord(match[0][-1])};", escaped)


def is_literal(text: str, raw: bytes) -> bool:
    """Return True only if parsing would not change `text`. `raw` is its UTF-8 encoding."""
    return (
        ("\n" not in text or not _LATER_LINE_SYNTAX.search(text))
        and len(raw.translate(None, _INLINE_SYNTAX)) == len(raw)
        and not text[-1].isspace()
        and (text[0].isalpha() or not _FIRST_LINE_SYNTAX.match(text))
        and ESCAPE_SENTINEL not in text
    )


def _hide_tokens(text: str, tokens: re.Pattern[str], placeholders: Placeholders) -> str:
    def hide_token(match: re.Match[str]) -> str:
        start = end = match.start()
        while start and text[start - 1] == "\\":
            start -= 1
        if (end - start) % 2 or "`" in match[0] or "\n" in match[0]:
            return match[0]
        return placeholders.create(match[0], is_token=True)

    return tokens.sub(hide_token, text)


def _pad_delimiter(match: re.Match[str]) -> str:
    return ESCAPE_SENTINEL + match[0] if match.lastgroup == "closer" else match[0] + ESCAPE_SENTINEL


def _hide_inline_syntax(text: str, placeholders: Placeholders) -> str:
    has_backslash = "\\" in text
    if has_backslash or "$" in text:
        text = hide_formulas(text, placeholders)
    if has_backslash:
        text = hide_backslashes(text, placeholders)
    if "*" in text:
        text = LITERAL_ASTERISKS.sub(placeholders.replace_match, text)
    if "__" in text:
        text = DUNDER_NAME.sub(placeholders.replace_match, text)
    if "^" in text and ("~^" in text or "^~" in text):
        text = ERROR_UNDERLINE.sub(placeholders.replace_match, text)
    if "](" in text:
        text = _SUBSCRIPT_CALL.sub(append_sentinel, _NOT_A_DESTINATION.sub(append_sentinel, text))
    if "&" in text and _NAMED_ENTITY.search(text):
        text = _URL_TAIL.sub(lambda url: _NAMED_ENTITY.sub(append_sentinel, url[0]), text)
    return text


def _disable_unused_definitions(text: str) -> str:
    """Make each `[label]:` text, unless it defines a web URL for a label that `text` uses."""
    pieces = text.split("]:")
    labels = [_get_final_label(piece) for piece in pieces[:-1]]
    has_urls = [bool(label and _DEFINED_URL.match(rest)) for label, rest in zip(labels, pieces[1:], strict=True)]
    if not any(has_urls):
        return _DISABLED_DEFINITION.join(pieces)
    use_counts = Counter(map(str.casefold, _LABEL.findall(text)))
    use_counts.subtract(2 * labels)
    return pieces[0] + "".join(
        ("]:" if has_url and use_counts[label] >= 0 else _DISABLED_DEFINITION) + rest
        for label, has_url, rest in zip(labels, has_urls, pieces[1:], strict=True)
    )


def _get_final_label(text: str) -> str:
    """Return the casefolded text after an unclosed last `[`, or "" if there is none."""
    _, bracket, label = text.rpartition("[")
    return label.casefold() if bracket and "]" not in label else ""


def escape_ambiguous_syntax(text: str, tokens: re.Pattern[str] | None, placeholders: Placeholders) -> str:
    """Return `text` changed so that the parser preserves `tokens`, `<tags>` and technical text."""
    if DELIMITER in text:
        text = text.replace(DELIMITER, placeholders.create(DELIMITER))
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if tokens:
        text = _hide_tokens(text, tokens, placeholders)
    is_ascii = text.isascii()
    text = _hide_inline_syntax(hide_line_starts(text, placeholders), placeholders)
    if "<" in text:
        text = _NOT_AN_AUTOLINK.sub("<" + ESCAPE_SENTINEL, text)
    if not is_ascii:
        candidate = _TIGHT_DELIMITER if _WIDE_TILDE.search(text) else _WIDE_ASTERISK
        text = replace_segments(text, candidate, "\n", partial(_TIGHT_DELIMITER.sub, _pad_delimiter))
    return _disable_unused_definitions(text) if "]:" in text else text
