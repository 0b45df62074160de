"""Consumes one job queue, under leases."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, ClassVar

from ...domain.event import Event
from ...domain.event_registry import JOB_TYPES
from ...projections import job_queue
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Changeset, Lease
from ...store.sql import SqlSession
from ..cluster.lease_manager import LeasedService
from ..cluster.shard_assignment import ShardAssignment, get_lease_names
from ..shutdown import Phase, Shutdown
from .dispatcher import Dispatcher
from .partitions import RunJob


class QueueConsumer(LeasedService):
    is_queue = True
    shutdown_phase: ClassVar[Phase]
    """Its deadline ends the grace period of the jobs in flight early."""

    def __init__(
        self,
        queue: str,
        store: AsyncEventStore,
        run_job: RunJob,
        grace: float,
        shutdown: Shutdown,
        *,
        is_sharded: bool = True,
    ) -> None:
        """`grace` is the number of seconds that jobs in flight get when a lease is released."""
        super().__init__(queue, get_lease_names(queue, store.sync_store.database.backend.shards if is_sharded else 1))
        self._store = store
        self._run_job = run_job
        self._grace = grace
        self._shutdown = shutdown
        self.dispatcher: Dispatcher | None = None
        self._held_lease_names: set[str] = set()

    def get_busy_lease_names(self) -> Collection[str]:
        return () if self.dispatcher is None else self.dispatcher.partitions.get_busy_lease_names()

    async def on_acquire(self, leases: Sequence[Lease], lease_states: Sequence[str]) -> None:
        if self.dispatcher is None:
            assignment = ShardAssignment(self.name, self.lease_names)
            self.dispatcher = Dispatcher(self._store, self.monitor, assignment, self._run_job)
        self._held_lease_names.update(lease.name for lease in leases)
        self.dispatcher.add_shards(leases)

    async def on_release(self, lease_names: Collection[str]) -> None:
        dispatcher = self.dispatcher
        assert dispatcher is not None
        self._held_lease_names.difference_update(lease_names)
        limit = self._shutdown.limit(self.shutdown_phase)
        if self._held_lease_names:
            await dispatcher.remove_shards(lease_names, self._grace, limit)
        else:
            self.dispatcher = None
            await dispatcher.stop(self._grace, limit)

    async def run_maintenance(self, list_live_worker_ids: Callable[[SqlSession], set[str]]) -> None:
        """Release the messages that a dead worker had reserved."""
        rows, live_ids = await self._store.read(
            lambda session: (job_queue.list_reserved_jobs(session, self.name), list_live_worker_ids(session))
        )
        if dead_owners := {row.id: row.owner_worker_id for row in rows if row.owner_worker_id not in live_ids}:
            states = await self._store.load(list(dead_owners))
            for id, owner in dead_owners.items():
                if not isinstance(state := states.get(id), JOB_TYPES):
                    await self._store.run_with_open_store(partial(self._store.sync_store.reproject, [id]))
                elif state.job.owner_worker_id == owner and (events := await self._decide_on_dead_owner(state)):
                    await self._store.append_or_reload(Changeset(state, events))

    @abstractmethod
    async def _decide_on_dead_owner(self, state: Any) -> list[Event]: ...
