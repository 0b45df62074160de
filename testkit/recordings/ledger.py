"""Reads the messages of a ledger: the recorded one, or the one that a replay writes."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from ...domain.event import Aggregate
from ...domain.inbound import events as e
from ...domain.inbound.state import Inbound
from ...domain.outbound.state import IntentRecorded, Outbound
from ...domain.relation import Reply
from ...projections.listing import Pager
from ...projections.message_index import Summary
from ...projections.search import Search, search
from ...store.changeset import Changeset
from ...store.database import Database
from ...store.stream_reader import read_streams

PAGE_SIZE = 500

type Stream = Changeset[Any]

_ID_PREFIX = re.compile(r"([0-9a-f]{24}):")
_END_EVENTS = (e.Handled, e.Interrupted, e.Dropped, e.DeadLettered, e.Merged)


def get_end_time(turn: Stream) -> float:
    """Return when the inbound event `turn` last ended, or the time of its last event if it has not."""
    is_done = turn.after.job.state == "done"
    return next(event.at for event in reversed(turn.events) if not is_done or isinstance(event, _END_EVENTS))


def get_sending_turn_id(message: Stream) -> str | None:
    """Return the turn whose handler sent `message`, unless that is a reply or was recorded in format 1."""
    return event.turn_id if isinstance(event := message.events[0], IntentRecorded) else None


class LedgerReader:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._page: dict[str, Stream] = {}
        self._previous_page: dict[str, Stream] = {}

    def iter_summaries(self, query: Search) -> Iterator[list[Summary]]:
        """Yield the matches of `query` in pages, in the order of the log."""
        pager = Pager(query, PAGE_SIZE)
        while page := self.database.read(pager.read_page):
            yield page

    def search(self, query: Search) -> list[Summary]:
        return self.database.read(lambda session: search(session, query))

    def read_page(self, ids: Sequence[str]) -> list[Stream]:
        """Return the streams `ids` in that order, and cache them for `find_stream`."""
        self._previous_page, self._page = self._page, self._read_streams(ids)
        return [self._page[id] for id in ids if id in self._page]

    def find_stream(self, id: str) -> Stream | None:
        return self._page.get(id) or self._previous_page.get(id) or self._read_streams([id]).get(id)

    def find_state(self, id: str) -> Aggregate | None:
        return None if (stream := self.find_stream(id)) is None else stream.after

    def list_finished_effects(self, cause: str) -> list[Stream]:
        streams = self._read_streams(ids := [summary.id for summary in self.search(Search(cause=cause))])
        return [streams[id] for id in ids if streams[id].after.job.state == "done"]

    def find_turn_id(self, message: Outbound) -> str | None:
        """Return the inbound event whose handler sent `message`, as far as the ledger shows that."""
        intent = message.intent
        if isinstance(intent.relation, Reply) and intent.relation.inbound is not None:
            return intent.relation.inbound
        if (match := _ID_PREFIX.match(intent.key or "")) and self._is_during_turn(message, match[1]):
            return match[1]
        if (stream := self.find_stream(message.id)) and (turn_id := get_sending_turn_id(stream)):
            # A task that a handler started can outlive it.
            return turn_id if self._is_during_turn(message, turn_id) else None
        subject_id = intent.target_message_id or intent.reacted_message_id
        if subject_id is None or not isinstance(subject := self.find_state(subject_id), Outbound):
            return None
        turn_id = self.find_turn_id(subject)
        return turn_id if turn_id is not None and self._is_during_turn(message, turn_id) else None

    def _is_during_turn(self, message: Outbound, turn_id: str) -> bool:
        turn = self.find_stream(turn_id)
        return turn is not None and isinstance(turn.after, Inbound) and message.accepted_at <= get_end_time(turn)

    def _read_streams(self, ids: Sequence[str]) -> dict[str, Stream]:
        return self.database.read(lambda session: {stream.after.id: stream for stream in read_streams(session, ids)})
