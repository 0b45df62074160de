"""Waits for streams to change, whichever process changes them."""

import asyncio
from collections.abc import Callable
from typing import Any

from ..domain.event import Aggregate
from ..domain.tombstone import Tombstone
from .timeouts import TimeoutSet


class Subscription[A: Aggregate]:
    """Tracks a stream's latest state. It ends at the first newer state that satisfies `until`, or at `end`."""

    __slots__ = ("erased", "future", "is_checked", "state", "until")

    def __init__(self, state: A, until: Callable[[A], bool] | None) -> None:
        self.state = state
        self.until = until
        self.is_checked = False
        """Its state has been compared with the database at least once."""
        self.erased: Tombstone | None = None
        self.future: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def update(self, state: A) -> None:
        if state.version > self.state.version:
            self.state = state
            if self.until is None or self.until(state):
                self.end()

    def end(self) -> None:
        if not self.future.done():
            self.future.set_result(None)


class SubscriptionRegistry:
    def __init__(self) -> None:
        self._by_stream: dict[str, list[Subscription[Any]]] = {}
        self._timeouts: TimeoutSet[Subscription[Any]] = TimeoutSet(Subscription.end)

    async def wait[A: Aggregate](self, subscription: Subscription[A], timeout: float | None) -> A:
        stream = subscription.state.id
        subscriptions = self._by_stream.setdefault(stream, [])
        subscriptions.append(subscription)
        if timeout is not None:
            self._timeouts.add(subscription, timeout)
        try:
            await subscription.future
        finally:
            self._timeouts.discard(subscription)
            subscriptions.remove(subscription)
            if not subscriptions:
                del self._by_stream[stream]
        return subscription.state

    def notify(self, state: Aggregate) -> None:
        for subscription in self._by_stream.get(state.id, ()):
            # The type changes when a stream is erased or becomes unreadable.
            if type(state) is type(subscription.state):
                subscription.update(state)
            else:
                subscription.erased = state if isinstance(state, Tombstone) else None
                subscription.end()

    def list_streams_to_check(self, *, include_checked: bool) -> list[tuple[str, int]]:
        """Return streams with their known versions. A new subscription's state may already have been stale."""
        expected_versions = []
        for stream, subscriptions in self._by_stream.items():
            for subscription in subscriptions:
                if include_checked or not subscription.is_checked:
                    subscription.is_checked = True
                    expected_versions.append((stream, subscription.state.version))
        return expected_versions

    def end_all(self) -> None:
        for subscriptions in self._by_stream.values():
            for subscription in subscriptions:
                subscription.end()
