"""Splits a text that exceeds one message's limit.

The size of a part is known only after serializing it, so the end of each part is found by a galloping search from the
previous part's length, and then bisection. The split then moves back to the best boundary that is outside links, URLs
and graphemes. The search reads little beyond one part, so appended text rarely moves earlier split points.
"""

import re
from bisect import bisect_left, bisect_right
from itertools import islice

from ...domain.errors import InvalidMessage
from .boundaries import find_grapheme_start, find_split_points
from .preprocessor import BARE_URL
from .size_limit import VISIBLE, Part, SizeLimit
from .spans import LIST_KINDS, Marks, Span, compute_offsets, get_common_marks, get_link

_NOT_SPACE = re.compile(r"\S")
_SPACE = re.compile(r"\s|\Z")
_LINE_BREAK = re.compile(r"\n")
_URL = re.compile(BARE_URL)


class Splitter:
    def __init__(self, spans: list[Span], text: str, size_limit: SizeLimit) -> None:
        """`text` is the joined text of `spans`."""
        self._spans, self._text, self._size_limit = spans, text, size_limit
        self._offsets = compute_offsets(spans)
        self._url_ranges = [match.span() for match in _URL.finditer(self._text)]
        self._drops_markup = False
        """Whether the current part is unformatted, because its markup leaves no room for text."""
        self._previous_length = size_limit.limit
        self._expects_fit = False
        """Whether the first split point is chosen without a search, because the previous part reached the limit."""

    def split(self, *, stops_at_broken_link: bool = False) -> list[Part]:
        """Return the parts. With `stops_at_broken_link`, return none if one divides a link or drops its markup."""
        parts: list[Part] = []
        start = self._skip_space(0)
        while start < len(self._text):
            end, part = self._find_next_part(start)
            if stops_at_broken_link and (self._drops_markup or self._divides_link(start) or self._divides_link(end)):
                return []
            if VISIBLE.search(self._text, start, end):
                parts.append(part)
            start = self._skip_space(end)
        return parts

    def _divides_link(self, position: int) -> bool:
        return self._find_link_start(position) not in (None, position)

    def _skip_space(self, position: int) -> int:
        """Return the start of the next part. A line keeps its indentation, if that is short enough."""
        text = self._text
        word = _NOT_SPACE.search(text, position)
        if word is None:
            return len(text)
        line = text.rfind("\n", max(0, position - 1), word.start()) + 1
        if (line or not position) and word.start() - line <= self._size_limit.limit // 4:
            return line
        return find_grapheme_start(text, position, word.start())

    def _find_next_part(self, start: int) -> tuple[int, Part]:
        self._drops_markup = False
        self._expects_fit = self._previous_length == self._size_limit.limit
        upper_bound = self._get_upper_bound(start)
        while True:
            end = self._find_split_point(start, upper_bound)
            if end == start and not self._drops_markup:
                self._drops_markup = True
                continue
            if end == start:
                # One grapheme is longer than a whole message.
                end = self._find_max_end(start, upper_bound, exact=True)
            if end == start:
                raise InvalidMessage(f"a limit of {self._size_limit.limit} has no room for one character")
            spans, text = self._slice(start, end)
            if (serialization := self._size_limit.serialize(spans, text)) is not None:
                return end, self._size_limit.build_part(spans, text, serialization)
            if self._expects_fit:
                self._expects_fit = False
                continue
            # Shorter text can need more markup, for example when the split ends a word that then needs escaping.
            upper_bound = start + len(self._text[start:end].rstrip()) - 1

    def _get_upper_bound(self, start: int) -> int:
        upper_bound = start + self._size_limit.limit
        if (max_entities := self._size_limit.dialect.max_entities) is not None:
            upper_bound = self._find_entity_bound(start, upper_bound, max_entities)
        if max_lines := self._size_limit.dialect.max_lines:
            breaks = _LINE_BREAK.finditer(self._text, start, upper_bound)
            return next((match.start() for match in islice(breaks, max_lines - 1, None)), upper_bound)
        return upper_bound

    def _find_entity_bound(self, start: int, end: int, max_entities: int) -> int:
        """Return the start of the first entity beyond `max_entities` from `start`, or `end` if that comes first."""
        first = bisect_right(self._offsets, start) - 1
        entity_count = 0
        open_marks: Marks = ()
        for index, span in enumerate(self._spans[first : bisect_left(self._offsets, end)], first):
            if marks := span.marks:
                for mark in marks[len(get_common_marks(open_marks, marks)) :] if open_marks else marks:
                    entity_count += mark.kind not in LIST_KINDS
                # If the first span alone has too many marks, it is sent without them.
                if entity_count > max_entities:
                    return self._offsets[index] if index > first else end
            open_marks = marks
        return end

    def _find_split_point(self, start: int, upper_bound: int) -> int:
        text = self._text
        max_end = upper_bound if self._expects_fit else self._find_max_end(start, upper_bound, exact=False)
        if max_end >= len(text) or (self._size_limit.dialect.max_lines and text[max_end] == "\n"):
            return min(max_end, len(text))
        for point in find_split_points(text, (start + max_end + 1) // 2, max_end):
            if self._find_range_start(point) == point and find_grapheme_start(text, start, point) == point:
                return point
        point = self._find_max_end(start, upper_bound, exact=True)
        if point >= len(text):
            return len(text)
        word = max(text.rfind(" ", start, point + 1), text.rfind("\n", start, point + 1)) + 1
        search_end = word + point - start + 1
        if word > start and (space := _SPACE.search(text, word, search_end)) and space.start() < search_end:
            point = word
        if (range_start := self._find_range_start(point)) > start:
            point = range_start
        if text[point] == "@" and point - 1 > start and text[point - 1].isalnum():
            # The rest of an e-mail address would start the next part as a mention.
            point -= 1
        return find_grapheme_start(text, start, point)

    def _find_range_start(self, position: int) -> int:
        """Return the start of the unsplittable range that contains `position`, or else `position`.

        Such a range is a link, a bare URL, or a list marker with the first character of its item.
        """
        if (link_start := self._find_link_start(position)) is not None:
            return link_start
        previous_span = bisect_left(self._offsets, position) - 1
        if 0 <= previous_span < len(self._spans) and self._spans[previous_span].role == "marker":
            return self._offsets[previous_span]
        index = bisect_left(self._url_ranges, (position, 0))
        range_start, range_end = self._url_ranges[index - 1] if index else (0, 0)
        return range_start if range_end > position else position

    def _find_link_start(self, position: int) -> int | None:
        """Return the start of the link or token that contains `position`, if there is one."""
        index = bisect_right(self._offsets, position) - 1
        if index >= len(self._spans) or (link := get_link(self._spans[index])) is None:
            return None
        while index and get_link(self._spans[index - 1]) == link:
            index -= 1
        return self._offsets[index]

    def _find_max_end(self, start: int, upper_bound: int, *, exact: bool) -> int:
        """Return the largest end that fits. Each probe serializes the part, so it is approximate unless `exact`."""
        low, high = self._find_search_bounds(start, upper_bound)
        while high - low > (1 if exact else max(1, (low - start) // 8)):
            middle = (low + high) // 2
            low, high = (middle, high) if self._fits(start, middle) else (low, middle)
        self._previous_length = max(1, low - start)
        return low

    def _find_search_bounds(self, start: int, upper_bound: int) -> tuple[int, int]:
        """Return an end that fits and one that does not, or the upper bound twice if everything fits."""
        low = high = min(upper_bound, start + self._previous_length)
        step = max(1, (low - start) // 8)
        while not self._fits(start, low) and low > start:
            low, high, step = max(start, low - step), low, 2 * step
        while low == high < min(upper_bound, len(self._text)):
            high, step = min(upper_bound, high + step), 2 * step
            if self._fits(start, high):
                low = high
        return low, high

    def _fits(self, start: int, end: int) -> bool:
        return self._size_limit.serialize(*self._slice(start, end)) is not None

    def _slice(self, start: int, end: int) -> tuple[list[Span], str]:
        """Return the spans from `start` to `end`, without trailing whitespace, and their joined text."""
        if not (joined_text := self._text[start:end].rstrip()):
            return [], ""
        end = start + len(joined_text)
        offsets = self._offsets
        first, last = bisect_right(offsets, start) - 1, bisect_left(offsets, end) - 1
        spans = self._spans[first : last + 1]
        for index in {first, last}:
            span, position = self._spans[index], offsets[index]
            text = span.text[max(0, start - position) : end - position]
            if len(text) < len(span.text):
                role = "odd_marker" if span.role == "marker" else span.role
                spans[index - first] = Span(text, span.marks, role)
        if self._drops_markup:
            joined_text = self._size_limit.flatten(spans)
            spans = [Span(joined_text)]
        return spans, joined_text
