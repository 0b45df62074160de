"""The sender id under which each person was recorded, on platforms that report a person under several ids."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import BigInteger, Column, Index, Text, bindparam, select

from ..domain.inbound.state import Inbound
from ..store.changeset import Changeset
from ..store.projection import Rows, define_table
from ..store.sql import CompiledStatement, Row, SqlSession


class SenderIdentities:
    table = define_table(
        "sendledger_senders",
        Column("id", Text, primary_key=True),
        Column("channel", Text, nullable=False),
        Column("stable_id", Text, nullable=False),
        Column("sender", Text, nullable=False),
        Column("position", BigInteger, nullable=False),
        Index("stable_id", "stable_id", "channel", "position"),
        Index("sender", "sender", "channel", "position"),
        sqlite_with_rowid=False,
    )

    def apply(self, rows: Rows, changesets: Sequence[Changeset[Any]]) -> None:
        new_rows: list[Row] = []
        for changeset in changesets:
            if changeset.before is None and isinstance(after := changeset.after, Inbound):
                channel, incoming = after.envelope.channel, after.envelope.incoming
                if incoming.stable_sender_id and incoming.sender:
                    identity = (channel, incoming.stable_sender_id, incoming.sender.id)
                    new_rows.append((after.id, *identity, changeset.positions[0]))
        rows.insert(new_rows)


_senders = SenderIdentities.table.c
_latest = select().where(_senders.channel == bindparam("channel", "")).order_by(_senders.position.desc()).limit(1)
_LATEST_SENDER = CompiledStatement(
    _latest.add_columns(_senders.sender).where(_senders.stable_id == bindparam("id", ""))
)
_LATEST_STABLE_ID = CompiledStatement(
    _latest.add_columns(_senders.stable_id).where(_senders.sender == bindparam("id", ""))
)


def find_sender_id(session: SqlSession, channel: str, stable_id: str) -> str | None:
    """Return the sender id of the latest event with `stable_id` in `channel`."""
    return next((id for (id,) in session.run(_LATEST_SENDER, id=stable_id, channel=channel)), None)


def find_stable_id(session: SqlSession, channel: str, sender_id: str) -> str | None:
    """Return the stable id of the latest event that was recorded under `sender_id` in `channel` and has one."""
    return next((id for (id,) in session.run(_LATEST_STABLE_ID, id=sender_id, channel=channel)), None)
