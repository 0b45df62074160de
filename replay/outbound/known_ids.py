"""Reads the platform message ids that a channel recorded around a call with an unknown outcome.

They come from the event log, whose order shows which ids existed before the call. No projection has that order, and
one would cost every send a row for the sake of a rare recovery.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

from eventsourcing.persistence import MapperDeserialisationError
from sqlalchemy import bindparam

from ...adapters import Adapter, Call
from ...adapters.call import KnownId, KnownMessages, Timing
from ...domain.errors import InvalidMessage
from ...domain.event import Event
from ...domain.inbound.state import Received
from ...domain.live.events import PreviewShown, PreviewSought, PreviewStarted
from ...domain.outbound import events as e
from ...domain.outbound.state import Outbound
from ...domain.receipt import ReceiptPart
from ...projections.message_index import MessageIndex
from ...projections.search import Search, search
from ...store.mapper import decode
from ...store.recorder import get_head_position
from ...store.schema import events
from ...store.segments import event_rows, has_topic, unpack_rows
from ...store.sql import CompiledStatement, Row, SqlSession
from ...store.stream_reader import read_streams
from .unconfirmed_posts import RECEIPT_TYPES, compute_window_end, iter_unconfirmed_posts

LOOKBACK_POSITIONS = 5000
"""How far before the call the log is read. The latest messages of the call's own conversation are always read."""
LOOKAHEAD_POSITIONS = 1_000_000
PAGE_POSITIONS = 5000
"""Bounds the memory for message texts, which share rows with the events that are read."""
CONVERSATION_MESSAGE_COUNT = 5

type _Record = tuple[int, str, str, str, bytes]
"""An event's position, stream, conversation, topic and JSON."""

_RECEIPT_TYPES = (*RECEIPT_TYPES, PreviewSought)
_TOPICS = [
    event_type.TOPIC for event_type in (*_RECEIPT_TYPES, PreviewShown, PreviewStarted, e.AttemptStarted, Received)
]

_messages = MessageIndex.table.c
_ROWS = (
    event_rows.add_columns(_messages.conversation)
    .join(MessageIndex.table, _messages.id == events.c.stream)
    .where(_messages.channel == bindparam("channel", ""), has_topic(*_TOPICS))
)
_IN_RANGE = CompiledStatement(_ROWS.where(events.c.position.between(bindparam("first", 0), bindparam("last", 0))))
_IN_STREAMS = CompiledStatement(lambda backend: _ROWS.where(backend.in_values(events.c.stream)))


def read_known_messages(session: SqlSession, call: Call, adapter: Adapter) -> KnownMessages | None:
    """Return None if the first call is not in the log, as for a message that a restored backup shows as unsent."""
    assert call.check is not None
    first_call, last_call = call.check.first_call, call.check.last_call
    stream = next(read_streams(session, [call.message_id]), None)
    if stream is None or first_call not in stream.events:
        return None
    call_position = stream.positions[stream.events.index(first_call)]
    window_end = compute_window_end(last_call, adapter.options.settle)
    parse_target = cache(adapter.parse_target)
    late_streams: set[str] = set()
    known_ids: list[KnownId] = []
    open_call_counts: Counter[str] = Counter()
    for position, stream_id, conversation, topic, payload in _read_events(session, call, call_position):
        # An id that is left out only makes the search longer.
        with suppress(MapperDeserialisationError, InvalidMessage):
            event, chat = decode(topic, payload), parse_target(conversation).id
            if isinstance(event, e.AttemptStarted):
                is_late = event.boot_id == last_call.boot_id and event.monotonic_time >= window_end
                (late_streams.add if is_late else late_streams.discard)(stream_id)
            is_after = stream_id in late_streams and isinstance(event, e.PartRecorded)
            timing: Timing = "before" if position < call_position else "after" if is_after else "during"
            parts = list(_iter_posted_parts(event))
            known_ids += [KnownId(chat, part, not isinstance(event, Received), timing) for part in parts]
            if chat == call.intent.target.id and isinstance(event, e.AttemptStarted | PreviewStarted):
                open_call_counts[stream_id] += 1
            elif open_call_counts[stream_id] and parts and isinstance(event, e.PartRecorded | PreviewShown):
                open_call_counts[stream_id] -= 1
    platform_ids = {known.part.platform_id for known in known_ids} - {None}
    unconfirmed_posts = [
        post
        for stream in read_streams(session, list(+open_call_counts))
        if isinstance(stream.after, Outbound)
        for post in iter_unconfirmed_posts(stream.after, stream.events, call, platform_ids, adapter.options.settle)
    ]
    return KnownMessages(known_ids, unconfirmed_posts)


def _read_events(session: SqlSession, call: Call, call_position: int) -> list[_Record]:
    """Return the events in log order."""
    channel, conversation = call.intent.channel, call.intent.conversation
    latest = {"conversation": conversation, "before": call_position, "limit": CONVERSATION_MESSAGE_COUNT}
    queries = [
        Search(channel=channel, newest_first=True, **latest, **condition)  # type: ignore[arg-type]
        for condition in ({"status": "sent"}, {"direction": "inbound"})
    ]
    stream_ids = {call.message_id, *(summary.id for query in queries for summary in search(session, query))}
    rows = session.run_batch(_IN_STREAMS, [(stream_id,) for stream_id in sorted(stream_ids)], channel=channel)
    records = set(_iter_records(rows))
    end = min(call_position + LOOKAHEAD_POSITIONS, get_head_position(session))
    for first in range(max(call_position - LOOKBACK_POSITIONS, 1), end + 1, PAGE_POSITIONS):
        last = min(first + PAGE_POSITIONS - 1, end)
        records.update(_iter_records(session.run(_IN_RANGE, channel=channel, first=first, last=last)))
    return sorted(records)


def _iter_records(rows: Sequence[Row]) -> Iterator[_Record]:
    conversations = {row[1]: row[-1] for row in rows}
    for position, stream, _, topic, payload in unpack_rows(row[:-1] for row in rows):
        if topic in _TOPICS:
            yield position, stream, conversations[stream], topic, payload


def _iter_posted_parts(event: Event) -> Iterator[ReceiptPart]:
    if isinstance(event, e.Found) and event.by:
        return  # An operator may mistype an id, and the wrong one may be that of the unit.
    if isinstance(event, _RECEIPT_TYPES):
        yield from (part for part in event.parts if part.action == "send")
    elif isinstance(event, PreviewShown) and event.part is not None:
        yield event.part
    # The id of a reaction, a button click or an echo may be that of the very message whose outcome is unknown.
    elif (
        isinstance(event, Received) and (incoming := event.envelope.incoming).is_message_or_command and not incoming.own
    ):
        yield ReceiptPart(incoming.platform_id)
