"""Searches and counts all messages: those in the projections, and those still in the outbox.

Both are read in one snapshot, so a row that moves into the log concurrently is seen exactly once.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, starmap
from typing import Any

from msgspec.structs import replace

from ..domain.outbound.state import Outbound
from ..domain.search_filters import ListedStatus
from ..domain.text_search import has_phrases
from ..store import outbox, outbox_reader, recorder
from ..store.changeset import Changeset
from ..store.sql import SqlSession
from .message_index import UNREADABLE, Summary, summarize_stream
from .outcome_index import iter_outcomes
from .search import EQUALITY_FILTERS, MAX_POSITION, Search, search
from .status_counts import read_counts
from .text_index import tokenize_message


def list_messages(session: SqlSession, query: Search) -> list[Summary]:
    if not (query.reads_deferred_projections or outbox.has_messages(session)):
        return search(session, query)
    with session.backend.read_snapshot(session):
        return _search_log_and_outbox(session, query)


def count_messages(session: SqlSession) -> dict[ListedStatus, int]:
    """Return the number of messages by status."""
    if not outbox.has_messages(session):
        return read_counts(session)
    with session.backend.read_snapshot(session):
        staged = outbox_reader.read_streams(session, 0, MAX_POSITION)
        statuses: Iterable[ListedStatus] = (
            item.after.status if isinstance(item.after, Outbound) else UNREADABLE for item in staged
        )
        return dict(Counter(read_counts(session)) + Counter(statuses))


class Pager:
    """Reads every match of a query once, oldest first, also while staged rows move into the log.

    It stops at the messages that existed at its first page, so that it ends however busy the ledger is.
    """

    def __init__(self, query: Search, page_size: int) -> None:
        self._query = replace(query, limit=page_size)
        self._head: int | None = None
        self._last_staged_row: tuple[int, str] | None = None
        self._staged_cursor_id: str | None = None

    def read_page(self, session: SqlSession) -> list[Summary]:
        """Return the next page, which is empty after the last match."""
        with session.backend.read_snapshot(session):
            return self._read_page(session)

    def _read_page(self, session: SqlSession) -> list[Summary]:
        head, query = recorder.get_head_position(session), self._query
        if self._head is None:
            self._last_staged_row = outbox.get_last_row(session)
        if query.before is None and not (self._last_staged_row and outbox.has_row(session, *self._last_staged_row)):
            query = replace(query, before=head + 1)
        cursor_id = self._staged_cursor_id
        if cursor_id is not None and head != self._head:
            # Its provisional position has changed, or it has moved into the log.
            for moved in _search_log_and_outbox(session, Search(id=cursor_id)):
                query, cursor_id = replace(query, after=moved.position), cursor_id if moved.position > head else None
        self._head, self._staged_cursor_id = head, cursor_id
        if page := _search_log_and_outbox(session, query, cursor_id):
            query = replace(query, after=page[-1].position)
            self._staged_cursor_id = page[-1].id if page[-1].position > head else None
        self._query = query
        return page


def _search_log_and_outbox(session: SqlSession, query: Search, cursor_id: str | None = None) -> list[Summary]:
    """`cursor_id` is the staged message at `query.after`, if the caller knows it."""
    if query.newest_first:
        staged = list(islice(_search_staged(session, query), query.limit))
        return staged + search(session, replace(query, limit=query.limit - len(staged)))
    logged = search(session, query)
    return logged + list(islice(_search_staged(session, query, cursor_id), query.limit - len(logged)))


def _search_staged(session: SqlSession, query: Search, cursor_id: str | None = None) -> Iterator[Summary]:
    if query.platform_id is not None or query.status not in (None, "pending", "failed", UNREADABLE):
        return
    first, last = query.position_range
    streams: Iterable[Changeset[Any]]
    if cursor_id is not None:
        streams = outbox_reader.read_streams_after(session, cursor_id, first - 1)
    elif query.id is None:
        streams = outbox_reader.read_streams(session, first, last, descending=query.newest_first)
    else:
        streams = filter(None, [outbox_reader.find_stream(session, query.id)])
    expected = [(name, value) for name in EQUALITY_FILTERS if (value := getattr(query, name)) is not None]
    for stream in streams:
        summary = summarize_stream(stream)
        if (
            first <= summary.position <= last
            and all(getattr(summary, name) == value for name, value in expected)
            and (query.channels is None or summary.channel in query.channels)
            and (query.since is None or summary.accepted_at >= query.since)
            and (query.until is None or summary.accepted_at < query.until)
            and (query.tag is None or (isinstance(stream.after, Outbound) and query.tag in stream.after.intent.tags))
            and (query.text is None or has_phrases(tokenize_message(stream.after), query.text))
            and (query.outcome_criteria is None or any(starmap(query.outcome_criteria.matches, iter_outcomes(stream))))
        ):
            yield summary
