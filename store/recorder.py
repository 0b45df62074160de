"""eventsourcing's recorder over the events table. `Recorder.insert_events` is the only way to append an event."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from math import inf
from typing import Any
from uuid import UUID

from eventsourcing.persistence import ApplicationRecorder, Notification, StoredEvent, Subscription
from sqlalchemy import ClauseElement, select

from .append import AppendResult, AppendTransaction, StoredEvents
from .changeset import Changeset
from .database import Database
from .projection import ReadModels
from .schema import events, head_position
from .segments import (
    INTENT_TOPICS,
    EventRecord,
    event_rows,
    has_topic,
    needs_earlier_intent,
    overlaps_positions,
    unpack_rows,
)
from .sql import CompiledStatement, SqlSession

_INTENT_ROWS = CompiledStatement(
    lambda backend: event_rows.where(backend.in_values(events.c.stream), has_topic(*INTENT_TOPICS))
)
_HEAD = CompiledStatement(select(head_position))


def get_head_position(session: SqlSession) -> int:
    return int(session.run(_HEAD)[0][0])


class Recorder(ApplicationRecorder):
    def __init__(self, database: Database, generate_commit_id: Callable[[], int]) -> None:
        self._database = database
        self._generate_commit_id = generate_commit_id

    def insert_events(
        self,
        stored_events: StoredEvents,
        *,
        changesets: Sequence[Changeset[Any]] = (),
        projections: ReadModels | None = None,
        session: SqlSession | None = None,
        yields_to_outbox: bool = False,
        on_result: Callable[[AppendResult], object] | None = None,
        **kwargs: Any,
    ) -> Sequence[int]:
        """Append `stored_events` in the transaction of `session`, or in a new one, and return their positions.

        With `changesets`, which carry the leases and blobs, `stored_events` are their segments. `projections` are
        updated with them. A changeset whose version or lease is stale is skipped, and reported to `on_result`.
        Without `changesets`, a version conflict raises `IntegrityError` and nothing is written.
        With `yields_to_outbox`, a new stream raises `OutboxNotEmpty` while the outbox has rows.
        """
        transaction = AppendTransaction(stored_events, changesets, projections, yields_to_outbox)
        if session is None:
            result = transaction.commit(self._database, self._generate_commit_id())
        else:
            result = transaction.write(session)
        if on_result:
            on_result(result)
        return list(range(result.commit.base + 1, result.commit.head + 1))

    def select_events(
        self,
        originator_id: UUID | str,
        *,
        gt: int | None = None,
        lte: int | None = None,
        desc: bool = False,
        limit: int | None = None,
    ) -> Sequence[StoredEvent]:
        statement = event_rows.where(events.c.stream == str(originator_id)).order_by(events.c.version)
        rows = self._database.read(lambda session: session.run_once(statement))
        lower, upper = -inf if gt is None else gt, inf if lte is None else lte
        records = [record for record in unpack_rows(rows) if lower < record[2] <= upper]
        return _create_notifications(reversed(records) if desc else records, limit)

    def select_notifications(
        self,
        start: int | None,
        limit: int,
        stop: int | None = None,
        topics: Sequence[str] = (),
        *,
        inclusive_of_start: bool = True,
    ) -> Sequence[Notification]:
        first, last = 0 if start is None else start + (not inclusive_of_start), inf if stop is None else stop
        in_range = events.c.position >= first if stop is None else overlaps_positions(first, stop)
        # The first row's events with these topics may all precede `first`.
        statement = event_rows.where(in_range).order_by(events.c.position).limit(limit + 1)
        records = self._database.read(
            partial(_read_records, statement.where(has_topic(*topics)) if topics else statement)
        )
        matches = (record for record in records if first <= record[0] <= last and (not topics or record[3] in topics))
        return _create_notifications(matches, limit)

    def max_notification_id(self) -> int | None:
        return self._database.read(get_head_position) or None

    def subscribe(self, gt: int | None = None, topics: Sequence[str] = ()) -> Subscription[ApplicationRecorder]:
        raise NotImplementedError("subscribe is not supported: use select_notifications")


def _read_records(statement: ClauseElement, session: SqlSession) -> Iterator[EventRecord]:
    """Return the events of the rows that `statement` selects, and of the intents that those refer to."""
    with session.backend.read_snapshot(session):
        rows = session.run_once(statement)
        streams = sorted({(stream,) for _, stream, _, topic_list, _ in rows if needs_earlier_intent(topic_list)})
        rows_by_position = {row[0]: row for row in (*session.run_batch(_INTENT_ROWS, streams), *rows)}
    return unpack_rows(row for _, row in sorted(rows_by_position.items()))


def _create_notifications(records: Iterable[EventRecord], limit: int | None) -> list[Notification]:
    return [
        Notification(stream, version, topic, payload, id)
        for id, stream, version, topic, payload in islice(records, limit)
    ]
