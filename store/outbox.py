"""The transactional outbox: messages that callers insert in their own transactions, until they move into the log.

The insert takes no advisory lock, so a slow caller blocks no worker on PostgreSQL. A row is deleted in the transaction
that appends its event, so it is appended exactly once.

A row is a message or a cancellation. The `stream` of a cancellation is `CANCELLATION_PREFIX` and the id of the message
to cancel, and its `state` is the actor's name.
"""

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from eventsourcing.persistence import MapperDeserialisationError, StoredEvent
from msgspec.structs import replace
from sqlalchemy import bindparam, delete, func, select

from ..domain.errors import IllegalMove, KeyReused
from ..domain.event import Aggregate
from ..domain.event_registry import Unreadable
from ..domain.failure import Failure
from ..domain.ids import derive_id
from ..domain.outbound.deduplication import is_duplicate
from ..domain.outbound.events import Failed
from ..domain.outbound.operator_commands import request_cancellation
from ..domain.outbound.state import IntentRecorded, Outbound
from ..domain.tombstone import Tombstone
from . import stream_reader
from .append import find_changed_streams
from .changeset import Changeset
from .mapper import decode, encode
from .outbox_statements import LIKE_ESCAPE
from .schema import has_staged_rows, staged
from .sql import CompiledStatement, Row, SqlSession, Utf8

PAGE_ROWS = 1000
PAGE_BYTES = 8 << 20
CANCELLATION_PREFIX = "cancel:"

is_message_row = func.substr(staged.c.stream, 1, len(CANCELLATION_PREFIX)) != CANCELLATION_PREFIX

_log = logging.getLogger("sendledger")

_size = func.length(staged.c.state) + func.coalesce(func.length(staged.c.contents), 0)
_HAS_ROWS = CompiledStatement(select(has_staged_rows))
_SIZES = CompiledStatement(select(staged.c.number, _size).order_by(staged.c.number).limit(PAGE_ROWS))
_rows = select(staged.c.number, staged.c.stream, Utf8(staged.c.state)).order_by(staged.c.number)
_ROWS = CompiledStatement(lambda backend: _rows.where(backend.in_values(staged.c.number)))
_first_numbers = select(func.min(staged.c.number)).group_by(staged.c.stream)
_FIRST_NUMBERS = CompiledStatement(lambda backend: _first_numbers.where(backend.in_values(staged.c.stream)))
_CONTENTS = CompiledStatement(
    lambda backend: select(staged.c.number, staged.c.contents).where(backend.in_values(staged.c.number))
)
_LAST_ROW = CompiledStatement(select(staged.c.number, staged.c.stream).order_by(staged.c.number.desc()).limit(1))
_DELETE = CompiledStatement(lambda backend: delete(staged).where(backend.in_values(staged.c.number)))
_PAYLOADS_OF_STREAM = CompiledStatement(
    select(staged.c.stream, Utf8(staged.c.state))
    .where(staged.c.stream == bindparam("id", ""))
    .order_by(staged.c.number)
)


class OutboxBatch(NamedTuple):
    changesets: list[Changeset[Any]]
    """Each creates a new stream."""
    unreadable_events: list[StoredEvent]
    """The rows that cannot be decoded, each with an unused stream id."""
    cancellations: dict[str, str]
    """The actor's name by message id. They apply after `changesets`."""
    is_last: bool


def build_row(stream: str, event: IntentRecorded, blobs: Mapping[str, bytes]) -> dict[str, object]:
    contents = msgspec.msgpack.encode(blobs) if blobs else None
    return {"stream": stream, "state": encode(event).decode(), "contents": contents}


def build_cancellation_row(id: str, actor: str) -> dict[str, object]:
    return {"stream": CANCELLATION_PREFIX + id, "state": actor, "contents": None}


def build_key_pattern(key: str) -> dict[str, object]:
    """Return the parameters of `select_by_payload` for a superset of the messages with `key`."""
    escaped = re.sub(f"[%_{LIKE_ESCAPE}]", rf"{LIKE_ESCAPE}\g<0>", msgspec.json.encode(key).decode())
    return {"pattern": f'%"key":{escaped}%'}


def decode_first_uses(rows: Sequence[Row]) -> dict[str, Outbound]:
    """Return the oldest readable message of each stream in `rows`, which are (stream id, payload), oldest first."""
    intents = ((os.fsdecode(stream), _decode_intent(payload)) for stream, payload in reversed(rows))
    return {stream: event.create_state(stream, 1) for stream, event in intents if event is not None}


def has_messages(session: SqlSession) -> bool:
    return bool(session.run(_HAS_ROWS)[0][0])


def find_message(session: SqlSession, stream: str) -> Outbound | None:
    """Return the oldest readable staged message with the id `stream`."""
    return decode_first_uses(session.run(_PAYLOADS_OF_STREAM, id=stream)).get(stream)


def get_last_row(session: SqlSession) -> tuple[int, str] | None:
    """Return the newest row's number and stream id."""
    return next(((number, stream) for number, stream in session.run(_LAST_ROW)), None)


def has_row(session: SqlSession, number: int, stream: str) -> bool:
    """SQLite reuses a number once its row is deleted, so `stream` is compared too."""
    return any(stored[1] == stream for stored in read_rows(session, [number]))


def read_rows(session: SqlSession, numbers: Iterable[int]) -> Sequence[Row]:
    """Return the number, stream id and payload of each row, oldest first."""
    return session.run_batch(_ROWS, [(number,) for number in sorted(numbers)])


def read_first_rows(session: SqlSession, streams: Iterable[str]) -> Sequence[Row]:
    """Return the oldest row of each stream in `streams`."""
    numbers = session.run_batch(_FIRST_NUMBERS, [(stream,) for stream in sorted(set(streams))])
    return read_rows(session, [number for (number,) in numbers])


def limit_page(sizes: Sequence[Row]) -> list[int]:
    """Return the leading numbers of the (number, size) pairs, up to a total size of `PAGE_BYTES`."""
    numbers, total = [], 0
    for number, size in sizes:
        numbers.append(number)
        if (total := total + size) > PAGE_BYTES:
            break
    return numbers


def build_first_use_stream(stored: Row) -> Changeset[Any]:
    """Return the stream that a row becomes if its stream id is unused."""
    _, stream, payload = stored
    event = _decode_intent(payload)
    return _build_unreadable_stream(stream) if event is None else Changeset.create_stream(stream, event)


def build_streams(session: SqlSession, rows: Sequence[Row]) -> list[Changeset[Any] | None]:
    """Return the stream that each row becomes, without blobs, or None for a duplicate of an earlier message."""
    streams = [stream for _, stream, _ in rows]
    first_states = stream_reader.load_states(session, streams)
    first_rows = read_first_rows(session, set(streams) - first_states.keys())
    first_uses = {first[0]: build_first_use_stream(first) for first in first_rows}
    first_states |= {changeset.after.id: changeset.after for changeset in first_uses.values()}
    return [first_uses.get(item[0]) or _build_reuse_stream(session, item, first_states[item[1]]) for item in rows]


def pop_batch(session: SqlSession) -> OutboxBatch:
    """Delete and return the oldest rows. The caller appends them in the same transaction."""
    sizes = session.run(_SIZES)
    numbers = limit_page(sizes)
    rows, keys = read_rows(session, numbers), [(number,) for number in numbers]
    contents = {number: data for number, data in session.run_batch(_CONTENTS, keys) if data}
    batch = OutboxBatch([], [], {}, len(numbers) == len(sizes) < PAGE_ROWS)
    for _, stream, actor in rows:
        if stream.startswith(CANCELLATION_PREFIX):
            id = stream.removeprefix(CANCELLATION_PREFIX)
            batch.cancellations.setdefault(id, bytes(actor).decode(errors="replace"))
    rows = [row for row in rows if not row[1].startswith(CANCELLATION_PREFIX)]
    for (number, _, payload), changeset in zip(rows, build_streams(session, rows), strict=True):
        if changeset is None:
            continue
        if isinstance(changeset.after, Unreadable):
            valid_utf8 = bytes(payload).decode(errors="replace").encode()
            batch.unreadable_events.append(StoredEvent(changeset.after.id, 1, IntentRecorded.TOPIC, valid_utf8))
        else:
            changeset.blobs = _decode_blobs(contents[number]) if number in contents else None
            batch.changesets.append(changeset)
    session.run_batch(_DELETE, keys)
    return batch


def build_cancellations(session: SqlSession, actors: Mapping[str, str], at: float) -> list[Changeset[Outbound]]:
    """Return the changesets that cancel the messages in `actors`, except those that are erased or sent."""
    changesets = []
    for id, state in stream_reader.load_states(session, list(actors)).items():
        try:
            if isinstance(state, Outbound) and (events := request_cancellation(state, at, actors[id])):
                changesets.append(Changeset(state, events))
        except IllegalMove as error:
            _log.warning("a committed cancellation has no effect: %s", error)
    return changesets


def _build_reuse_stream(session: SqlSession, stored: Row, first: Aggregate) -> Changeset[Any] | None:
    number, stream, payload = stored
    event = _decode_intent(payload)
    if event is not None and is_duplicate(first, event.intent):
        return None
    # Independent of the log's head, so that a listing shows the id that the message will keep.
    id = derive_id("staged", stream, str(number))
    while find_changed_streams(session, [(id, 0)]):
        id = derive_id("staged", id)
    return _build_unreadable_stream(id) if event is None else _build_rejected_stream(id, first, event)


def _build_unreadable_stream(id: str) -> Changeset[Any]:
    changeset = Changeset(Unreadable(id, 1, "its staged row cannot be decoded"))
    changeset.before = None
    return changeset


def _decode_blobs(contents: bytes) -> dict[str, bytes] | None:
    """Return None for corrupt `contents`. Their message then fails for lack of its attachment, and blocks no other."""
    try:
        return msgspec.msgpack.decode(contents, type=dict[str, bytes])
    except msgspec.DecodeError, UnicodeDecodeError, TypeError:
        return None


def _decode_intent(payload: bytes) -> IntentRecorded | None:
    try:
        event = decode(IntentRecorded.TOPIC, payload)
    except MapperDeserialisationError:
        return None
    assert isinstance(event, IntentRecorded)
    return event


def _build_rejected_stream(id: str, first: Aggregate, event: IntentRecorded) -> Changeset[Any]:
    """Store a key conflict as a failed message that an operator can retry, since the caller has already committed."""
    failure = Failure("conflict", str(KeyReused(event.intent.key, first.id)), not_posted=True)
    if isinstance(first, Tombstone):
        failure = first.describe_reuse(event.intent)
    keyless = replace(event, intent=replace(event.intent, key=None))
    return Changeset.create_stream(id, keyless).add(Failed(event.at, failure))
