"""Packs the events of one changeset, a *segment*, into one row of the events table, and unpacks rows into events.

A row has the position and the version of its last event, their topics separated by spaces, and an array with the
array of each (see `compact_events`). A single event without a layout is stored as its topic and its JSON object.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from msgspec import json
from sqlalchemy import ColumnElement, func, or_, select

from ..domain.event import Event
from ..domain.live.events import FinalRecorded
from ..domain.outbound.events import BatchRendered
from ..domain.outbound.state import IntentRecorded, Outbound
from ..domain.value import Json
from .changeset import Changeset, Segment
from .compact_events import DEFAULT_LAYOUT, LAYOUTS, UNPACK_ERRORS, pack_event, unpack_event
from .mapper import ENCODE_ERRORS, convert_encode_error, encode, encode_json, to_json_objects
from .schema import events
from .sql import Row, Utf8

INTENT_TOPICS = (IntentRecorded.TOPIC, FinalRecorded.TOPIC)
_TOPIC_CODES = {topic: layout.code for topic, layout in LAYOUTS.items()}
_TOPICS_BY_CODE = {code: topic for topic, code in _TOPIC_CODES.items()}

type EventRecord = tuple[int, str, int, str, bytes]
"""The position, stream, version, topic and JSON of one event."""

event_rows = select(events.c.position, events.c.stream, events.c.version, events.c.topic, Utf8(events.c.state))
"""Selects the columns that `unpack_rows` takes."""

_decode_json = json.Decoder().decode


def encode_changeset(changeset: Changeset[Any]) -> list[Segment]:
    """Return the segment of `changeset`, or none if it has no events."""
    state = changeset.after
    if len(changeset.events) == 1 and (event := changeset.events[0]).TOPIC not in LAYOUTS:
        return [Segment(state.id, state.version, event.TOPIC, encode(event))]
    intent_text = changeset.before.intent.body.text if isinstance(changeset.before, Outbound) else ""
    try:
        topic_list, payload = _pack_events(changeset.events, intent_text)
    except ENCODE_ERRORS as error:
        raise convert_encode_error(error) from None
    return [Segment(state.id, state.version, topic_list, payload)] if topic_list else []


def _pack_events(new_events: Sequence[Event], intent_text: str) -> tuple[str, bytes]:
    """Return the `topic` and `state` of a row. `intent_text` is that of the latest intent before `new_events`."""
    topics, arrays, previous_time = [], [], None
    for event, fields in zip(new_events, to_json_objects(new_events)):  # noqa: B905
        if (topic := event.TOPIC) in INTENT_TOPICS:
            intent_text = _get_intent_text(fields)
        layout = LAYOUTS.get(topic, DEFAULT_LAYOUT)
        arrays.append(pack_event(layout, fields, previous_time, intent_text))
        topics.append(layout.code or topic)
        previous_time = event.at
    return " ".join(topics), encode_json(arrays)


def _get_intent_text(fields: Json) -> str:
    text: str = fields["intent"]["body"].get("text", "")
    return text


def count_events(topic_list: str) -> int:
    """`topic_list` is a row's `topic` column."""
    return len(split_topics(topic_list))


@lru_cache(maxsize=1024)
def split_topics(topic_list: str) -> Sequence[str]:
    # SQLite does not enforce a column's type.
    return [_TOPICS_BY_CODE.get(name, name) for name in str(topic_list).split(" ")]


def needs_earlier_intent(topic_list: str) -> bool:
    """Return whether a row can refer to the text of an intent in an earlier row."""
    topics = split_topics(topic_list)
    return BatchRendered.TOPIC in topics and topics[0] not in INTENT_TOPICS


def list_positions(last_position: int, topic_list: str) -> range:
    """Return the positions of a row's events."""
    return range(last_position - count_events(topic_list) + 1, last_position + 1)


def unpack_rows(rows: Iterable[Row]) -> Iterator[EventRecord]:
    """Yield the events of `rows`, which are in log order within each stream. A corrupt one fails only when decoded.

    If `needs_earlier_intent` is true for a row, `rows` must include its stream's rows with `INTENT_TOPICS`. Otherwise
    its `BatchRendered` has no units, and cannot be decoded.
    """
    intent_texts: dict[str, str] = {}
    for position, stream, version, topic_list, state in rows:
        topics = split_topics(topic_list)
        try:
            payloads = _unpack_state(state, stream, topic_list, intent_texts)
        except (*UNPACK_ERRORS, RecursionError):
            payloads = [b""] * len(topics)
        if len(topics) > version > 0:
            # The row is corrupt, and the extra topics would get the positions of other streams' events.
            topics = topics[-version:]
        for offset, topic in enumerate(topics, 1 - len(topics)):
            yield position + offset, stream, version + offset, topic, payloads[offset - 1]


def _unpack_state(state: bytes, stream: str, topic_list: str, intent_texts: dict[str, str]) -> list[bytes]:
    """Return the JSON of each event of a row, and update the entry of `stream` in `intent_texts`."""
    topics, payloads, time = split_topics(topic_list), [], None
    if topics[0] == topic_list:
        if topic_list in INTENT_TOPICS:
            intent_texts[stream] = _get_intent_text(_decode_json(state))
        return [state]
    for topic, array in zip(topics, _decode_json(state), strict=True):
        fields = unpack_event(LAYOUTS.get(topic, DEFAULT_LAYOUT), array, time, intent_texts.get(stream))
        if topic in INTENT_TOPICS:
            intent_texts[stream] = _get_intent_text(fields)
        payloads.append(encode_json(fields))
        time = fields["at"]
    return payloads


def has_topic(*topics: str) -> ColumnElement[bool]:
    """Return the condition for the rows that have an event with one of `topics`."""
    padded = " " + events.c.topic + " "
    in_list = (padded.contains(f" {_TOPIC_CODES.get(topic, topic)} ", autoescape=True) for topic in topics)
    return or_(*(events.c.topic == topic for topic in topics), *in_list)


def overlaps_positions(first: int, last: int) -> ColumnElement[bool]:
    """Return the condition for the rows with events from `first` to `last`. It may match one later row."""
    later = events.alias("later").c.position
    return events.c.position.between(
        first, func.coalesce(select(func.min(later)).where(later >= last).scalar_subquery(), last)
    )
