"""Checks the log against its hash chain and earlier checkpoints."""

from collections.abc import Iterable, Iterator
from functools import partial
from heapq import merge
from itertools import islice

from sqlalchemy import exists, func, select

from ...domain.tombstone import Erased
from .. import hash_chain
from ..database import Database
from ..hash_chain import SALT_BYTES, Checkpoint, EventRow, Redaction
from ..schema import events, redactions
from ..sql import CompiledStatement, SqlSession
from .problems import MAX_PROBLEMS, Problem

PAGE_SEGMENTS = 5000

type _Segment = tuple[EventRow | Redaction, bytes, bool]
"""Its row, its stored digest, and whether the row matches that digest."""

_is_tombstone = events.c.topic == Erased.TOPIC
_has_tombstone = exists().where(
    _is_tombstone, events.c.stream == redactions.c.stream, events.c.version > redactions.c.version
)
_REDACTED_WITHOUT_TOMBSTONE = CompiledStatement(
    select(redactions.c.stream).where(~_has_tombstone).distinct().limit(MAX_PROBLEMS)
)


def find_chain_problems(database: Database, checkpoints: Iterable[Checkpoint]) -> list[Problem]:
    return list(islice(_iter_problems(database, checkpoints), MAX_PROBLEMS))


def _iter_problems(database: Database, checkpoints: Iterable[Checkpoint]) -> Iterator[Problem]:
    pending, stored_end = sorted(set(checkpoints), reverse=True), None
    after, position, chain_digest = hash_chain.BEFORE_FIRST_POSITION, 0, hash_chain.EMPTY_CHAIN_DIGEST
    while stored_end is None:
        segments, stored_end = database.read(partial(_read_page, after))
        for row, digest, is_intact in segments:
            while pending and pending[-1].position < row.position:
                yield from _compare_checkpoint(pending.pop(), chain_digest, row.position)
            if not is_intact:
                detail = f"the seal at version {row.version} does not match its events"
                yield Problem("modified", str(row.stream), detail)
            position, chain_digest = row.position, hash_chain.extend_chain(chain_digest, row, digest)
        after = position
    for checkpoint in reversed(pending):
        yield from _compare_checkpoint(checkpoint, chain_digest, position)
    if (position, chain_digest) != stored_end:
        yield Problem("modified", None, "the hash chain is broken: events were inserted, reordered or removed")
    for (stream,) in database.read(lambda session: session.run(_REDACTED_WITHOUT_TOMBSTONE)):
        yield Problem("modified", str(stream), "some of its events were removed without a tombstone")


def _read_page(after: int, session: SqlSession) -> tuple[list[_Segment], Checkpoint | None]:
    """Return the next segments after the position `after`, and the stored end of the chain if they are the last.

    An erasure moves a segment's digest between two tables, so each page needs a snapshot. One snapshot for the whole
    log would prevent an erasure from truncating SQLite's write-ahead log.
    """
    with session.backend.read_snapshot(session):
        redacted = ((row, row.digest, True) for row in hash_chain.iter_redactions(session, after))
        segments = merge(_iter_segments(session, after), redacted, key=lambda segment: segment[0].position)
        page = list(islice(segments, PAGE_SEGMENTS))
        return page, hash_chain.read_chain_end(session) if len(page) < PAGE_SEGMENTS else None


def _iter_segments(session: SqlSession, after: int) -> Iterator[_Segment]:
    for row in hash_chain.iter_event_rows(session, after):
        seal, row.seal = row.seal or b"", None
        salt, digest = seal[:SALT_BYTES], seal[SALT_BYTES:]
        yield row, digest, hash_chain.hash_segment(row, salt) == digest


def _compare_checkpoint(checkpoint: Checkpoint, chain_digest: bytes, head_position: int) -> Iterator[Problem]:
    if checkpoint.position > head_position:
        detail = f"the log ends at position {head_position}, before the checkpoint {checkpoint}"
        yield Problem("checkpoint", None, f"{detail}: it was rolled back, or is another ledger")
    elif checkpoint.digest != chain_digest:
        detail = f"the history does not match the checkpoint {checkpoint}"
        yield Problem("checkpoint", None, f"{detail}: it was rewritten, or is another ledger's")


def count_tombstones(session: SqlSession, after: int) -> int:
    """Return how many messages were erased or pruned after the position `after`."""
    return int(session.run_once(select(func.count()).where(_is_tombstone, events.c.position > after))[0][0])
