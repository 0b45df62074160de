"""Reads the log as events that each carry their message's identity and resulting status, but none of its content.

The positions in its parameters and results are public positions, which stay unique across restores.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import select

from ...domain.event import InitialEvent
from ...domain.failure import Failure
from ...domain.inbound.state import Inbound
from ...domain.message import Direction
from ...domain.outbound.result import Outcome, build_send_result, is_finished
from ...domain.outbound.state import Outbound
from ...domain.public_positions import PositionMap
from ...domain.tombstone import Tombstone
from ...domain.value import Value
from ...projections.message_index import MessageIndex, get_listed_status
from ...store import schema, stream_reader
from ...store.changeset import Changeset
from ...store.restore_point import read_position_map
from ...store.segments import list_positions, overlaps_positions
from ...store.sql import SqlSession
from ..engine import Engine

MAX_SCANNED_POSITIONS = 5000
"""Bounds the cost of one read when most events belong to other channels."""

_events, _messages = schema.events.c, MessageIndex.table.c


class MessageEvent(Value, frozen=True, kw_only=True, omit_defaults=False):
    position: int
    type: str
    at: float
    id: str
    version: int
    direction: Direction
    status: str
    channel: str | None = None
    to: str | None = None
    key: str | None = None
    action: str | None = None
    cause: str | None = None
    attempts: int | None = None
    outcome: Outcome | None = None
    finished: bool | None = None
    platform_ids: tuple[str, ...] = ()
    failure: Failure | None = None


class EventPage(NamedTuple):
    events: list[MessageEvent]
    next: int
    """The last position that was read."""
    head: int
    """The last position in the log. If the log lacks the requested position, the last one before that."""


async def read_event_page(engine: Engine, after: int, limit: int, channels: frozenset[str] | None) -> EventPage:
    """Return up to `limit` events after the position `after`. The page can be empty before the end of the log."""
    async with engine.open_store() as store:
        read_page = partial(_read_page, after, limit, channels)
        return await store.run_lookup(partial(store.sync_store.database.read, read_page))


async def read_positions(engine: Engine) -> PositionMap:
    async with engine.open_store() as store:
        return await store.run_lookup(partial(store.sync_store.database.read, read_position_map))


def _read_page(public_after: int, limit: int, channels: frozenset[str] | None, session: SqlSession) -> EventPage:
    positions = read_position_map(session)
    after = positions.to_log(public_after)
    if after == positions.head or positions.to_public(after) != public_after:
        return EventPage([], public_after, positions.to_public(after))
    last = min(positions.head, after + MAX_SCANNED_POSITIONS)
    statement = select(_events.position, _events.stream, _events.topic).where(overlaps_positions(after + 1, last))
    if channels is None:
        rows = session.run_once(statement.order_by(_events.position).limit(limit))
    else:
        channel = select(_messages.channel).where(_messages.id == _events.stream).scalar_subquery()
        rows = [row for row in session.run_once(statement.add_columns(channel)) if row[3] in channels]
    entries = sorted(
        (position, row[1]) for row in rows for position in list_positions(row[0], row[2]) if after < position <= last
    )[:limit]
    if len(entries) == limit:
        last = entries[-1][0]
    # A message that is erased after the first query has no event in the range any more.
    streams = stream_reader.read_streams(session, [stream for _, stream in entries])
    events = [event for stream in streams for event in _iter_events(stream, after, last, positions)]
    events.sort(key=lambda event: event.position)
    return EventPage(events, positions.to_public(last), positions.public_head)


def _iter_events(stream: Changeset[Any], after: int, last: int, positions: PositionMap) -> Iterator[MessageEvent]:
    if not isinstance(stream.after, Outbound | Inbound | Tombstone):
        return
    first_event = stream.events[0]
    assert isinstance(first_event, InitialEvent)
    state: Any = first_event.create_state(stream.after.id, stream.after.version - len(stream.events) + 1)
    for position, event in zip(stream.positions, stream.events, strict=True):
        if position > last:
            return
        if event is not first_event:
            state = state.apply(event)
        if position > after:
            fields = _build_fields(state)
            yield MessageEvent(
                position=positions.to_public(position), type=event.get_type_name(), at=event.at, **fields
            )


def _build_fields(state: Outbound | Inbound | Tombstone) -> dict[str, Any]:
    fields = {"id": state.id, "version": state.version, "status": get_listed_status(state)}
    if isinstance(state, Tombstone):
        return fields | {"direction": state.erasure.direction}
    fields["attempts"] = state.attempts
    if isinstance(state, Inbound):
        return fields | {"direction": "inbound", "channel": state.envelope.channel, "to": state.envelope.address}
    intent, result = state.intent, build_send_result(state)
    return fields | {
        "direction": "outbound",
        "channel": intent.channel,
        "to": intent.address,
        "key": intent.key,
        "action": intent.action,
        "cause": intent.cause,
        "outcome": result.status,
        "finished": is_finished(state),
        "platform_ids": result.receipt.platform_ids if result.receipt else (),
        "failure": result.failure,
    }
