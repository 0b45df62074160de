"""Renews this worker's leases, and balances each service's leases among the workers that offer it.

A worker is alive while its row in the worker table has not expired and its liveness lock is held. A lease names its
worker and an epoch, and stays valid for as long as that worker is alive, so one heartbeat renews them all. Each claim
or release raises the epoch, and an append that cites an older one is rejected.

Each cycle reads the worker table and the names of the leases that changed. It rebalances only the services that a
change concerns: it drops the leases that were lost, releases those above this worker's share, and claims unowned ones
up to it. Every worker computes the same shares from the same rows, so there is no coordinator.

A worker with many queues claims a queue's leases only while the queue is active, and releases them once it is idle.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import ClassVar

from ...domain.errors import StoreError
from ...projections import job_queue
from ...store import leases as lease_table
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Lease
from ...store.leases import LeaseRecord, Worker, WorkerRegistry
from ...store.sql import SqlSession
from ..hooks import Hooks
from ..redacted_logging import log
from ..restore import complete_restore
from ..shutdown import Phase, Shutdown
from ..tasks import TaskSupervisor
from .allocation import Allocation
from .queue_monitor import QueueMonitor

CYCLE_SECONDS = 0.2
IDLE_CYCLE_SECONDS = 1.0
"""For a worker that has no peer and nothing to rebalance."""
MAINTENANCE_INTERVAL_SECONDS = 1.0
REBALANCE_DELAY_SECONDS = 1.0
"""How long a new worker has to stay before leases are released for it, so that a brief command moves nothing."""
MAX_PERMANENT_QUEUES = 16
"""A worker with at most this many queues keeps their leases while they are idle, which saves a claim before a send."""
IDLE_RELEASE_SECONDS = 10.0
"""A worker with more queues releases the leases of one that has been idle for this long."""
MAX_CLAIMED_SERVICES = 50
"""For one cycle, which bounds the time for which it holds the write lock and delays a queue that becomes active."""


class LeasedService(ABC):
    """Work that is divided among one or more leases, each held by one worker at a time."""

    shutdown_order: ClassVar[int]
    """A shutdown stops lower numbers first: listeners, then handlers, then the sending of their replies."""
    is_queue: ClassVar[bool] = False
    """It consumes the job queue of its name, and needs no lease while that queue is idle."""
    monitor: QueueMonitor
    """Set by the lease manager that offers the service."""

    def __init__(self, name: str, lease_names: Sequence[str]) -> None:
        """Each of `lease_names` is `name`, or `name` with a colon and a suffix."""
        self.name = name
        self.lease_names = lease_names

    @abstractmethod
    async def on_acquire(self, leases: Sequence[Lease], lease_states: Sequence[str]) -> None:
        """Start the work under these further leases. `lease_states` are what earlier owners exported."""

    @abstractmethod
    async def on_release(self, lease_names: Collection[str]) -> None:
        """Finish the work in flight under these leases."""

    def on_idle(self, share: int) -> None:  # noqa: B027
        """Called after an idle queue's leases are released. `share` is the number that this worker would hold."""

    async def run_maintenance(self, list_live_worker_ids: Callable[[SqlSession], set[str]]) -> None:  # noqa: B027
        """Called about once a second while this worker holds any of the leases and the queue has reserved jobs."""

    async def select_workers(self, hooks_by_worker: Mapping[str, frozenset[str]]) -> Collection[str]:
        """Return those of the workers that offer this service which should share its leases."""
        return hooks_by_worker

    def get_busy_lease_names(self) -> Collection[str]:
        """Return the leases under which a call or a handler is in flight."""
        return ()

    def export_state(self) -> str:
        """Return the state to store with the lease, for the next owner and for health checks."""
        return ""


class LeaseManager:
    def __init__(
        self,
        store: AsyncEventStore,
        worker_id: str,
        services: Sequence[LeasedService],
        hooks: Hooks,
        lease_seconds: float,
    ) -> None:
        self._store = store
        self._runtime = store.runtime
        self._worker_id = worker_id
        self._registry = WorkerRegistry(worker_id, store.sync_store.database.backend.create_liveness_detector())
        self._hooks = hooks
        self._lease_seconds = lease_seconds
        self._monitor = QueueMonitor(store, self._on_queue_activity)
        self._allocations: dict[str, Allocation] = {}
        self._offered_services: frozenset[str] = frozenset()
        # These are ordered sets, so that a simulation is deterministic.
        self._permanent: dict[Allocation, None] = {}
        """The services that need their leases at all times."""
        self._active: dict[Allocation, None] = {}
        """The other services, while their queues are active."""
        self._holding: dict[Allocation, None] = {}
        self._unbalanced: dict[Allocation, None] = {}
        self._other_workers: dict[str, Worker] = {}
        self._seen_epoch: int | None = None
        """Every lease change up to this epoch is known. None makes the next cycle rebalance every service in use."""
        self._finished_releases: list[tuple[Sequence[str], str]] = []
        self._renewed_at = self._maintained_at = -inf
        self._has_cycle_failed = False
        self._is_stopping = self._is_stopped = False
        self._cycle_lock, self._claim_lock, self._release_lock = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()
        self._cycle_requested = asyncio.Event()
        self._tasks = TaskSupervisor()
        self._releases = TaskSupervisor()
        self._offer(services)

    async def start(self) -> None:
        self._tasks.keep_running("queue monitor", self._monitor.resolve_gaps)
        await self._try_cycle()
        self._tasks.keep_running("lease heartbeat", self._run_periodic_cycles)
        self._tasks.keep_running("lease claims", self._run_requested_cycles)

    async def stop(self, shutdown: Shutdown) -> None:
        """Release every lease. The heartbeat continues until the last call in flight has ended."""
        self._is_stopping = True
        try:
            for order in sorted({item.service.shutdown_order for item in self._allocations.values()}):
                await self._withdraw(
                    [item for item in self._allocations.values() if item.service.shutdown_order == order]
                )
                async with shutdown.limit(Phase.LEASES):
                    await self._releases.wait()
        finally:
            self._tasks.cancel()
            self._releases.cancel()
            self._is_stopped = True
            with suppress(StoreError):
                # A cycle that `add_services` or `remove_services` is running would register the worker again.
                async with self._cycle_lock:
                    await self._store.write(self._registry.deregister)
            self._registry.release_liveness_lock()

    async def add_services(self, services: Sequence[LeasedService]) -> None:
        """Offer further services, and claim this worker's share of their leases. Call it after `start`."""
        if not self._is_stopping:
            self._offer(services)
            await self._try_cycle()

    async def remove_services(self, services: Sequence[LeasedService]) -> None:
        """Stop offering `services`. Returns once their work in flight has ended and their leases are released."""
        allocations = [self._allocations[service.name] for service in services if service.name in self._allocations]
        await self._withdraw(allocations)
        for allocation in allocations:
            if allocation.releasing:
                await asyncio.wait(set(allocation.releasing.values()))
            self._allocations.pop(allocation.service.name, None)
        if not self._is_stopping:
            self._update_offer()
            await self._try_cycle()

    def list_workers(self, session: SqlSession) -> list[Worker]:
        """Return the live workers, with this one as it is now rather than as last published."""
        workers = self._registry.list_live_workers(session, self._runtime.now())
        return list((workers | {self._worker_id: self._describe_worker()}).values())

    async def has_other_workers(self) -> bool:
        return len(await self._store.read(self.list_workers)) > 1

    # The offered services

    def _offer(self, services: Iterable[LeasedService]) -> None:
        for service in services:
            service.monitor = self._monitor
            self._allocations[service.name] = Allocation(service, self._worker_id)
        self._update_offer()

    async def _withdraw(self, allocations: Iterable[Allocation]) -> None:
        async with self._claim_lock:
            for allocation in allocations:
                allocation.is_offered = False
                self._start_release(allocation, list(allocation.held))
            self._update_offer()
        if self._monitor.is_selective:
            # No release publishes the withdrawal of an idle queue.
            self._cycle_requested.set()

    def _update_offer(self) -> None:
        offered = [item for item in self._allocations.values() if item.is_offered]
        self._offered_services = frozenset(item.service.name for item in offered)
        is_selective = sum(item.service.is_queue for item in self._allocations.values()) > MAX_PERMANENT_QUEUES
        self._permanent = dict.fromkeys(item for item in offered if not (is_selective and item.service.is_queue))
        self._monitor.is_selective, self._seen_epoch = is_selective, None

    def _describe_worker(self) -> Worker:
        return Worker(self._offered_services, self._hooks.provided)

    def _on_queue_activity(self, queue: str) -> None:
        if (allocation := self._allocations.get(queue)) is not None:
            allocation.active_at = self._runtime.read_monotonic()
            if not allocation.held or len(allocation.held) < allocation.share:
                self._cycle_requested.set()

    # Cycles

    async def _run_periodic_cycles(self) -> None:
        while True:
            is_idle = not (self._other_workers or self._unbalanced or self._has_cycle_failed)
            idle_seconds = min(IDLE_CYCLE_SECONDS, self._lease_seconds / 8) if is_idle else 0
            await self._runtime.wait_for_next_poll(max(CYCLE_SECONDS, idle_seconds))
            await self._try_cycle()

    async def _run_requested_cycles(self) -> None:
        while True:
            await self._cycle_requested.wait()
            self._cycle_requested.clear()
            await self._try_cycle()

    async def _try_cycle(self) -> None:
        try:
            async with self._cycle_lock:
                if not self._is_stopped:
                    await self._run_cycle()
            self._has_cycle_failed = False
        except StoreError as error:
            log.error("waiting for the database: %s", error)
            self._has_cycle_failed = True

    async def _run_cycle(self) -> None:
        now = self._runtime.read_monotonic()
        is_maintenance_due = now - self._maintained_at > MAINTENANCE_INTERVAL_SECONDS
        if now - self._renewed_at > self._lease_seconds / 4:
            await self._renew(now)
            # After a failover, the lease table may be in an earlier state, which no epoch reveals.
            self._seen_epoch = None
        await self._find_unbalanced_services(now, is_maintenance_due)
        if self._unbalanced:
            await self._rebalance(now)
        if is_maintenance_due:
            self._maintained_at = now
            await self._run_maintenance(now)

    async def _find_unbalanced_services(self, now: float, is_maintenance_due: bool) -> None:
        seen_epoch, offered_services = self._seen_epoch, self._offered_services
        workers, epoch, changed_names = await self._store.read(partial(self._read_changes, seen_epoch))
        if workers.pop(self._worker_id, None) != self._describe_worker():
            # Without its row, as after a lost connection, any lease that this worker claimed would be taken back.
            await self._renew(now)
        if self._monitor.is_selective and (seen_epoch is None or is_maintenance_due):
            # A receive context runs its handler without a lease, so a worker that claims none must know of a restore.
            await self._complete_restore()
            if seen_epoch is None or self._monitor.has_commits_since_refresh:
                await self._monitor.refresh()
        queues = self._monitor.list_active_queues() if self._monitor.is_selective else ()
        previous, self._active = self._active, dict.fromkeys(filter(None, map(self._allocations.get, queues)))
        for allocation in self._active:
            allocation.active_at = now
        unbalanced = [allocation for allocation in self._active if allocation not in previous]
        if seen_epoch is None or epoch < seen_epoch or workers != self._other_workers:
            unbalanced += [*self._active, *self._permanent]
        for name in changed_names:
            changed = self._allocations.get(name) or self._allocations.get(name.rpartition(":")[0])
            if changed is not None and self._needs_leases(changed):
                unbalanced.append(changed)
        self._unbalanced |= dict.fromkeys(unbalanced)
        self._seen_epoch = epoch if offered_services is self._offered_services else None
        if workers != self._other_workers:
            self._other_workers = workers
            # An idle queue is rebalanced when it becomes active. Its share decides whether that needs a cycle at once.
            for allocation in list(self._holding):
                await self._update_share(allocation)
        if any(worker.hooks != self._hooks.provided for worker in workers.values()):
            for allocation in self._active | self._permanent:
                if allocation.has_mixed_hooks and await self._update_share(allocation):
                    self._unbalanced[allocation] = None

    def _read_changes(self, seen_epoch: int | None, session: SqlSession) -> tuple[dict[str, Worker], int, list[str]]:
        self._registry.acquire_liveness_lock()
        epoch = lease_table.get_last_epoch(session)
        is_changed = seen_epoch is not None and epoch > seen_epoch
        names = lease_table.list_changed_leases(session, seen_epoch or 0) if is_changed else []
        return self._registry.list_live_workers(session, self._runtime.now()), epoch, names

    def _needs_leases(self, allocation: Allocation) -> bool:
        return allocation.is_offered and (allocation in self._permanent or allocation in self._active)

    async def _run_maintenance(self, now: float) -> None:
        for allocation in list(self._holding) if self._monitor.is_selective else ():
            is_idle = now - allocation.active_at > IDLE_RELEASE_SECONDS and not self._needs_leases(allocation)
            if is_idle and not allocation.service.get_busy_lease_names():
                self._start_release(allocation, list(allocation.held), is_idle=True)
        if any(allocation.service.is_queue for allocation in self._holding):
            for queue in await self._store.read(job_queue.list_queues_with_reserved_jobs):
                if queue in self._allocations and self._allocations[queue].held:
                    await self._allocations[queue].service.run_maintenance(self._list_live_worker_ids)

    def _list_live_worker_ids(self, session: SqlSession) -> set[str]:
        return self._registry.list_live_worker_ids(session, self._runtime.now())

    async def _renew(self, now: float) -> None:
        # A worker stores a service's state with only one of its leases.
        states = {min(item.held): item.service.export_state() for item in self._holding}

        def renew(session: SqlSession) -> None:
            self._registry.remove_dead_workers(session)
            self._register_worker(session)
            self._registry.save_lease_states(session, states)

        await self._store.write(renew)
        self._renewed_at = now

    def _register_worker(self, session: SqlSession) -> None:
        self._registry.renew(session, self._runtime.now() + self._lease_seconds, *self._describe_worker())

    # Rebalancing

    async def _rebalance(self, now: float) -> None:
        """Rebalance the unbalanced services, queues first, with one transaction for all their claims."""
        batch, claim_count = [], 0
        for allocation in sorted(self._unbalanced, key=lambda item: not item.service.is_queue):
            await self._update_share(allocation)
            claim_count += self._needs_leases(allocation) and len(allocation.held) < allocation.share
            if claim_count > MAX_CLAIMED_SERVICES:
                self._cycle_requested.set()
                break
            batch.append(allocation)
        for allocation in batch:
            del self._unbalanced[allocation]
        try:
            names = [name for allocation in batch for name in allocation.service.lease_names]
            records = await self._store.read(partial(lease_table.read_leases, names=names))
            claims: dict[Allocation, list[str]] = {}
            unrecorded: list[str] = []
            for allocation in batch:
                self._release_lost_and_surplus(allocation, records, now)
                if self._needs_leases(allocation):
                    claims[allocation] = allocation.select_leases_to_claim(records, self._other_workers)
                # A removed service may have been added again, and the leases are then those of its new allocation.
                if self._allocations.get(allocation.service.name, allocation) is allocation:
                    unrecorded += allocation.list_unrecorded_releases(records, claims.get(allocation, ()))
            if unrecorded:
                await self._store.write(lambda session: self._registry.release(session, unrecorded))
            if any(claims.values()):
                await self._claim(claims)
        except BaseException:
            self._unbalanced |= dict.fromkeys(batch)
            raise

    async def _update_share(self, allocation: Allocation) -> bool:
        return await allocation.update_share(self._other_workers | {self._worker_id: self._describe_worker()})

    def _release_lost_and_surplus(self, allocation: Allocation, records: Mapping[str, LeaseRecord], now: float) -> None:
        self._start_release(allocation, allocation.list_lost_leases(records))
        if len(allocation.held) <= allocation.share:
            allocation.surplus_since = None
            return
        self._unbalanced[allocation] = None
        if allocation.surplus_since is None:
            allocation.surplus_since = now
        if now - allocation.surplus_since >= REBALANCE_DELAY_SECONDS:
            for lease_names in allocation.group_surplus_leases():
                self._start_release(allocation, lease_names)

    async def _claim(self, claims: Mapping[Allocation, Sequence[str]]) -> None:
        def claim(session: SqlSession) -> tuple[list[Lease], dict[str, str]]:
            names = [name for allocation in allocations for name in claims[allocation]]
            all_names = [name for allocation in allocations for name in allocation.service.lease_names]
            states = lease_table.read_lease_states(session, all_names)
            return self._registry.claim(session, names, self._runtime.now()), states

        async def acquire(allocation: Allocation) -> None:
            leases = {name: claimed[name] for name in claims[allocation] if name in claimed}
            if len(leases) < len(claims[allocation]):
                self._unbalanced[allocation] = None
            if leases:
                service = allocation.service
                await service.on_acquire(
                    list(leases.values()), [states[name] for name in service.lease_names if name in states]
                )
                allocation.held |= leases
                self._holding[allocation] = None

        async with self._claim_lock:
            if not (allocations := [item for item, names in claims.items() if names and item.is_offered]):
                return
            await self._complete_restore()
            leases, states = await self._store.write(claim)
            claimed = {lease.name: lease for lease in leases}
            for error in await asyncio.gather(*map(acquire, allocations), return_exceptions=True):
                if error is not None:
                    raise error

    async def _complete_restore(self) -> None:
        await self._store.run_with_open_store(partial(complete_restore, self._store.sync_store))

    def _start_release(self, allocation: Allocation, lease_names: Sequence[str], *, is_idle: bool = False) -> None:
        for name in lease_names:
            del allocation.held[name]
        if not allocation.held:
            self._holding.pop(allocation, None)
        if lease_names:
            release = self._release(allocation, lease_names, is_idle)
            task = self._releases.spawn(f"{allocation.service.name} release", release)
            allocation.releasing |= dict.fromkeys(lease_names, task)

    async def _release(self, allocation: Allocation, lease_names: Sequence[str], is_idle: bool) -> None:
        try:
            await allocation.service.on_release(lease_names)
            if is_idle:
                allocation.service.on_idle(allocation.share)
            self._finished_releases.append((lease_names, allocation.service.export_state()))
            with suppress(StoreError):
                await self._record_releases()
        finally:
            for name in lease_names:
                del allocation.releasing[name]
            self._unbalanced[allocation] = None
            if is_idle and allocation in self._active:
                self._cycle_requested.set()

    async def _record_releases(self) -> None:
        """Write, in one transaction, all releases that finished during the previous one."""

        def record(session: SqlSession) -> None:
            self._registry.save_lease_states(session, {min(names): state for names, state in releases})
            self._registry.release(session, [name for names, _ in releases for name in names])
            if self._is_stopping:
                # The other workers claim no more than their share while this one still offers the service.
                self._register_worker(session)

        async with self._release_lock:
            releases, self._finished_releases = self._finished_releases, []
            if releases:
                await self._store.write(record)
