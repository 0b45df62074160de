"""Measures markup against the size limit of one message."""

import re
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from ...domain.capabilities import TextUnit
from .dialect import Dialect
from .mentions import neutralize_code_mentions
from .serializer import Serialization, serialize_spans, wrap_element
from .spans import Element, Span, join_texts
from .spoilers import PLAIN_MARKERS

VISIBLE = re.compile(r"[^\s\u200b-\u200f\u2060\ufeff]")


class Part(NamedTuple):
    text: str
    """The markup to send."""
    plain: str | None
    """The same text without markup, which may exceed the limit. None if it equals `text`."""


class _FallbackDialect(Dialect):
    styles: ClassVar[Mapping[str, tuple[str, str]]] = {"spoiler": PLAIN_MARKERS}


_FALLBACK = _FallbackDialect()
_FALLBACK_KINDS = frozenset({"link", "quote", "spoiler"})
"""No other mark affects plain text."""


def _format_plain_text(spans: list[Span], elements: list[Element]) -> str:
    texts = [span.text for span in spans]
    for mark, start, end in elements:
        if end > start + 1:
            texts[start:end] = ["".join(texts[start:end]), *[""] * (end - start - 1)]
        texts[start] = wrap_element(_FALLBACK, mark, texts[start])
    return "".join(texts)


def apply_mention_policy(dialect: Dialect, markup: str, plain_text: str, mentions: bool) -> tuple[str, str]:
    if mentions:
        return dialect.enable_mentions(markup), plain_text
    neutralized = dialect.neutralize_mass_mentions(markup)
    return neutralized, neutralized if markup == plain_text else dialect.neutralize_mass_mentions(plain_text)


def measure_length(text: str, unit: TextUnit) -> int:
    """Return the length of `text` in `unit`."""
    if unit == "code_points" or text.isascii():
        return len(text)
    return len(text.encode()) if unit == "utf8" else len(text.encode("utf-16-le")) // 2


def is_within_limit(dialect: Dialect, limit: int, unit: TextUnit, markup: str, plain_text: str) -> bool:
    return _is_within(markup if dialect.counts_markup else plain_text, limit, unit) and (
        dialect.max_bytes is None or _is_within(markup, dialect.max_bytes, "utf8")
    )


def _is_within(text: str, limit: int, unit: TextUnit) -> bool:
    # No character is longer than 4 in any unit, so a short text is not encoded.
    return 4 * len(text) <= limit or measure_length(text, unit) <= limit


class SizeLimit:
    """Serializes spans for one message, if they fit."""

    def __init__(self, dialect: Dialect, limit: int, unit: TextUnit, mentions: bool) -> None:
        self.dialect, self.limit, self._mentions = dialect, limit, mentions
        self._unit: TextUnit = unit

    def serialize(self, spans: list[Span], text: str) -> Serialization | None:
        """Return the serialization of `spans`, whose joined text is `text`, or None if it does not fit."""
        dialect = self.dialect
        result = serialize_spans(spans, dialect)
        if dialect.max_entities is not None and result.entity_count > dialect.max_entities:
            return None
        if dialect.max_lines is not None and text.count("\n") >= dialect.max_lines:
            return None
        result.markup, plain_text = apply_mention_policy(dialect, result.markup, text, self._mentions)
        return result if is_within_limit(dialect, self.limit, self._unit, result.markup, plain_text) else None

    def flatten(self, spans: list[Span]) -> str:
        """Return the text of `spans`, for use without their marks."""
        return join_texts(neutralize_code_mentions(spans, join_texts(spans), self.dialect, self._mentions))

    def build_part(self, spans: list[Span], text: str, serialization: Serialization) -> Part:
        """Return the part of `spans`, whose joined text is `text`."""
        plain_spans = neutralize_code_mentions(spans, text, self.dialect, self._mentions)
        elements = [element for element in serialization.elements if element[0].kind in _FALLBACK_KINDS]
        markup = serialization.markup
        plain_text = _format_plain_text(plain_spans, elements) if elements or plain_spans is not spans else text
        if not self._mentions:
            plain_text = self.dialect.neutralize_mass_mentions(plain_text)
        return Part(markup, None if plain_text == markup else plain_text)
