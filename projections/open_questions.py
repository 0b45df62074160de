"""The chats in which an unfinished handler has asked a question, so that a typed answer finds that handler."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import Column, Index, Text, bindparam, select

from ..domain.inbound.state import Inbound
from ..store.changeset import Changeset
from ..store.projection import Rows, define_table
from ..store.sql import CompiledStatement, Row, SqlSession
from .message_index import MessageIndex


class OpenQuestions:
    table = define_table(
        "sendledger_questions",
        Column("id", Text, primary_key=True),
        Column("address", Text, primary_key=True),
        Index("address", "address"),
        sqlite_with_rowid=False,
    )

    def apply(self, rows: Rows, changesets: Sequence[Changeset[Any]]) -> None:
        deleted_ids: list[str] = []
        new_rows: list[Row] = []
        for changeset in changesets:
            if isinstance(after := changeset.after, Inbound) and after.questions:
                addresses = _get_addresses(after)
                if addresses != _get_addresses(changeset.before):
                    deleted_ids.append(after.id)
                    new_rows += [(after.id, address) for address in sorted(addresses)]
        rows.delete(deleted_ids)
        rows.insert(new_rows)


def _get_addresses(state: Inbound | None) -> set[str]:
    """Closed questions count too, so that a redelivered answer is recognised."""
    if state is None or state.job.state == "done":
        return set()
    return {question.opened.address for question in state.questions}


_questions = OpenQuestions.table.c
_ADDRESSES = CompiledStatement(
    lambda backend: select(_questions.address).where(backend.in_values(_questions.address)).distinct()
)
_ASKERS = CompiledStatement(
    select(_questions.id)
    .join(MessageIndex.table, MessageIndex.table.c.id == _questions.id)
    .where(_questions.address == bindparam("address", ""))
    .order_by(MessageIndex.table.c.position.desc())
    .limit(bindparam("limit", 0))
)


def filter_addresses(session: SqlSession, addresses: Iterable[str]) -> set[str]:
    """Return those of `addresses` that have a question."""
    rows = session.run_batch(_ADDRESSES, [(address,) for address in sorted(set(addresses))])
    return {address for (address,) in rows}


def list_asker_ids(session: SqlSession, address: str, limit: int) -> list[str]:
    """Return the ids of the inbound events whose handlers have asked in `address`, by descending log position."""
    return [id for (id,) in session.run(_ASKERS, address=address, limit=limit)]
