"""The blobs that each message references, so that erasure deletes only unreferenced ones."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Column, Index, Text, bindparam, select

from ..domain.content import Body
from ..domain.inbound.state import Inbound
from ..domain.live.events import FinalRecorded
from ..domain.outbound.state import IntentRecorded, Outbound
from ..store.changeset import Changeset
from ..store.projection import Rows, define_table
from ..store.sql import CompiledStatement, SqlSession


class Attachments:
    table = define_table(
        "sendledger_attachments",
        Column("id", Text, primary_key=True),
        Column("digest", Text, primary_key=True),
        Index("digest", "digest"),
        sqlite_with_rowid=False,
    )

    def apply(self, rows: Rows, changesets: Sequence[Changeset[Any]]) -> None:
        rows.insert([(item.after.id, digest) for item in changesets for digest in list_new_digests(item)])


def list_new_digests(changeset: Changeset[Any]) -> list[str]:
    """Return the blobs that `changeset` adds. A live message's final does not release those of its first intent."""
    before, after = changeset.before, changeset.after
    if isinstance(after, Inbound):
        return _list_digests([after.envelope.incoming.body]) if before is None else []
    if not isinstance(after, Outbound) or (after.live is None and not after.intent.body.attachments):
        return []
    bodies = [event.intent.body for event in changeset.events if isinstance(event, IntentRecorded | FinalRecorded)]
    known_digests = _list_digests([before.intent.body]) if isinstance(before, Outbound) else []
    return [digest for digest in _list_digests(bodies) if digest not in known_digests]


def _list_digests(bodies: Sequence[Body]) -> list[str]:
    return sorted({file.digest for body in bodies for file in body.attachments if file.digest})


_attachments = Attachments.table.c
_FIRST_REFERENCE = CompiledStatement(
    select(_attachments.id).where(_attachments.digest == bindparam("digest", "")).limit(1)
)


def find_referring_id(session: SqlSession, digest: str) -> str | None:
    """Return the id of a message that has the attachment `digest`."""
    return next((id for (id,) in session.run(_FIRST_REFERENCE, digest=digest)), None)
