"""Where the executor records a message's events: in the ledger, or only in memory for a direct send."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

from ..domain.event import Aggregate
from ..store import blobs
from ..store.async_event_store import AsyncEventStore
from ..store.changeset import Changeset
from ..store.sql import SqlSession
from ..store.subscriptions import Subscription


class DeliveryStore(Protocol):
    is_durable: bool

    def commit[A: Aggregate](self, changeset: Changeset[A]) -> Awaitable[A]:
        """Return `changeset.after`, or the newer state after a version conflict."""

    async def wait_for_change[A: Aggregate](self, state: A, timeout: float) -> A: ...

    async def read_blob(self, digest: str) -> bytes | None: ...

    async def read[T](self, query: Callable[[SqlSession], T]) -> T | None:
        """Return None where there is no database."""


class DurableDeliveryStore:
    is_durable = True

    def __init__(self, store: AsyncEventStore) -> None:
        self._store = store

    def commit[A: Aggregate](self, changeset: Changeset[A]) -> Awaitable[A]:
        return self._store.append_or_reload(changeset)

    async def wait_for_change[A: Aggregate](self, state: A, timeout: float) -> A:
        return await self._store.wait(Subscription(state, None), timeout)

    async def read_blob(self, digest: str) -> bytes | None:
        return await self._store.read(lambda session: blobs.get(session, digest))

    async def read[T](self, query: Callable[[SqlSession], T]) -> T | None:
        return await self._store.read(query)


class InMemoryDeliveryStore:
    is_durable = False

    def __init__(self, blobs_by_digest: Mapping[str, bytes]) -> None:
        self._blobs_by_digest = blobs_by_digest

    async def commit[A: Aggregate](self, changeset: Changeset[A]) -> A:
        return changeset.after

    async def wait_for_change[A: Aggregate](self, state: A, timeout: float) -> A:
        return await asyncio.sleep(timeout, state)

    async def read_blob(self, digest: str) -> bytes | None:
        return self._blobs_by_digest.get(digest)

    async def read[T](self, query: Callable[[SqlSession], T]) -> T | None:
        return None
