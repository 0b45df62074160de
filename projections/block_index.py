"""A block range index over the message index, for searches by time, relation, direction or channel."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from math import ceil, floor
from typing import Any, get_args
from zlib import crc32

from sqlalchemy import BigInteger, Column, Table, case, func, or_, select

from ..domain.inbound.incoming import IncomingKind
from ..domain.inbound.state import Inbound
from ..domain.outbound.state import IntentRecorded, Outbound
from ..domain.relation import RelationKind
from ..domain.tombstone import Tombstone
from ..store.backends.base import Backend
from ..store.changeset import Changeset
from ..store.projection import Keys, Rows, SummaryProjection, define_table
from ..store.sql import Position, SqlSession, cached_statement
from .message_index import UNREADABLE, MessageIndex

BLOCK_SIZE = 4096
"""Log positions in each block: about 800 messages."""

RELATIONS: tuple[str, ...] = (*get_args(RelationKind.__value__), *get_args(IncomingKind.__value__))
RELATION_BITS = {relation: 1 << index for index, relation in enumerate(RELATIONS)}
RELATION_BITS["outbound"] = sum(RELATION_BITS[kind] for kind in get_args(RelationKind.__value__))
RELATION_BITS["inbound"] = sum(RELATION_BITS[kind] for kind in get_args(IncomingKind.__value__))

_messages = MessageIndex.table.c


@lru_cache(maxsize=1024)
def compute_channel_bit(channel: str) -> int:
    """Return a bit above the relation bits. If two channels share one, a search only reads more blocks."""
    return 1 << 16 + crc32(channel.encode(errors="replace")) % 46


class BlockRangeIndex(SummaryProjection):
    """For each block of positions, the time range, relations and channels of the messages that begin in it.

    It replaces four indexes, and remains correct when the clock jumps. Its bounds never shrink.
    """

    table = define_table(
        "sendledger_block_index",
        Column("block", Position, primary_key=True, autoincrement=False),
        *(Column(bound, BigInteger, nullable=False) for bound in ("earliest", "latest", "relations")),
    )
    source = MessageIndex.table

    def apply(self, rows: Rows, changesets: Sequence[Changeset[Any]]) -> None:
        blocks: dict[int, tuple[int, int, int]] = {}
        for changeset in changesets:
            if changeset.before is None and (entry := _get_index_entry(changeset)):
                position, at, bits = entry
                earliest, latest, mask = blocks.get(position // BLOCK_SIZE) or (floor(at), ceil(at), bits)
                blocks[position // BLOCK_SIZE] = (min(earliest, floor(at)), max(latest, ceil(at)), mask | bits)
        for block, (earliest, latest, bits) in blocks.items():
            rows.session.run(_build_merge(rows.table), block=block, earliest=earliest, latest=latest, relations=bits)

    def subtract_streams(self, rows: Rows, source: Rows, keys: Keys) -> None:
        """Do nothing: a bound that is too wide only makes a search read the block."""

    def find_mismatches(self, session: SqlSession) -> Collection[str]:
        stored = self.table.c
        joined = MessageIndex.table.outerjoin(self.table, stored.block == _messages.position // BLOCK_SIZE)
        group_columns = (*stored, _messages.relation, _messages.channel)
        time_range = (func.min(_messages.accepted_at), func.max(_messages.accepted_at))
        statement = select(*group_columns, *time_range).select_from(joined)
        groups = session.run_once(statement.where(_messages.status != UNREADABLE).group_by(*group_columns))
        return {
            "a block has no row" if block is None else f"block {block} does not cover all of its messages"
            for block, earliest, latest, bits, relation, channel, first, last in groups
            if block is None
            or first < earliest
            or last > latest
            or not bits & RELATION_BITS.get(relation, 0)
            or (channel and not bits & compute_channel_bit(channel))
        }


def _get_index_entry(changeset: Changeset[Any]) -> tuple[int, float, int] | None:
    after = changeset.after
    if isinstance(after, Outbound):
        # A reserved message can get another relation with its final content.
        is_reserved = isinstance(first := changeset.events[0], IntentRecorded) and first.owner_worker_id
        relations = RELATION_BITS["outbound" if is_reserved else after.intent.relation_kind]
        return changeset.positions[0], after.accepted_at, relations | compute_channel_bit(after.intent.channel)
    if isinstance(after, Inbound):
        bits = RELATION_BITS[after.envelope.incoming.kind] | compute_channel_bit(after.envelope.channel)
        return changeset.positions[0], after.accepted_at, bits
    if isinstance(after, Tombstone):
        return after.erasure.position, after.erasure.accepted_at, RELATION_BITS.get(after.erasure.relation, 0)
    return None


@cached_statement
def _build_merge(backend: Backend, table: Table) -> Any:
    upsert = backend.build_upsert(table)
    old, new = table.c, upsert.excluded
    merged = {
        "earliest": case((new.earliest < old.earliest, new.earliest), else_=old.earliest),
        "latest": case((new.latest > old.latest, new.latest), else_=old.latest),
        "relations": old.relations.bitwise_or(new.relations),
    }
    # Most commits leave the bounds unchanged, and then write nothing.
    is_changed = or_(*(value != old[name] for name, value in merged.items()))
    return upsert.on_conflict_do_update(index_elements=["block"], set_=merged, where=is_changed)
