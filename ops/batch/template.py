"""Fills `{column}` placeholders, so that each value is literal text in the message."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

from ...adapters.markdown import AT_NAME
from ...adapters.markdown.placeholders import Placeholders
from ...adapters.markdown.preprocessor import escape, escape_ambiguous_syntax, get_parser
from ...domain.errors import InvalidInput
from .columns import Fields, normalize_name, parse_scalar

type Context = Literal["plain", "text", "code", "link", "autolink"]

_TOKEN = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_LITERAL_BRACES = "write {{ and }} for literal braces"
_MARKER = re.compile("\ufdd2(\\d+)\ufdd2")
"""Replaces a placeholder while the template is parsed as Markdown. U+FDD2 is a noncharacter."""

# Markdown has no escape sequences in code or in an autolink, and no whitespace in a link's destination.
# A mention in code cannot be escaped either, and notifies where a platform has no code markup.
_DELIMITERS: dict[Context, re.Pattern[str]] = {
    "code": re.compile(rf"[`|\r\n]|~~~|<[@#!]|{AT_NAME}"),
    "autolink": re.compile(r"[\s<>]"),
    "link": re.compile(r"\s"),
}


class Placeholder(NamedTuple):
    name: str
    context: Context

    def format_value(self, fields: Fields) -> str:
        if (column := normalize_name(self.name)) not in fields:
            raise InvalidInput(f"the placeholder {{{self.name}}} matches no column: {_LITERAL_BRACES}")
        if not (value := parse_scalar(self.name, fields[column])):
            raise InvalidInput(f"the value for the placeholder {{{self.name}}} is empty")
        if self.context in _DELIMITERS and (match := _DELIMITERS[self.context].search(value)):
            element = "code" if self.context == "code" else "a link"
            raise InvalidInput(f"the value for {{{self.name}}} contains {match[0]!r}, which is invalid in {element}")
        return escape(value) if self.context in ("text", "link") else value


def fill_template(template: str, fields: Fields, *, plain: bool) -> str:
    parts = _parse_template(template, plain)
    return "".join(part if isinstance(part, str) else part.format_value(fields) for part in parts)


def find_placeholder_columns(template: str) -> set[str]:
    return {normalize_name(name) for name in _TOKEN.findall(template) if name}


@lru_cache(16)
def _parse_template(template: str, plain: bool) -> tuple[str | Placeholder, ...]:
    literals, names, offset = [""], [], 0
    for token in _TOKEN.finditer(template):
        literals[-1] += template[offset : token.start()]
        offset = token.end()
        if token[1] is not None:
            names.append(token[1])
            literals.append("")
        elif len(token[0]) == 2:
            literals[-1] += token[0][0]
        else:
            raise InvalidInput(f"the text has an unmatched {token[0]!r}: {_LITERAL_BRACES}")
    literals[-1] += template[offset:]
    contexts = _find_contexts(literals) if names and not plain else {}
    parts: list[str | Placeholder] = []
    for index, name in enumerate(names):
        literal, context = literals[index], contexts.get(index, "plain" if plain else "text")
        if context == "text" and (len(literal) - len(literal.rstrip("\\"))) % 2:
            # A trailing backslash would cancel the value's first escape sequence.
            literal = literal[:-1] + escape("\\")
        parts += [literal, Placeholder(name, context)]
    return (*parts, literals[-1])


def _find_contexts(literals: list[str]) -> dict[int, Context]:
    """Returns, by index, the context of each placeholder between `literals` that is not in ordinary text."""
    source = "".join(f"{literal}\ufdd2{index}\ufdd2" for index, literal in enumerate(literals[:-1])) + literals[-1]
    contexts: dict[int, Context] = {}
    in_code_block = False
    source = escape_ambiguous_syntax(source.encode(errors="replace").decode(), None, Placeholders())
    for event in get_parser().events(source):
        context: Context
        match event:
            case {"Start": {"CodeBlock": _}} | {"End": "CodeBlock"}:
                in_code_block = "Start" in event
                continue
            case {"Code": str(text)}:
                context = "code"
            case {"Text": str(text)} if in_code_block:
                context = "code"
            case {"Start": {"Link": {"link_type": "Autolink", "dest_url": str(text)}}}:
                context = "autolink"
            case {"Start": {"Link": {"dest_url": str(text)}} | {"Image": {"dest_url": str(text)}}}:
                context = "link"
            case _:
                continue
        contexts |= dict.fromkeys(map(int, _MARKER.findall(text)), context)
    return contexts
