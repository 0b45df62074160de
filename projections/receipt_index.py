"""Maps a platform's message id to the outbound message that posted it."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import BigInteger, ClauseElement, Column, Index, Table, Text, bindparam, delete, insert, select

from ..domain.outbound.state import Outbound
from ..store.backends.base import Backend
from ..store.changeset import Changeset
from ..store.projection import Rows, define_table
from ..store.schema import events, select_first_position
from ..store.sql import CompiledStatement, Row, SqlSession, cached_statement
from .message_index import MessageIndex


class ReceiptIndex:
    table = define_table(
        "sendledger_receipt_index",
        Column("position", BigInteger, primary_key=True, autoincrement=False),
        Column("platform_id", Text, primary_key=True),
        Column("chat", Text, nullable=False),
        Index("platform_id", "platform_id", "chat"),
        sqlite_with_rowid=False,
    )

    def apply(self, rows: Rows, changesets: Sequence[Changeset[Any]]) -> None:
        outdated_ids: list[Row] = []
        # Only a changeset that starts its stream has the position of the first event.
        rows_with_position: list[Row] = []
        rows_with_id: list[Row] = []
        for changeset in changesets:
            before, after = changeset.before, changeset.after
            if not isinstance(after, Outbound) or not (after.parts or after.live):
                continue
            platform_ids, chat = _get_posted_ids(after), after.target.id
            if before is None:
                rows_with_position += [(changeset.positions[0], platform_id, chat) for platform_id in platform_ids]
                continue
            if before.parts or before.live:
                if before.target is after.target:
                    platform_ids -= _get_posted_ids(before)
                else:
                    outdated_ids.append((after.id,))
            rows_with_id += [(after.id, platform_id, chat) for platform_id in platform_ids]
        if outdated_ids:
            rows.session.run_batch(_build_delete_by_id(rows.table), outdated_ids)
        if rows_with_id:
            rows.session.run_batch(_build_insert_by_id(rows.table), rows_with_id)
        if rows_with_position:
            rows.insert(rows_with_position)


@cached_statement
def _build_delete_by_id(backend: Backend, table: Table) -> ClauseElement:
    streams = backend.values_table([events.c.stream])
    positions = select(select_first_position(streams.c.stream)).select_from(streams)
    return delete(table).where(table.c.position.in_(positions))


@cached_statement
def _build_insert_by_id(backend: Backend, table: Table) -> ClauseElement:
    stream, *other_columns = backend.values_table([events.c.stream, table.c.platform_id, table.c.chat]).c
    return insert(table).from_select(list(table.c), select(select_first_position(stream), *other_columns))


def _get_posted_ids(state: Outbound) -> set[str]:
    sent = {part.platform_id for part in state.parts + state.duplicates if part.platform_id and part.action == "send"}
    return sent if state.live is None else sent.union(state.live.posted_ids)


_receipts, _messages = ReceiptIndex.table.c, MessageIndex.table.c
_has_platform_id = _receipts.platform_id == bindparam("platform_id", "")
_IN_CHAT = CompiledStatement(
    select(_messages.id, _messages.channel).where(
        _has_platform_id, _receipts.chat == bindparam("chat", ""), _messages.position == _receipts.position
    )
)
_IN_ANY_CHAT = CompiledStatement(select(_receipts.position).where(_has_platform_id).limit(1))


def has_receipt(session: SqlSession, platform_id: str) -> bool:
    """Search all chats, since a thread or a person can have more than one address."""
    return bool(session.run(_IN_ANY_CHAT, platform_id=platform_id))


def find_message_ids(session: SqlSession, chat: str, platform_id: str) -> dict[str, str]:
    """Return message ids by the channel that sent them, since two accounts can share a chat."""
    return {channel: id for id, channel in session.run(_IN_CHAT, platform_id=platform_id, chat=chat)}
