"""The hash chain that makes the log tamper-evident. `docs/storage.md` specifies it.

Each row of the events table, a segment, has a salted digest. Erasure deletes the salt with the row and keeps the
digest. So the chain stays valid, and allows no guess of erased text.
"""

import re
import ssl
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import batched
from typing import NamedTuple, Self

from msgspec import msgpack
from sqlalchemy import ClauseElement, LargeBinary, bindparam, cast, func, insert, literal_column, select, update

from ..domain.channel import CHANNEL_STREAM_PREFIX
from ..domain.errors import InvalidInput
from .backends.base import Backend
from .schema import events, meta, redactions
from .sql import CompiledStatement, RowStruct, SqlSession, Utf8

SALT_BYTES = DIGEST_BYTES = 16
PAGE_ROWS = 500
EMPTY_CHAIN_DIGEST = bytes(32)
BEFORE_FIRST_POSITION = -(1 << 63)

_encode = msgpack.Encoder().encode


class EventRow(RowStruct):
    position: int
    stream: str
    version: int
    topic: str
    payload: str
    commit_id: int
    seal: bytes | None = None


class Redaction(RowStruct):
    position: int
    stream: str
    version: int
    digest: bytes


class Checkpoint(NamedTuple):
    """The digest of the log up to `position`. `str` returns the form that `parse` accepts."""

    position: int
    digest: bytes

    def __str__(self) -> str:
        return f"{self.position}:{self.digest.hex()}"

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := re.fullmatch(r"([0-9]{1,18}):([0-9a-fA-F]{64})", text.strip())):
            raise InvalidInput(f"{text[:100]!r} is not a checkpoint: expected a position, a colon and 64 hex digits")
        return cls(int(match[1]), bytes.fromhex(match[2]))


# The casts make a value of any type readable, since SQLite does not enforce a column's type.
chain_end_columns = (
    func.coalesce(cast(meta.c.chain_position, meta.c.chain_position.type), 0),
    cast(meta.c.chain_digest, LargeBinary),
)
_READ_END = CompiledStatement(select(*chain_end_columns))
_WRITE_END = CompiledStatement(
    update(meta).values(chain_position=bindparam("position", 0), chain_digest=bindparam("digest", None))
)
_EVENT_PAGE = CompiledStatement(
    select(*events.c["position", "stream", "version", "topic"], Utf8(events.c.state), events.c.token)
    .add_columns(cast(events.c.seal, LargeBinary))
    .where(events.c.position > bindparam("after", 0))
    .order_by(events.c.position)
    .limit(PAGE_ROWS)
)
_REDACTION_PAGE = CompiledStatement(
    select(*redactions.c["position", "stream", "version"], cast(redactions.c.digest, LargeBinary))
    .where(redactions.c.position > bindparam("after", 0))
    .order_by(redactions.c.position)
    .limit(PAGE_ROWS)
)


def _build_redaction(backend: Backend) -> ClauseElement:
    digest = func.substr(events.c.seal, literal_column(str(SALT_BYTES + 1)))
    segments = select(*events.c["position", "stream", "version"], digest)
    segments = segments.where(backend.in_values(events.c.stream), events.c.seal.is_not(None))
    return insert(redactions).from_select(list(redactions.c), segments)


def _build_seal_update(backend: Backend) -> ClauseElement:
    seals = backend.values_table([events.c.position, events.c.seal]).c
    return update(events).where(events.c.position == seals.position).values(seal=seals.seal)


_REDACT = CompiledStatement(_build_redaction)
_SET_SEALS = CompiledStatement(_build_seal_update)


def create_chain_end(position: int, digest: bytes | None) -> Checkpoint:
    """Return the checkpoint for the values of `chain_end_columns`."""
    return Checkpoint(position, EMPTY_CHAIN_DIGEST if digest is None else digest)


def read_chain_end(session: SqlSession) -> Checkpoint:
    return create_chain_end(*session.run(_READ_END)[0])


def write_chain_end(session: SqlSession, end: Checkpoint) -> None:
    session.run(_WRITE_END, position=end.position, digest=end.digest)


def hash_segment(row: EventRow, salt: bytes) -> bytes:
    """`row` must have no seal."""
    return sha256(salt + _encode(row)).digest()[:DIGEST_BYTES]


def extend_chain(chain_digest: bytes, row: EventRow | Redaction, segment_digest: bytes) -> bytes:
    """A channel's stream holds its current state and discards its history, so it is sealed but not chained."""
    if str(row.stream).startswith(CHANNEL_STREAM_PREFIX):
        return chain_digest
    link = (chain_digest, row.position, row.stream, row.version, segment_digest)
    return sha256(_encode(link)).digest()


def seal_rows(rows: Sequence[EventRow], chain_digest: bytes) -> Checkpoint:
    """Set the seal of each row. `rows` follow `chain_digest` and are not empty. Return the new end."""
    # Unlike `os.urandom`, it keeps the GIL, which can take 5 ms to reacquire next to a busy event loop.
    salts = ssl.RAND_bytes(SALT_BYTES * len(rows))
    for index, row in enumerate(rows):
        salt = salts[index * SALT_BYTES : (index + 1) * SALT_BYTES]
        digest = hash_segment(row, salt)
        row.seal = salt + digest
        chain_digest = extend_chain(chain_digest, row, digest)
    return Checkpoint(rows[-1].position, chain_digest)


def redact_streams(session: SqlSession, streams: Sequence[str]) -> None:
    """Keep the digests of the segments of `streams`, whose rows the caller deletes in the same transaction."""
    session.run_batch(_REDACT, [(stream,) for stream in streams if not stream.startswith(CHANNEL_STREAM_PREFIX)])


def seal_existing_events(session: SqlSession) -> None:
    """Start the chain of a log that has no seals."""
    end = Checkpoint(0, EMPTY_CHAIN_DIGEST)
    for rows in batched(iter_event_rows(session), PAGE_ROWS, strict=False):
        end = seal_rows(rows, end.digest)
        session.run_batch(_SET_SEALS, [(row.position, row.seal) for row in rows])
    write_chain_end(session, end)


def iter_event_rows(session: SqlSession, after: int = BEFORE_FIRST_POSITION) -> Iterator[EventRow]:
    while page := session.run(_EVENT_PAGE, after=after):
        for position, stream, version, topic, payload, commit_id, seal in page:
            yield EventRow(position, stream, version, topic, payload.decode(errors="replace"), commit_id, seal)
        after = page[-1][0]


def iter_redactions(session: SqlSession, after: int = BEFORE_FIRST_POSITION) -> Iterator[Redaction]:
    while page := session.run(_REDACTION_PAGE, after=after):
        yield from (Redaction(*row) for row in page)
        after = page[-1][0]
