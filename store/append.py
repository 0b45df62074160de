"""The transaction behind `Recorder.insert_events`.

Under the write lock it reads the preconditions, seals and inserts the events, and updates the projections. An append
must follow its stream's last version, which deduplicates keyed messages and fences stale workers. One that names a
lease also needs that lease's current epoch. Positions are assigned under the lock, so they follow the order of commits.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from eventsourcing.persistence import IntegrityError, MapperDeserialisationError, StoredEvent
from sqlalchemy import ClauseElement, bindparam, delete, func, select

from ..domain.errors import StoreError
from ..domain.outbound.events import AttemptStarted
from ..domain.tombstone import Erased
from . import blobs, hash_chain, schema
from .backends.base import Backend
from .changeset import Changeset, Commit, Segment
from .database import CommitUncertain, Database
from .hash_chain import EventRow
from .mapper import decode
from .projection import ReadModels, Rows
from .schema import events, leases, meta
from .segments import count_events
from .sql import CompiledStatement, RowStruct, SqlSession, Utf8

type StoredEvents = Sequence[StoredEvent | Segment]
type _Changesets = Sequence[Changeset[Any]]


class VersionConflict(StoreError):
    """The stream's last version is not the one that the changeset is based on, or its parent is erased."""


class LeaseLost(StoreError):
    """The changeset's lease has a later epoch."""


class OutboxNotEmpty(Exception):
    """The outbox has rows that were committed before these events, and must get earlier positions."""


class AppendResult(NamedTuple):
    commit: Commit
    rejections: dict[int, VersionConflict | LeaseLost]
    """By the index of the changeset."""


class _StreamHead(RowStruct):
    stream: str
    version: int


def _select_changed_streams(backend: Backend) -> ClauseElement:
    expected = backend.values_table([events.c.stream, events.c.version]).c
    last_version = select(func.max(events.c.version)).where(events.c.stream == expected.stream).scalar_subquery()
    return select(expected.stream).where(func.coalesce(last_version != expected.version, expected.version > 0))


_CHANGED_STREAMS = CompiledStatement(_select_changed_streams)
_ledger_state = (schema.head_position, meta.c.format_version, meta.c.projections_version, meta.c.moved_to)
_PRECONDITIONS = CompiledStatement(
    lambda backend: (
        select(leases.c.name, leases.c.epoch, *_ledger_state, schema.has_staged_rows, *hash_chain.chain_end_columns)
    ).select_from(meta.outerjoin(leases, backend.in_values(leases.c.name)))
)
_TOMBSTONES = CompiledStatement(
    lambda backend: select(events.c.stream, Utf8(events.c.state)).where(
        backend.in_values(events.c.stream), events.c.topic == Erased.TOPIC
    )
)
_TRUNCATE = CompiledStatement(lambda backend: delete(events).where(backend.in_values(events.c.stream)))
_COMMITTED = CompiledStatement(
    select(events.c.position)
    .where(events.c.position.between(bindparam("first", 0), bindparam("last", 0)))
    .where(events.c.token == bindparam("commit_id", 0))
    .limit(1)
)


def find_changed_streams(session: SqlSession, expected: Sequence[_StreamHead] | Sequence[tuple[str, int]]) -> set[str]:
    """Return the streams whose last version is not the expected one. A new stream expects 0."""
    return {stream for (stream,) in session.run_batch(_CHANGED_STREAMS, expected)}


def _is_erasure(tombstone_payload: bytes) -> bool:
    """Return False for a pruned message, and for a corrupt tombstone, which must not fail the whole commit."""
    try:
        event = decode(Erased.TOPIC, tombstone_payload)
    except MapperDeserialisationError:
        return False
    return isinstance(event, Erased) and event.reason == "erased"


def _must_follow_outbox(changeset: Changeset[Any]) -> bool:
    """A new message must not overtake a staged one, and an attempt must not overtake a staged cancellation."""
    return changeset.before is None or any(isinstance(event, AttemptStarted) for event in changeset.events)


class AppendTransaction:
    def __init__(
        self, stored_events: StoredEvents, changesets: _Changesets, models: ReadModels | None, yields_to_outbox: bool
    ) -> None:
        self._stored_events = stored_events
        self._changesets = changesets
        self._models = models
        self._yields_to_outbox = yields_to_outbox
        self._commit_id = 0

    def commit(self, database: Database, commit_id: int) -> AppendResult:
        """Write in a new transaction. If its commit is uncertain, repeat it unless `commit_id` is in the log."""
        self._commit_id = commit_id
        try:
            return database.write(self.write)
        except CommitUncertain as error:
            self._yields_to_outbox = False
            # A read could run before the first commit finishes. Acquiring the write lock waits for it.
            try:
                return database.write(self._write_unless_committed)
            except StoreError:
                raise error from None

    def _write_unless_committed(self, session: SqlSession) -> AppendResult:
        base, head, _ = self._result.commit
        is_committed = session.run(_COMMITTED, first=base + 1, last=head, commit_id=self._commit_id)
        return self._result if is_committed else self.write(session)

    def write(self, session: SqlSession) -> AppendResult:
        """Write in the transaction of `session`."""
        accepted, stored_events, models = self._changesets, self._stored_events, self._models
        lease_names = [lease[:1] for lease in {changeset.lease for changeset in accepted} if lease]
        rows = session.run(_PRECONDITIONS, **session.backend.encode_rows(lease_names))
        _, _, head, format_version, projections_version, moved_to, has_staged_rows, *chain_columns = rows[0]
        chain_end = hash_chain.create_chain_end(*chain_columns)
        # They differ only after tampering. Reusing the positions of removed events would hide it.
        base = max(head, chain_end.position)
        schema.reject_newer(session, format_version, projections_version, models.version if models else None)
        schema.reject_moved(session, moved_to)
        if has_staged_rows and self._yields_to_outbox and any(map(_must_follow_outbox, accepted)):
            raise OutboxNotEmpty
        if not accepted:
            self._check_versions(session)
        if rejections := self._find_rejections(session, {(row[0], row[1]) for row in rows}):
            mask = [index not in rejections for index, changeset in enumerate(accepted) if changeset.events]
            stored_events = list(compress(stored_events, mask))
            accepted = [changeset for index, changeset in enumerate(accepted) if index not in rejections]
        head = self._insert(session, stored_events, accepted, base, chain_end.digest)
        for projection in models.projections if models else ():
            projection.apply(Rows(session, projection.table), accepted)
        session.backend.notify_commit(session)
        self._result = AppendResult(Commit(base, head, accepted), rejections)
        return self._result

    def _check_versions(self, session: SqlSession) -> None:
        """Raise `IntegrityError` unless each event follows the previous version of its stream."""
        expected: dict[str, int] = {}
        last_versions: dict[str, int] = {}
        for event in self._stored_events:
            stream, version = str(event.originator_id), event.originator_version
            if last_versions.get(stream, expected.setdefault(stream, version - 1)) != version - 1:
                raise IntegrityError(f"version {version} of stream {stream} does not follow {last_versions[stream]}")
            last_versions[stream] = version
        if changed := find_changed_streams(session, list(expected.items())):
            raise IntegrityError(f"the events do not follow the last version of {', '.join(sorted(changed))}")

    def _find_rejections(
        self, session: SqlSession, current: set[tuple[str, int]]
    ) -> dict[int, VersionConflict | LeaseLost]:
        """Return the rejections, given the `current` leases. The first accepted changeset of a stream wins."""
        heads = [_StreamHead(item.after.id, item.after.version - len(item.events)) for item in self._changesets]
        changed = find_changed_streams(session, heads)
        parents = sorted({(item.parent_stream,) for item in self._changesets if item.parent_stream})
        tombstones = session.run_batch(_TOMBSTONES, parents)
        if erased := {stream for stream, payload in tombstones if _is_erasure(payload)}:
            changed |= {item.after.id for item in self._changesets if item.parent_stream in erased}
        rejections: dict[int, VersionConflict | LeaseLost] = {}
        for index, changeset in enumerate(self._changesets):
            if changeset.lease is not None and changeset.lease not in current:
                rejections[index] = LeaseLost(changeset.lease.name)
            elif (stream := changeset.after.id) in changed:
                rejections[index] = VersionConflict(stream)
            else:
                changed.add(stream)
        return rejections

    def _insert(
        self, session: SqlSession, stored_events: StoredEvents, changesets: _Changesets, base: int, chain_digest: bytes
    ) -> int:
        """Return the position of the last event."""
        commit_id, first, truncated_streams = self._commit_id, base + 1, []
        blobs_by_digest: dict[str, bytes] = {}
        for changeset in changesets:
            changeset.positions = range(first, first := first + len(changeset.events))
            for event in changeset.events:
                if event.TRUNCATES_STREAM:
                    truncated_streams.append(changeset.after.id)
            if changeset.blobs:
                blobs_by_digest |= changeset.blobs
        blobs.put(session, blobs_by_digest)
        if truncated_streams:
            hash_chain.redact_streams(session, truncated_streams)
            session.run_batch(_TRUNCATE, [(stream,) for stream in truncated_streams])
        rows, position = [], base
        for item in stored_events:
            position += count_events(item.topic)
            stream, version = str(item.originator_id), item.originator_version
            rows.append(EventRow(position, stream, version, item.topic, item.state.decode(), commit_id))
        if rows:
            hash_chain.write_chain_end(session, hash_chain.seal_rows(rows, chain_digest))
            Rows(session, events).insert(rows)
        return position
