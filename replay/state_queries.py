"""Loads the states of several messages of one direction. Erased and unreadable messages are omitted."""

from collections.abc import Iterable, Sequence

from ..domain.inbound.state import Inbound
from ..domain.outbound.state import Outbound
from ..projections.search import Search, search
from ..store import stream_reader
from ..store.sql import SqlSession


def load_inbound_states(session: SqlSession, ids: Sequence[str]) -> list[Inbound]:
    """Return the states in the order of `ids`."""
    states = stream_reader.load_states(session, ids)
    return [state for id in ids if isinstance(state := states.get(id), Inbound)]


def search_outbound_states(session: SqlSession, queries: Iterable[Search]) -> list[Outbound]:
    ids = [summary.id for query in queries for summary in search(session, query)]
    return [state for state in stream_reader.load_states(session, ids).values() if isinstance(state, Outbound)]
