"""The entry points that render a text as parts within a size limit."""

import re
from itertools import groupby

from ...domain.capabilities import TextUnit
from ...domain.errors import InvalidMessage
from .dialect import Dialect
from .mentions import neutralize_mentions
from .parser import parse
from .preprocessor import is_literal
from .size_limit import VISIBLE, Part, SizeLimit, apply_mention_policy, is_within_limit
from .spans import Span, format_url_suffix, get_link, join_texts, remove_marks
from .splitter import Splitter
from .spoilers import parse_plain_spoilers

_CARRIAGE_RETURN = re.compile(r"\r\n?")
_FIRST_WORD = re.compile(r"[ *_#>-]*+[^\W_]")


def split(
    text: str, dialect: Dialect, limit: int, unit: TextUnit, *, plain: bool = False, mentions: bool = False
) -> list[Part]:
    """Render `text`, as Markdown or literally if `plain`, into parts of at most `limit` in `unit`.

    Text with no visible content has no parts. Mass mentions are neutralised unless `mentions` is set. Raise
    `InvalidMessage` for a lone surrogate, or if `limit` is too small for one character.
    """
    try:
        raw = text.encode()
    except UnicodeEncodeError as error:
        raise InvalidMessage(f"the text has a lone surrogate at position {error.start}") from None
    if not VISIBLE.search(text):
        return []
    if plain:
        text = neutralize_mentions(text, dialect, mentions=mentions)
    elif not is_literal(text, raw) or (dialect.tokens and dialect.tokens.search(text)):
        return split_spans(parse(text, dialect, mentions), dialect, limit, unit, mentions)
    if len(text) <= limit and dialect.max_lines is None:
        markup, plain_text = apply_mention_policy(dialect, dialect.prose(text, True), text, mentions)
        if is_within_limit(dialect, limit, unit, markup, plain_text):
            return [Part(markup, None if markup == plain_text else plain_text)]
    return split_spans([Span(text)], dialect, limit, unit, mentions)


def has_visible_text(text: str, dialect: Dialect, *, plain: bool) -> bool:
    """Return whether `split` would return a part. A text that starts with a word is not parsed."""
    spans = [Span(text)] if plain or _FIRST_WORD.match(text) else parse(text, dialect, mentions=False)
    return any(VISIBLE.search(span.text) for span in spans)


def split_verbatim(text: str, dialect: Dialect, limit: int, unit: TextUnit) -> list[Part]:
    """Render the `plain` text of an earlier part, with its spoilers hidden.

    Its mentions are already neutralised, unless they were allowed.
    """
    return split_spans(parse_plain_spoilers(text), dialect, limit, unit, mentions=True)


def split_spans(spans: list[Span], dialect: Dialect, limit: int, unit: TextUnit, mentions: bool) -> list[Part]:
    size_limit = SizeLimit(dialect, limit, unit, mentions)
    if dialect.max_lines:
        # A line-based protocol also ends a line at a carriage return.
        spans = [Span(_CARRIAGE_RETURN.sub("\n", span.text), span.marks, span.role) for span in spans]
    text = join_texts(spans)
    if not VISIBLE.search(text):
        return []
    if len(text) <= limit and (serialization := size_limit.serialize(spans, text)) is not None:
        return [size_limit.build_part(spans, text, serialization)]
    # Measuring each link on its own would serialize it twice, so that waits until one does not fit in a part.
    if parts := Splitter(spans, text, size_limit).split(stops_at_broken_link=True):
        return parts
    spans = _expand_oversized_links(spans, size_limit)
    return Splitter(spans, join_texts(spans), size_limit).split()


def _expand_oversized_links(spans: list[Span], size_limit: SizeLimit) -> list[Span]:
    result: list[Span] = []
    has_changed = False
    for link, group in groupby(spans, get_link):
        link_spans = list(group)
        if link:
            label = join_texts(link_spans)
            if len(label) > size_limit.limit or size_limit.serialize(link_spans, label) is None:
                suffix = format_url_suffix(label, link.detail) if link.kind == "link" else ""
                outer_marks = link_spans[0].marks[: link_spans[0].marks.index(link)]
                link_spans, has_changed = [Span(size_limit.flatten(link_spans) + suffix, outer_marks)], True
        result += link_spans
    # Removing no mark merges the adjacent spans that now have the same format.
    return remove_marks(result, lambda mark: False) if has_changed else spans
