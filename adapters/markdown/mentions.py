"""Neutralises the mentions in literal text and in code, with a zero-width space after their first character."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby, pairwise

from .dialect import Dialect
from .placeholders import ESCAPE_SENTINEL
from .spans import CODE, CODE_KINDS, Span, compute_offsets, get_link, join_texts

_URL_PATH = re.compile(
    r"(?<!\S)\(?https?://[a-z0-9][a-z0-9.-]{0,63}\.[a-z]{2,24}(?:/[\w.%+#-]{0,32}){0,4}/@", re.A | re.I
)
"""A URL up to a path segment such as `/@name`. It is bounded, so that no split separates the `@` from the host."""


def neutralize_mentions(text: str, dialect: Dialect, *, mentions: bool = False, in_link: bool = False) -> str:
    """Return unescaped `text` with every mention neutralised.

    `mentions` is whether the message allows mentions, and `in_link` whether `text` is a link's label.
    """
    matches = _find_mentions(text, dialect, mentions, in_link)
    return _insert_zero_width_spaces(text, [start for start, _ in matches]) if matches else text


def neutralize_escaped_mentions(spans: list[Span], dialect: Dialect, mentions: bool) -> list[Span]:
    """Neutralise each mention whose syntax has a character after an `ESCAPE_SENTINEL`, and remove the sentinels."""
    pieces = join_texts(spans).split(ESCAPE_SENTINEL)
    if len(pieces) == 1:
        return spans
    spans = [
        Span(span.text.replace(ESCAPE_SENTINEL, ""), span.marks, span.role) if ESCAPE_SENTINEL in span.text else span
        for span in spans
    ]
    if dialect.select_mention_pattern(text := "".join(pieces)) is None:
        return spans
    escaped_ranges = [(index, index + 1) for index in accumulate(map(len, pieces[:-1]))]
    return _neutralize_ranges(spans, text, compute_offsets(spans), escaped_ranges, dialect, mentions)


def neutralize_code_mentions(
    spans: list[Span],
    text: str,
    dialect: Dialect,
    mentions: bool,
    is_markup_dropped: Callable[[Span], bool] | None = None,
) -> list[Span]:
    """Neutralise the mentions in each code span that loses its markup, which is what kept them from notifying.

    `text` is the joined text of `spans`. Without `is_markup_dropped`, every code span loses its markup.
    """
    if (pattern := dialect.select_mention_pattern(text)) is None:
        return spans
    code = [index for index, span in enumerate(spans) if span.marks and span.marks[-1].kind in CODE_KINDS]
    if not (code and any(map(pattern.search, [text, *[spans[index].text for index in code]]))):
        return spans
    if is_markup_dropped is not None and not (code := [index for index in code if is_markup_dropped(spans[index])]):
        return spans
    offsets = compute_offsets(spans)
    code_ranges = [(offsets[index], offsets[index + 1]) for index in code]
    return _neutralize_ranges(spans, text, offsets, code_ranges, dialect, mentions)


def renders_as_prose(dialect: Dialect, code: Span) -> bool:
    """Return whether `dialect` has no markup for the span `code`."""
    if code.marks[-1] == CODE:
        return dialect.code(code.text) == dialect.prose(code.text, False)
    return dialect.code_block(code.text, code.marks[-1].detail) == dialect.prose(code.text, True)


def _neutralize_ranges(
    spans: list[Span],
    text: str,
    offsets: Sequence[int],
    ranges: list[tuple[int, int]],
    dialect: Dialect,
    mentions: bool,
) -> list[Span]:
    """Neutralise each mention whose syntax overlaps one of `ranges`, which are sorted and each within one span."""
    # Markup separates spans and the plain fallback joins them, so a mention can appear in either form.
    matches = _find_mentions(text, dialect, mentions, in_link=False)
    pattern = dialect.select_mention_pattern(text)
    for index in {bisect_right(offsets, start) - 1 for start, _ in ranges if start < offsets[-1]}:
        if pattern is None or not pattern.search(spans[index].text):
            continue
        in_span = _find_mentions(spans[index].text, dialect, mentions, in_link=get_link(spans[index]) is not None)
        matches += [(offsets[index] + start, offsets[index] + end) for start, end in in_span]
    starts = {
        start for start, end in matches if (count := bisect_left(ranges, (end, 0))) and ranges[count - 1][1] > start
    }
    spans = spans.copy()
    for index, starts_in_span in groupby(sorted(starts), lambda start: bisect_right(offsets, start) - 1):
        span, indexes = spans[index], [start - offsets[index] for start in starts_in_span]
        spans[index] = Span(_insert_zero_width_spaces(span.text, indexes), span.marks, span.role)
    return spans


def _find_mentions(text: str, dialect: Dialect, mentions: bool, in_link: bool) -> list[tuple[int, int]]:
    if (pattern := dialect.select_mention_pattern(text)) is None or not pattern.search(text):
        return []
    # A zero-width space would break a URL, so one that cannot notify anyone is left intact.
    skips_urls = not in_link and not (mentions and dialect.mentions_in_urls)
    skipped = {url.end() - 1 for url in _URL_PATH.finditer(text)} if skips_urls and "/@" in text else set()
    return [match.span() for match in pattern.finditer(text) if match.start() not in skipped]


def _insert_zero_width_spaces(text: str, after_indexes: Sequence[int]) -> str:
    bounds = [0, *(index + 1 for index in after_indexes), len(text)]
    return "\u200b".join([text[start:end] for start, end in pairwise(bounds)])
