"""Puts a restored ledger into service.

A restored ledger has no record of what was sent after its backup. Before any lease is claimed, each unfinished or
held outbound message therefore gets a `Restored` event, which makes each of its remaining units an unknown outcome:
reconciled where the platform allows, otherwise held. Replies to inbound events from before the restore get the same
event when they are recorded. The work is done in pages and is idempotent, so the next start finishes it after a crash.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from ..domain.capabilities import Capabilities
from ..domain.failure import WORKER_CRASHED
from ..domain.inbound.state import Inbound
from ..domain.outbound.events import OutcomeUnknown, Restored
from ..domain.outbound.state import Outbound
from ..domain.public_positions import Epoch
from ..projections import job_queue
from ..projections.message_index import Summary
from ..projections.search import Search, search
from ..store import leases, recorder
from ..store.changeset import Changeset
from ..store.event_store import EventStore
from ..store.mapper import decode
from ..store.restore_point import RestorePoint, begin_restore_point, read_restore_point, write_restore_point
from ..store.sql import SqlSession
from ..store.stream_reader import read_streams
from .redacted_logging import log

PAGE_SIZE = 500


def mark_restored(store: EventStore) -> int:
    """Treat a ledger that was restored by other means like a backup. Return the number of messages marked."""
    store.open()
    head = store.database.read(recorder.get_head_position)
    # The time of the backup is not known, but it is not before the last event.
    last_events = store.recorder.select_notifications(head, 1)
    backup_at = decode(last_events[0].topic, last_events[0].state).at if last_events else 0.0
    store.drain_outbox()

    def begin(session: SqlSession) -> None:
        begin_restore_point(session, backup_at, recorder.get_head_position(session), head)
        leases.invalidate_leases(session)

    store.write(begin)
    return complete_restore(store)


def complete_restore(store: EventStore) -> int:
    """Mark the unfinished messages, if the ledger has an incomplete restore point. Return their number."""
    point, marked_count = store.database.read(read_restore_point), 0
    if point is not None and not point.is_complete:
        point = store.write(partial(_fix_restore_time, store))
        for ids in _iter_id_pages(store):
            marked_count += store.write(partial(_mark_page, store, point, ids))
        store.write(partial(write_restore_point, point=replace(point, is_complete=True)))
        log.warning("the ledger was restored from a backup: %d waiting messages may have been sent", marked_count)
    store.restored = None if point is None else point.event
    return marked_count


def get_restore_event(store: EventStore, inbound: Inbound, capabilities: Capabilities) -> Restored | None:
    """Return the event for a reply to `inbound`, if the handler may have sent that reply before the restore.

    An event that the platform dates before the restore is either a redelivery or arrived during the downtime. The two
    cannot be told apart, so its replies are marked only where reconciliation decides it without an operator.
    """
    if (event := store.restored) is None:
        return None
    is_decidable = capabilities.reconcile and capabilities.proves_absence and not capabilities.probes_ids
    time = min(inbound.accepted_at, inbound.message.timestamp) if is_decidable else inbound.accepted_at
    return event if time < event.at else None


def _iter_id_pages(store: EventStore) -> Iterator[list[str]]:
    last_id = ""
    while ids := store.database.read(partial(job_queue.list_job_ids, after=last_id, limit=PAGE_SIZE)):
        yield ids
        last_id = ids[-1]

    # A held message has no job, yet it may have been resolved since the backup, and its later units sent.
    def read_held_page(session: SqlSession) -> list[Summary]:
        return search(session, Search(status="unknown_after_send", after=last_position, limit=PAGE_SIZE))

    last_position = 0
    while page := store.database.read(read_held_page):
        yield [summary.id for summary in page]
        last_position = page[-1].position


def _fix_restore_time(store: EventStore, session: SqlSession) -> RestorePoint:
    point = read_restore_point(session)
    assert point is not None
    if point.event is None:
        now = store.runtime.read_clock()
        event = Restored(now.wall, point.backup_at, now.monotonic_time, now.boot_id)
        offset = max([int(now.wall * 1e6), *(epoch.offset + 1 for epoch in point.epochs)])
        point = replace(point, event=event, epochs=(*point.epochs, Epoch(point.shared_position, offset)))
        write_restore_point(session, point)
    return point


def _mark_page(store: EventStore, point: RestorePoint, ids: list[str], session: SqlSession) -> int:
    event, changes = point.event, list[Changeset[Any]]()
    assert event is not None
    for stream in read_streams(session, ids):
        state = stream.after
        if (
            isinstance(state, Outbound)
            and state.status in ("pending", "sending", "unknown_after_send")
            and stream.positions[0] <= point.position
            and (state.intent.send_at or 0) <= event.at
            and event not in stream.events
        ):
            crash = [OutcomeUnknown(event.at, WORKER_CRASHED)] if state.status == "sending" else []
            changes.append(Changeset(state, [*crash, event]))
    store.append_in_transaction(session, changes)
    return len(changes)
