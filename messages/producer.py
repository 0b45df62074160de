"""The ledger operations behind the `enqueue` methods, for callers with and without an event loop.

Each operation is written once, as a coroutine. Without an `AsyncEventStore` it blocks instead of suspending, so
`run_without_loop` runs it to completion in one step.
"""

from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import cast

from ..domain.errors import NotFound, WriteUncertain
from ..domain.event_registry import Unreadable
from ..domain.outbound.operator_commands import request_cancellation
from ..domain.outbound.state import Outbound
from ..domain.tombstone import Tombstone
from ..store.async_event_store import AsyncEventStore
from ..store.changeset import Changeset
from ..store.database import CommitUncertain
from ..store.event_store import EventStore
from ..store.outbox_reader import load_streams
from ..store.sql import SqlSession
from .enqueue import record_intent, record_intent_sync
from .lookup import MessageRef, list_matches, parse_reference, select_match
from .validation import Draft


def run_without_loop[T](coroutine: Coroutine[object, None, T]) -> T:
    """Return the result of a `coroutine` that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return cast(T, stop.value)
    coroutine.close()
    raise AssertionError(f"{coroutine!r} suspended without an event loop")


class Producer:
    """Commits each operation in a transaction of its own."""

    def __init__(self, store: EventStore, async_store: AsyncEventStore | None) -> None:
        self._store = store
        self._async_store = async_store

    async def get(self, message: MessageRef) -> Outbound:
        """Return the state of `message`. Raises as `Queries.get` does."""
        name = parse_reference(message)
        return await self._load_match(name, await self._read(partial(list_matches, name)))

    async def record(self, draft: Draft) -> Outbound:
        """Return the new message, or the earlier one with the same key."""
        if self._async_store is None:
            return record_intent_sync(self._store, draft)
        return await record_intent(self._async_store, draft)

    async def cancel(self, state: Outbound, actor: str) -> Outbound:
        """Return the message's new state. Raises `IllegalMove` if it is sent."""
        return await self._run_blocking(partial(self._commit_cancellation, state.id, actor))

    async def _load_match(self, name: str, matches: Mapping[str, str]) -> Outbound:
        return await self._read(partial(_load_outbound, select_match(name, matches)))

    def _commit_cancellation(self, id: str, actor: str) -> Outbound:
        self._store.drain_outbox()
        while True:
            state = self._store.database.read(partial(_load_outbound, id))
            changeset = Changeset(state, request_cancellation(state, self._store.runtime.now(), actor))
            try:
                if not (changeset.events and self._store.append([changeset]).rejections):
                    return changeset.after
            except CommitUncertain as error:
                raise WriteUncertain(id, str(error)) from error

    async def _read[T](self, read: Callable[[SqlSession], T]) -> T:
        return await self._run_blocking(partial(self._store.database.read, read))

    async def _run_blocking[T](self, work: Callable[[], T]) -> T:
        if self._async_store is not None:
            return await self._async_store.run_lookup(work)
        self._store.open()
        return work()


def _load_outbound(id: str, session: SqlSession) -> Outbound:
    state = stream.after if (stream := load_streams(session, [id]).get(id)) else None
    if isinstance(state, Tombstone | Unreadable):
        raise state.create_error()
    if not isinstance(state, Outbound):
        raise NotFound(f"no outbound message has the id {id!r}")
    return state
