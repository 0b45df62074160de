"""Reads the edits and deletes of a message, in either direction, and so what the chat shows now."""

from collections.abc import Iterable, Iterator
from itertools import batched
from typing import NamedTuple

from sqlalchemy import bindparam, select

from ...domain.content import Body
from ...domain.event import Aggregate
from ...domain.inbound.state import Inbound
from ...domain.outbound.state import Outbound
from ...domain.receipt import Action
from ...domain.search_filters import ListedStatus
from ...projections.message_index import MessageIndex, list_ids_by_cause
from ...store import stream_reader
from ...store.sql import CompiledStatement, SqlSession

PAGE_SIZE = 8

_messages = MessageIndex.table.c
_INBOUND_EDITS = CompiledStatement(
    select(_messages.id)
    .where(*(_messages[name] == bindparam(name, "") for name in ("platform_id", "channel", "conversation", "relation")))
    .order_by(_messages.position)
)


class Revision(NamedTuple):
    """An edit or a delete of a message."""

    id: str
    action: Action
    """`edit` or `delete`."""
    at: float
    """When it took effect, or else when it was accepted."""
    body: Body
    status: ListedStatus
    is_applied: bool


def read_revisions(session: SqlSession, original: Aggregate) -> list[Revision]:
    """Return the revisions of `original`, in the order accepted."""
    return list(_iter_revisions(session, original, _list_candidate_ids(session, original)))


def get_current_revision(revisions: Iterable[Revision]) -> Revision | None:
    """Return the revision that took effect last, or None if the chat shows the original."""
    applied = sorted((revision for revision in revisions if revision.is_applied), key=lambda revision: revision.at)
    return applied[-1] if applied else None


def read_current_revisions(session: SqlSession, originals: Iterable[Aggregate]) -> dict[str, Revision]:
    """Return the current revision of each revised message, by id. Loads only the newest revisions."""
    current: dict[str, Revision] = {}
    for original in originals:
        for ids in batched(reversed(_list_candidate_ids(session, original)), PAGE_SIZE, strict=False):
            if revision := get_current_revision(_iter_revisions(session, original, list(reversed(ids)))):
                current[original.id] = revision
                break
    return current


def _list_candidate_ids(session: SqlSession, original: Aggregate) -> list[str]:
    if isinstance(original, Outbound):
        return list_ids_by_cause(session, original.id)
    if not isinstance(original, Inbound):
        return []
    envelope, incoming = original.envelope, original.envelope.incoming
    if not incoming.is_message_or_command or incoming.platform_id is None:
        return []
    location = {"channel": envelope.channel, "conversation": envelope.conversation}
    return [id for (id,) in session.run(_INBOUND_EDITS, platform_id=incoming.platform_id, relation="edit", **location)]


def _iter_revisions(session: SqlSession, original: Aggregate, ids: list[str]) -> Iterator[Revision]:
    for state in map(stream_reader.load_states(session, ids).get, ids) if ids else ():
        if isinstance(state, Outbound) and state.intent.target_message_id == original.id:
            is_applied = state.status in ("committing", "sent")
            at = (is_applied and state.posted_at) or state.accepted_at
            yield Revision(state.id, state.intent.action, at, state.intent.body, state.status, is_applied)
        elif isinstance(state, Inbound) and _get_sender_id(state) == _get_sender_id(original):
            yield Revision(state.id, "edit", state.accepted_at, state.message.body, state.status, is_applied=True)


def _get_sender_id(state: Aggregate) -> str | None:
    return state.message.sender.id if isinstance(state, Inbound) and state.message.sender else None
