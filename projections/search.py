"""Searches the message index. Each search uses its most selective index, so a page's cost is independent of history."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import cycle
from math import inf
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace
from sqlalchemy import ColumnElement, Select, Text, bindparam, exists, false, select

from ..domain.errors import StoreUnavailable
from ..domain.text_search import Phrase
from ..domain.value import Value
from ..store import deferred
from ..store.sql import CompiledStatement, SqlSession
from .block_index import BLOCK_SIZE, RELATION_BITS, BlockRangeIndex, compute_channel_bit
from .message_index import UNSENT, MessageIndex, Summary
from .outcome_index import OUTCOMES, OutcomeCriteria, OutcomeFilter
from .receipt_index import ReceiptIndex
from .tags import ADDED_BY_FINAL, Tags
from .text_index import TextFilter

type Statement = Select[Any]

_FIRST_BLOCK_PAGE_SIZE = 32
_MAX_CANDIDATES = 2000
MAX_POSITION = 1 << 62
_IDENTIFIER_FILTERS = ("id", "key", "session", "cause", "sender")
EQUALITY_FILTERS = (*_IDENTIFIER_FILTERS, "status", "channel", "conversation", "direction", "relation")

_PARAMETERS = (*EQUALITY_FILTERS, "since", "until", "tag", "platform_id")
_CACHED_SHAPES = 256

_messages, _tags, _receipts, _blocks = MessageIndex.table.c, Tags.table.c, ReceiptIndex.table.c, BlockRangeIndex.table.c
_SUMMARIES: Statement = select(*(_messages[name] for name in Summary.__struct_fields__))


class Search(Value, frozen=True, kw_only=True):
    id: str | None = None
    key: str | None = None
    status: str | None = None
    channel: str | None = None
    channels: frozenset[str] | None = None
    """If set, no message of any other channel matches. Nor does an erased message, which has no channel."""
    conversation: str | None = None
    direction: str | None = None
    session: str | None = None
    sender: str | None = None
    cause: str | None = None
    tag: str | None = None
    platform_id: str | None = None
    relation: str | None = None
    since: float | None = None
    until: float | None = None
    text: tuple[Phrase, ...] | None = None
    outcome: str | None = None
    outcome_since: float | None = None
    outcome_until: float | None = None
    deferred_position: int = MAX_POSITION
    """The log position that the deferred projections must have reached, if the query reads them."""
    after: int | None = None
    before: int | None = None
    newest_first: bool = False
    limit: int = 100

    @property
    def outcome_criteria(self) -> OutcomeCriteria | None:
        outcome, since, until = self.outcome, self.outcome_since, self.outcome_until
        if outcome is None and since is None and until is None:
            return None
        outcomes = OUTCOMES if outcome is None else [outcome]
        return OutcomeCriteria(outcomes, -inf if since is None else since, inf if until is None else until)

    @property
    def reads_deferred_projections(self) -> bool:
        return self.text is not None or self.outcome_criteria is not None

    @property
    def position_range(self) -> tuple[int, int]:
        """Both bounds are inclusive."""
        return max(self.after or 0, 0) + 1, MAX_POSITION - 1 if self.before is None else self.before - 1


class _QueryShape(NamedTuple):
    """What determines the SQL text of a search. The values of its filters are bound as parameters."""

    filter_names: frozenset[str]
    is_unsent: bool
    channel_count: int | None


def _split_query(query: Search) -> tuple[_QueryShape, dict[str, object]]:
    """Return the shape of `query` and its parameters."""
    params = {name: value for name in _PARAMETERS if (value := getattr(query, name)) is not None}
    channel_count = None if query.channels is None else len(query.channels)
    shape = _QueryShape(frozenset(params), query.status not in (None, "sent"), channel_count)
    params |= {f"channel_{index}": name for index, name in enumerate(query.channels or ())}
    return shape, params | {"address": f"{query.channel}:{query.conversation}"}


class _PositionFilter(Protocol):
    def list_positions(self, first: int, last: int, descending: bool, limit: int) -> tuple[list[int], int | None]:
        """Return the first matches in the range, and the position up to which they are complete: None for all."""

    def filter_positions(self, positions: Sequence[int]) -> set[int]: ...


class _MessageIndexFilter:
    def __init__(self, session: SqlSession, query: Search) -> None:
        self._session, self._query = session, query
        self.summaries: dict[int, Summary] = {}
        """Each match that it has returned, by position."""

    def list_positions(self, first: int, last: int, descending: bool, limit: int) -> tuple[list[int], int | None]:
        query = replace(self._query, after=first - 1, before=last + 1, newest_first=descending, limit=limit)
        page = _search_message_index(self._session, query)
        return self._retain(page), page[-1].position if len(page) == limit else None

    def filter_positions(self, positions: Sequence[int]) -> set[int]:
        session, rows, matches = self._session, [(position,) for position in positions], list[Summary]()
        shape, params = _split_query(self._query)
        for statement in _build_position_statements(shape):
            matches += [Summary(*row) for row in session.run_batch(statement, rows, **params)]
        return set(self._retain(matches))

    def _retain(self, matches: Sequence[Summary]) -> list[int]:
        # An edit's text can outlast the message that it changed.
        retained = {match.position: match for match in matches if match.to}
        self.summaries |= retained
        return list(retained)


def search(session: SqlSession, query: Search) -> list[Summary]:
    """A query that reads deferred projections needs a snapshot."""
    return (_intersect_filters if query.reads_deferred_projections else _search_message_index)(session, query)


def _intersect_filters(session: SqlSession, query: Search) -> list[Summary]:
    """The indexes supply candidates in round-robin order, so the most selective one determines the cost."""
    if not deferred.has_reached(session, query.deferred_position):
        raise StoreUnavailable("a rebuild emptied the search tables during this query: run it again")
    filters: list[_PositionFilter] = [] if query.text is None else [TextFilter(session, query.text)]
    if query.outcome_criteria is not None:
        filters.append(OutcomeFilter(session, query.outcome_criteria))
    filters.append(messages := _MessageIndexFilter(session, query))
    (first, last), count, matches, sources = query.position_range, query.limit, list[int](), cycle(filters)
    while len(matches) < query.limit and first <= last:
        source, count = next(sources), min(count, _MAX_CANDIDATES)
        candidates, end = source.list_positions(first, last, query.newest_first, count)
        for other in filters:
            if candidates and other is not source:
                candidates = list(other.filter_positions(candidates))
        matches += sorted(set(candidates), reverse=query.newest_first)
        if end is None:
            break
        first, last = (first, end - 1) if query.newest_first else (end + 1, last)
        count *= 2
    return [messages.summaries[position] for position in matches[: query.limit]]


def _search_message_index(session: SqlSession, query: Search) -> list[Summary]:
    shape, params = _split_query(query)
    pages = _build_page_statements(shape, query.newest_first)
    matches: list[Summary] = []
    for first, last in _iter_position_ranges(session, query):
        for page in pages:
            matches += [Summary(*row) for row in session.run(page, first=first, last=last, limit=query.limit, **params)]
        if len(matches) >= query.limit:
            break
    return sorted(set(matches), key=lambda match: match.position, reverse=query.newest_first)[: query.limit]


@lru_cache(_CACHED_SHAPES)
def _build_page_statements(shape: _QueryShape, newest_first: bool) -> list[CompiledStatement]:
    return [
        CompiledStatement(
            statement.where(position >= bindparam("first", 0), position <= bindparam("last", 0))
            .order_by(position.desc() if newest_first else position)
            .limit(bindparam("limit", 0))
        )
        for statement, position in _build_sources(shape)
    ]


@lru_cache(_CACHED_SHAPES)
def _build_position_statements(shape: _QueryShape) -> list[CompiledStatement]:
    def restrict_to_positions(statement: Statement) -> CompiledStatement:
        return CompiledStatement(lambda backend: statement.where(backend.in_values(_messages.position)))

    return [restrict_to_positions(statement) for statement, _ in _build_sources(shape)]


def _build_sources(shape: _QueryShape) -> list[tuple[Statement, ColumnElement[int]]]:
    """Return statements that together select every match, each with the indexed column that orders it."""
    names = shape.filter_names
    matching = _SUMMARIES.where(*(_messages[name] == bindparam(name, "") for name in EQUALITY_FILTERS if name in names))
    if shape.channel_count is not None:
        channels = [bindparam(f"channel_{index}", "", Text) for index in range(shape.channel_count)]
        matching = matching.where(_messages.channel.in_(channels) if channels else false())
    if "since" in names:
        matching = matching.where(_messages.accepted_at >= bindparam("since", None))
    if "until" in names:
        matching = matching.where(_messages.accepted_at < bindparam("until", None))
    has_tag = _tags.tag == bindparam("tag", "")
    if by_identifier := _select_by_identifier(names, matching):
        tagged = [exists().where(_tags.id == _messages.id, has_tag)] if "tag" in names else []
        return [(source.where(*tagged), _messages.position) for source in by_identifier]
    if "tag" in names:
        late = select(_tags.id).where(has_tag, _tags.position == ADDED_BY_FINAL)
        return [
            (matching.where(has_tag, _tags.position == _messages.position), _tags.position),
            (matching.where(_messages.id.in_(late)), _messages.position),
        ]
    return [(matching.where(UNSENT) if shape.is_unsent else matching, _messages.position)]


def _select_by_identifier(names: frozenset[str], matching: Statement) -> list[Statement]:
    if "platform_id" in names:
        platform_id: ColumnElement[str] = bindparam("platform_id", "")
        has_receipt = _messages.position.in_(select(_receipts.position).where(_receipts.platform_id == platform_id))
        return [matching.where(has_receipt), matching.where(_messages.platform_id == platform_id)]
    if names.isdisjoint(("id", "session")) and names >= {"channel", "conversation"}:
        address: ColumnElement[str] = bindparam("address", "")
        return [matching.where(_messages.session == address), matching.where(_messages.routed_from == address)]
    return [] if names.isdisjoint(_IDENTIFIER_FILTERS) else [matching]


def _iter_position_ranges(session: SqlSession, query: Search) -> Iterator[tuple[int, int]]:
    """Yield the position ranges that can contain a match, in the requested order."""
    first, last = query.position_range
    masks = [RELATION_BITS.get(name, 0) for name in (query.direction, query.relation) if name is not None]
    if query.channel is not None and query.conversation is None and query.sender is None:
        masks.append(compute_channel_bit(query.channel))
    elif query.channels is not None and all(getattr(query, name) is None for name in ("id", "key", "channel")):
        masks.append(sum(set(map(compute_channel_bit, query.channels))))
    conditions = [_blocks.relations.bitwise_and(mask) != 0 for mask in masks]
    if query.since is not None:
        conditions.append(_blocks.latest >= query.since)
    if query.until is not None:
        conditions.append(_blocks.earliest < query.until)
    if not conditions:
        yield first, last
        return
    order, count = _blocks.block.desc() if query.newest_first else _blocks.block, _FIRST_BLOCK_PAGE_SIZE
    while first <= last:
        blocks = select(_blocks.block).where(
            *conditions, _blocks.block.between(first // BLOCK_SIZE, last // BLOCK_SIZE)
        )
        numbers = [number for (number,) in session.run_once(blocks.order_by(order).limit(count))]
        for low, high in _iter_consecutive_ranges(numbers):
            yield max(first, low * BLOCK_SIZE), min(last, (high + 1) * BLOCK_SIZE - 1)
        if len(numbers) < count:
            return
        first, last = (
            (first, numbers[-1] * BLOCK_SIZE - 1) if query.newest_first else ((numbers[-1] + 1) * BLOCK_SIZE, last)
        )
        count *= 8


def _iter_consecutive_ranges(numbers: list[int]) -> Iterator[tuple[int, int]]:
    """Yield the lowest and highest number of each run of consecutive `numbers`."""
    start = 0
    for index, number in enumerate(numbers):
        if index + 1 == len(numbers) or abs(numbers[index + 1] - number) > 1:
            yield min(numbers[start], number), max(numbers[start], number)
            start = index + 1
