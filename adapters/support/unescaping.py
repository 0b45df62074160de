"""Removes URL, HTML and string-literal escapes from text, and maps each character back to its original position."""

import html
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

MAX_LAYERS = 4

# A plus sign is a space in form encoding. The rest is what line wrapping inserts.
_SEPARATOR = re.compile(r"[ \t\r\n\f\v+\u200b]+|<w?br ?/?>")
_ESCAPE = re.compile(
    r"%[0-9a-fA-F]{2}"
    r"|&(?:#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|[A-Za-z][A-Za-z0-9]{1,31});"
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
    r"|\\(?:u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|x[0-9a-fA-F]{2}|[nrt\\/'\"])"
)
_CONTROL_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t"}


class Layer(NamedTuple):
    text: str
    starts: Sequence[int]
    """For each character of `text`, where its source starts in the original text."""
    ends: Sequence[int]

    def locate_span(self, start: int, end: int) -> tuple[int, int]:
        """Return the span of the original text from which `text[start:end]` was decoded."""
        return self.starts[start], self.ends[end - 1]


def unescape_layers(text: str) -> Iterator[Layer]:
    """Yield `text` without separators, and again after each layer of escapes. An escaped byte becomes Latin-1."""
    layer = Layer(text, range(len(text)), range(1, len(text) + 1))
    for _ in range(MAX_LAYERS + 1):
        yield (layer := _substitute(layer, _SEPARATOR, lambda _: ""))
        decoded = _substitute(layer, _ESCAPE, _decode_escape)
        if decoded.text == layer.text:
            return
        layer = decoded


def _substitute(layer: Layer, pattern: re.Pattern[str], convert: Callable[[str], str]) -> Layer:
    pieces, starts, ends, position = list[str](), list[int](), list[int](), 0
    for match in pattern.finditer(layer.text):
        start, end = match.span()
        if (replacement := convert(match[0])) == match[0]:
            continue
        pieces += [layer.text[position:start], replacement]
        starts += [*layer.starts[position:start], *[layer.starts[start]] * len(replacement)]
        ends += [*layer.ends[position:start], *[layer.ends[end - 1]] * len(replacement)]
        position = end
    starts += layer.starts[position:]
    ends += layer.ends[position:]
    return Layer("".join(pieces) + layer.text[position:], starts, ends)


def _decode_escape(escape: str) -> str:
    if escape[0] == "%":
        return chr(int(escape[1:], 16))
    if escape[0] == "&":
        return html.unescape(escape)
    if len(escape) == 2:
        return _CONTROL_CHARACTERS.get(escape[1], escape[1])
    if escape.count("\\") == 2:  # A surrogate pair.
        return bytes.fromhex(escape.replace("\\u", "")).decode("utf-16-be")
    return chr(int(escape[2:], 16))
