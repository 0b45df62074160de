"""Replaces whole streams with tombstones, and clears other stored data for an erasure."""

from collections.abc import Iterator, Mapping

from sqlalchemy import ClauseElement, bindparam, select, update

from ...domain.event import InitialEvent
from ..changeset import Changeset
from ..event_store import EventStore
from ..projection import delete_projection_rows, reproject
from ..schema import events, leases
from ..segments import has_topic
from ..sql import SqlSession, cached_statement
from ..stream_reader import PAGE_STREAMS
from .rebuild import drop_projection_tables, iter_table_sets


@cached_statement
def _select_with_topic(_: object, topic: str) -> ClauseElement:
    rows = select(events.c.position, events.c.stream).where(has_topic(topic), events.c.position > bindparam("after", 0))
    return rows.order_by(events.c.position).limit(PAGE_STREAMS)


def replace_streams(store: EventStore, session: SqlSession, tombstones: Mapping[str, tuple[int, InitialEvent]]) -> None:
    """`tombstones` maps a stream id to its last version, read in this transaction, and its tombstone event."""
    changesets = [Changeset.create_stream(id, event, version=last + 1) for id, (last, event) in tombstones.items()]
    for table_set in iter_table_sets(session, store.models):
        delete_projection_rows(session, table_set, changesets)
    store.append_in_transaction(session, changesets)
    # The tombstones are applied now, or else a concurrent report would omit these messages.
    reproject(session, store.models.deferred_tables, changesets)


def drop_incomplete_rebuilds(store: EventStore, session: SqlSession) -> None:
    """Drop the shadow tables of a release with other projections, since erasure cannot delete their rows."""
    maintained = {table.name for table_set in iter_table_sets(session, store.models) for _, table in table_set}
    drop_projection_tables(session, store.models, keep=maintained)


def list_streams(session: SqlSession, prefix: str) -> list[str]:
    in_range = (events.c.stream > prefix, events.c.stream < prefix[:-1] + chr(ord(prefix[-1]) + 1))
    return [stream for (stream,) in session.run_once(select(events.c.stream).where(*in_range).distinct())]


def iter_streams_with_topic(session: SqlSession, topic: str) -> Iterator[list[str]]:
    """Scans the whole log, since topics have no index."""
    after = 0
    while rows := session.run(_select_with_topic(topic), after=after):
        yield [stream for _, stream in rows]
        after = rows[-1][0]


def set_lease_state(session: SqlSession, lease_name: str, state: str) -> None:
    session.run_once(update(leases).where(leases.c.name == lease_name).values(handover=state))


def purge_deleted_data(session: SqlSession) -> None:
    session.backend.purge_deleted_data(session)
