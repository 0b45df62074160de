"""Keeps a session's reset in effect after its event is removed, for as long as messages that it hides remain."""

from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from ...domain.event import Aggregate
from ...domain.inbound.state import Inbound
from ...domain.tombstone import Erased, SessionBoundary, Tombstone, digest_session
from ...projections import message_index
from ...projections.message_index import Summary
from ...projections.search import Search, search
from ...store import stream_reader
from ...store.sql import SqlSession


def create_boundary(
    session: SqlSession, summary: Summary, state: Aggregate, removed_ids: Collection[str]
) -> SessionBoundary | None:
    """Return the boundary for the tombstone of `state`, which is removed together with `removed_ids`."""
    if not isinstance(state, Inbound) or state.session_reset is None:
        return None
    if not _has_hidden_messages(session, summary.session, state.id, summary.position, removed_ids):
        return None
    return SessionBoundary(digest_session(summary.session), state.session_reset.keeps_event)


def iter_obsolete_boundaries(
    session: SqlSession, removed: Mapping[str, Summary]
) -> Iterator[tuple[str, tuple[int, Erased]]]:
    """Yield a replacement for each tombstone whose boundary hides only the `removed` messages."""
    keys = {digest_session(summary.session): summary.session for summary in removed.values()}
    for id, state in stream_reader.load_states(session, message_index.list_ids_by_sessions(session, keys)).items():
        if not isinstance(state, Tombstone) or (boundary := state.erasure.session_boundary) is None:
            continue
        if not _has_hidden_messages(session, keys[boundary.session_digest], id, state.erasure.position, removed):
            yield id, (state.version, replace(state.erasure, session_boundary=None))


def read_transcript_start(session: SqlSession, key: str, own_summary: Summary | None) -> int:
    """Return the position at which removed resets start the transcript of `key`, or 0.

    `own_summary` is the event of the running handler, if any, which a later reset does not affect.
    """
    before = None if own_summary is None else own_summary.position
    for summary in search(session, Search(session=digest_session(key), before=before, newest_first=True, limit=1)):
        state = stream_reader.load_states(session, [summary.id])[summary.id]
        if isinstance(state, Tombstone) and (boundary := state.erasure.session_boundary):
            return summary.position + (not boundary.keeps_event)
    return 0


def _has_hidden_messages(session: SqlSession, key: str, id: str, position: int, removed_ids: Collection[str]) -> bool:
    earlier = search(session, Search(session=key, before=position, limit=len(removed_ids) + 1))
    hidden_ids = (*(summary.id for summary in earlier), *message_index.list_ids_by_cause(session, id))
    return any(each not in removed_ids for each in hidden_ids)
