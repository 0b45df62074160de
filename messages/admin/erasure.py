"""Replaces messages with tombstones and deletes their attachments, for `erase` and `prune`.

Each page of messages is one transaction, so running an interrupted erasure again completes it. All methods block.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

from ...domain.errors import StoreUnavailable
from ...domain.inbound.incoming import NO_TARGET
from ...domain.message import Direction
from ...domain.outbound.state import Outbound
from ...domain.outcomes import derive_report_facts
from ...domain.tombstone import Erased, Reason, SessionBoundary, Tombstone, digest_content
from ...projections.attachments import Attachments, find_referring_id
from ...projections.listing import Pager
from ...projections.message_index import Summary, list_ids_by_causes, summarize_stream
from ...projections.search import Search
from ...store import blobs, recorder, stream_reader
from ...store.call_journal.reader import remove_obsolete_records
from ...store.changeset import Changeset
from ...store.event_store import EventStore
from ...store.maintenance import stream_erasure
from ...store.maintenance.rebuild import ProgressCallback
from ...store.outbox_reader import load_streams
from ...store.projection import Rows
from ...store.sql import SqlSession
from .channel_erasure import erase_from_channel, list_channel_prunes, prune_channels
from .erasure_policy import PruneCount, PrunePolicy, find_scope, is_in_child_conversation, list_linked_ids
from .filters import build_query
from .sender_selection import SenderSelection
from .session_boundaries import create_boundary, iter_obsolete_boundaries

PAGE_SIZE = 500

type Predicate = Callable[[SqlSession, Changeset[Any]], bool]


@dataclass
class Eraser:
    _store: EventStore
    _reason: Reason
    _actor: str
    _dry_run: bool
    _scrub: bool

    def erase_conversation(self, address: str) -> int:
        scope, count = self._store.database.read(partial(find_scope, address)), 0
        # The conversation's own messages go last: after an interruption, the next run derives its scope from them.
        if not self._dry_run:
            self._store.write(partial(erase_from_channel, self._store, scope.channel, scope.chat_ids))
        if NO_TARGET.id not in scope.chat_ids:
            unassigned = Search(channel=scope.channel, conversation=NO_TARGET.id)
            count += self._erase_matches(unassigned, scope.is_in_raw_payload)
        for id in self._store.database.read(partial(list_linked_ids, scope.addresses)):
            count += self._erase_matches(Search(id=id), lambda *_: True)
        for alias in scope.addresses:
            actions = Search(session=alias, channel=scope.channel, relation="action")
            count += self._erase_matches(actions, partial(is_in_child_conversation, alias))
            # The second pass erases replies committed after the first pass's listing and before its tombstones.
            for _ in range(1 if self._dry_run else 2):
                count += self._erase_matches(build_query({"to": alias}), lambda *_: True)
        self._remove_residue()
        return count

    def erase_sender(self, channel: str, sender_id: str) -> int:
        if not self._dry_run:
            self._store.drain_outbox()
        selection = SenderSelection(self._store.database, channel, sender_id)
        if self._dry_run:
            return len(selection.summaries)
        person, count = selection.person, 0
        self._store.write(partial(erase_from_channel, self._store, channel, person.ids | person.chat_ids))
        # In reverse, so that after an interruption the next run still finds every remaining message.
        for page in batched(reversed(selection.summaries.values()), PAGE_SIZE, strict=False):
            self._store.drain_outbox()
            count += self._store.write(partial(self._erase_with_new_effects, page, selection.head_position))
        self._remove_residue()
        return count

    def prune_related(self, ids: Sequence[str], policy: PrunePolicy) -> None:
        """Prune what has become prunable through the messages `ids`, in one transaction. Rewrites no file."""
        if summaries := self._store.database.read(partial(policy.find_prunable, ids)):
            self._store.write(partial(self._prune_and_overwrite, summaries, policy))

    def prune_channel_streams(self, cutoff: float) -> None:
        if self._store.database.read(partial(list_channel_prunes, self._store, cutoff)):
            self._store.write(partial(prune_channels, self._store, cutoff))

    def prune(self, policy: PrunePolicy, progress: ProgressCallback | None) -> PruneCount:
        count = self._erase_matches(Search(until=policy.cutoff), policy.is_prunable, progress)
        if not self._dry_run:
            self.prune_channel_streams(policy.cutoff)
        self._remove_residue()
        return PruneCount(count, policy.retained_counts)

    def _erase_matches(self, query: Search, predicate: Predicate, progress: ProgressCallback | None = None) -> int:
        database, count = self._store.database, 0
        if not self._dry_run:
            self._store.drain_outbox()
        head, pager = database.read(recorder.get_head_position), Pager(query, PAGE_SIZE)
        while page := database.read(pager.read_page):
            if summaries := {summary.id: summary for summary in page if summary.to}:
                if not self._dry_run:
                    # The page may list rows that were staged after the run started.
                    self._store.drain_outbox()
                run = database.read if self._dry_run else self._store.write
                count += run(partial(self._erase_page, summaries, predicate))
            if progress:
                progress(min(page[-1].position, head), head)
        return count

    def _erase_with_new_effects(self, page: Sequence[Summary], head_position: int, session: SqlSession) -> int:
        """Also erase the replies that were committed after `head_position`. The tombstones reject later ones."""
        summaries = {summary.id: summary for summary in page}
        ids = list(summaries)
        while ids := list_ids_by_causes(session, ids):
            effects = map(summarize_stream, stream_reader.read_streams(session, ids))
            summaries |= {effect.id: effect for effect in effects if effect.position > head_position}
        return self._erase_page(summaries, lambda *_: True, session)

    def _prune_and_overwrite(self, summaries: Mapping[str, Summary], policy: PrunePolicy, session: SqlSession) -> None:
        with session.backend.overwrite_deleted_data(session):
            self._erase_page(summaries, policy.is_prunable, session)

    def _erase_page(self, summaries: Mapping[str, Summary], predicate: Predicate, session: SqlSession) -> int:
        streams = {
            id: stream
            for id, stream in load_streams(session, list(summaries)).items()
            if not isinstance(stream.after, Tombstone) and predicate(session, stream)
        }
        if not self._dry_run:
            digests = {digest for _, digest in Rows(session, Attachments.table).select(list(streams))}
            removed = {id: summaries[id] for id in streams}
            tombstones = dict(iter_obsolete_boundaries(session, removed))
            for id, stream in streams.items():
                boundary = create_boundary(session, removed[id], stream.after, removed)
                tombstones[id] = (stream.after.version, self._create_tombstone(removed[id], stream, boundary))
            stream_erasure.replace_streams(self._store, session, tombstones)
            blobs.delete(session, [digest for digest in digests if not find_referring_id(session, digest)])
        return len(streams)

    def _create_tombstone(self, summary: Summary, stream: Changeset[Any], boundary: SessionBoundary | None) -> Erased:
        """The fields come from `summary`, so that an unreadable stream can be erased too."""
        direction: Direction = "inbound" if summary.direction == "inbound" else "outbound"
        index_fields = (summary.position, summary.accepted_at, direction, summary.relation or "")
        state, now, digest = stream.after, self._store.runtime.now(), None
        if self._reason == "pruned" and isinstance(state, Outbound) and state.intent.key is not None:
            digest = digest_content(state.intent)
        facts = derive_report_facts(state, stream.events, removed_at=now)
        return Erased(now, self._reason, self._actor, *index_fields, digest, facts, boundary)

    def _remove_residue(self) -> None:
        if self._dry_run:
            return
        self._store.write(partial(stream_erasure.drop_incomplete_rebuilds, self._store))
        remove_obsolete_records(self._store.database)
        try:
            if self._scrub:
                self._store.database.read(stream_erasure.purge_deleted_data)
        except StoreUnavailable as error:
            advice = "the messages are erased, but their bytes may remain in the database files: run this again"
            raise StoreUnavailable(f"{error}; {advice}") from error
