"""Keeps a few waiting handlers in memory for a short time, so that a prompt answer needs no rerun.

A waiting handler has left its partition, and the ledger has all that it needs to continue. Evicting one only cancels
its task: after the answer, it runs again from the beginning.
"""

import asyncio
from collections.abc import Callable

from .handler_context import HandlerContext

MAX_HANDLERS = 32
"""For each channel. Beyond it, the handler that has waited longest is evicted."""
MAX_SECONDS = 60.0
RECHECK_SECONDS = 1.0
"""For a handler that has a step in flight, whose outcome would be unknown to a rerun."""


class SuspendedHandlers:
    def __init__(self, on_end: Callable[[HandlerContext], None]) -> None:
        """`on_end` gets a handler whose task ends by itself, as when a concurrent branch raises."""
        self._on_end = on_end
        self._entries: dict[str, tuple[HandlerContext, asyncio.TimerHandle]] = {}
        self._cancelled_tasks: set[asyncio.Task[object]] = set()

    def add(self, context: HandlerContext) -> None:
        self.evict(context.state.id)
        self._schedule_eviction(context, MAX_SECONDS)
        context.task.add_done_callback(lambda _: self._take_ended(context))
        if len(self._entries) > MAX_HANDLERS:
            idle_ids = (id for id, (waiting, _) in self._entries.items() if not waiting.detached_tasks)
            self.evict(next(idle_ids, ""))

    def take(self, id: str) -> HandlerContext | None:
        if (entry := self._entries.pop(id, None)) is None:
            return None
        entry[1].cancel()
        return entry[0]

    def evict(self, id: str) -> None:
        if (context := self.take(id)) is not None:
            self._cancel(context)

    async def interrupt(self, id: str, by: str) -> None:
        """Return once the handler of `id` has no step in flight."""
        if (entry := self._entries.get(id)) is not None and entry[0].detached_tasks:
            entry[0].interrupt(by)
            await entry[0].wait_for_detached()

    def _cancel(self, context: HandlerContext) -> None:
        context.end("evicted")
        if context.task.cancel():
            self._cancelled_tasks.add(context.task)
            context.task.add_done_callback(self._cancelled_tasks.discard)

    def evict_all(self) -> set[asyncio.Task[object]]:
        """Return the tasks that have yet to end."""
        for id in list(self._entries):
            self.evict(id)
        return set(self._cancelled_tasks)

    def _schedule_eviction(self, context: HandlerContext, seconds: float) -> None:
        id = context.state.id
        self._entries[id] = context, asyncio.get_running_loop().call_later(seconds, self._evict_if_idle, id)

    def _take_ended(self, context: HandlerContext) -> None:
        if (entry := self._entries.get(context.state.id)) is not None and entry[0] is context:
            self.take(context.state.id)
            self._on_end(context)

    def _evict_if_idle(self, id: str) -> None:
        context = self.take(id)
        assert context is not None
        if context.detached_tasks:
            self._schedule_eviction(context, RECHECK_SECONDS)
        else:
            self._cancel(context)
