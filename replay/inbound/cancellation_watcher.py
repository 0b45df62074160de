"""Tells running handlers that their cancellation has been requested, by whichever process.

One query in each interval compares the versions of all of a channel's running handlers. A handler that ends within the
interval costs no query.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from ...domain.errors import StoreError
from ...domain.event import Aggregate
from ...domain.inbound.state import Inbound
from ...store import stream_reader
from ...store.append import find_changed_streams
from ...store.async_event_store import POLL_SECONDS, AsyncEventStore
from ...store.sql import SqlSession
from ..tasks import TaskSupervisor
from .handler_context import HandlerContext


class CancellationWatcher:
    def __init__(self, store: AsyncEventStore, tasks: TaskSupervisor) -> None:
        self._store = store
        self._tasks = tasks
        self._contexts: dict[HandlerContext, None] = {}
        self._poller: asyncio.Task[None] | None = None

    @contextmanager
    def watch(self, context: HandlerContext) -> Iterator[None]:
        self._contexts[context] = None
        if self._poller is None or self._poller.done():
            self._poller = self._tasks.spawn("cancellation watcher", self._poll())
        try:
            yield
        finally:
            self._contexts.pop(context, None)

    async def _poll(self) -> None:
        await asyncio.sleep(POLL_SECONDS)
        while contexts := list(self._contexts):
            versions = [(context.state.id, context.state.version) for context in contexts]
            with suppress(StoreError):
                states = await self._store.read(partial(_load_changed_states, versions=versions))
                for context in contexts:
                    if isinstance(state := states.get(context.state.id), Inbound):
                        context.update_state(state)
            await asyncio.sleep(POLL_SECONDS)


def _load_changed_states(session: SqlSession, versions: list[tuple[str, int]]) -> dict[str, Aggregate]:
    return stream_reader.load_states(session, sorted(find_changed_streams(session, versions)))
