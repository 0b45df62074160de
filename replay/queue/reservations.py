"""Releases a message that a failed or cancelled write has left reserved by this worker.

Other workers release only a dead worker's reservations, so it would otherwise wait for as long as this process lives.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ...domain.errors import StoreError
from ...domain.event_registry import JOB_TYPES
from ...domain.inbound import commands
from ...domain.inbound.state import Inbound
from ...domain.outbound import reservation
from ...store import stream_reader
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Changeset
from ..retry import STORE_RETRY_SECONDS
from ..tasks import TaskSupervisor


class Reservations:
    def __init__(self, store: AsyncEventStore, worker_id: str) -> None:
        self._store = store
        self._worker_id = worker_id
        self._tasks = TaskSupervisor()
        self._is_stopped = False

    @contextmanager
    def reserve(self, id: str) -> Iterator[None]:
        """Wrap the write that reserves a message. The new owner supersedes any pending release of it."""
        self._tasks.cancel(f"{id} release")
        with self.release_on_error(id):
            yield

    @contextmanager
    def release_on_error(self, id: str, is_owned: Callable[[Any], bool] = bool) -> Iterator[None]:
        try:
            yield
        except StoreError, asyncio.CancelledError:
            if not self._is_stopped:
                self._tasks.spawn(f"{id} release", self._release(id, is_owned))
            raise

    def stop(self) -> None:
        self._is_stopped = True
        self._tasks.cancel()

    async def _release(self, id: str, is_owned: Callable[[Any], bool]) -> None:
        while True:
            await asyncio.sleep(STORE_RETRY_SECONDS)
            with suppress(StoreError):
                # Under the write lock, because a plain read could come before the failed write is decided.
                state = (await self._store.write(lambda session: stream_reader.load_states(session, [id]))).get(id)
                if (
                    not isinstance(state, JOB_TYPES)
                    or state.job.owner_worker_id != self._worker_id
                    or not is_owned(state)
                ):
                    return
                now = self._store.runtime.now()
                if isinstance(state, Inbound):
                    events = commands.release(state, now)
                else:
                    events = reservation.release(state, now, "its producer could not write to the database")
                if events:
                    await self._store.append(Changeset(state, events))
                return
