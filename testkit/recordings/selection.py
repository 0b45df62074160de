"""Selects the part of a recording to replay. A filter selects whole conversations, and only times cut them."""

from collections.abc import Iterator
from math import inf

from msgspec.structs import replace

from ...domain.target import split_address
from ...domain.tombstone import digest_session
from ...projections.message_index import Summary
from ...projections.search import Search
from ...store.recorder import get_head_position
from .ledger import LedgerReader, Stream


class Selection:
    def __init__(self, recording: LedgerReader, query: Search) -> None:
        self.since = -inf if query.since is None else query.since
        self._recording = recording
        # What a running bot records from now on is left out.
        self._query = Search(until=query.until, before=recording.database.read(get_head_position) + 1)
        self._addresses: set[str] | None = None
        self._sessions: set[str] = set()
        if query != Search(until=query.until):
            self._addresses = set()
            for page in recording.iter_summaries(replace(query, before=self._query.before, deferred_position=0)):
                self._addresses.update(summary.to for summary in page if summary.to)
                self._sessions.update(summary.session for summary in page if summary.to)

    def iter_streams(self) -> Iterator[Stream]:
        """Yield the selected conversations' messages from their start, in the order of the log."""
        if self._addresses == set():
            return
        query, reset_sessions = self._query, set(map(digest_session, self._sessions))
        is_one_chat = self._addresses is not None and len(self._addresses) == 1 and self._sessions == self._addresses
        # The tombstone of a session reset has no address.
        if is_one_chat and not self._recording.search(Search(session=min(reset_sessions), limit=1)):
            channel, conversation = split_address(min(self._sessions))
            query = replace(query, channel=channel, conversation=conversation)
        for page in self._recording.iter_summaries(query):
            if ids := [summary.id for summary in page if self._includes(summary) or summary.session in reset_sessions]:
                yield from self._recording.read_page(ids)

    def _includes(self, summary: Summary) -> bool:
        return self._addresses is None or summary.to in self._addresses or summary.session in self._sessions
