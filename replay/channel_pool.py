"""Starts and stops a worker's channels, any number of them in one batch."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping

from ..adapters import Adapter
from ..domain.errors import InvalidConfig
from ..store.async_event_store import AsyncEventStore
from .channel.state_watcher import ChannelStateWatcher
from .channel_worker import ChannelWorker
from .cluster.lease_manager import LeasedService, LeaseManager
from .inbound.service import InboundService
from .shutdown import Phase, Shutdown
from .tasks import TaskSupervisor

MAX_REMOVED_NAMES = 10_000


class ChannelPool:
    def __init__(
        self,
        store: AsyncEventStore,
        adapters: dict[str, Adapter],
        create_worker: Callable[[str, Adapter], ChannelWorker],
        create_lease_manager: Callable[[list[LeasedService]], LeaseManager],
        inbound: InboundService,
        shutdown: Shutdown,
    ) -> None:
        """`update` changes `adapters` together with `workers`, so that the two always have the same names."""
        self.workers = {name: create_worker(name, adapter) for name, adapter in adapters.items()}
        self.lease_manager = create_lease_manager(_list_services(self.workers.values()))
        self.removed_names: dict[str, None] = {}
        """The names that the last update removed, and at most `MAX_REMOVED_NAMES` earlier ones."""
        self._adapters = adapters
        self._create_worker = create_worker
        self._inbound = inbound
        self._shutdown = shutdown
        self._state_watcher = ChannelStateWatcher(store)
        self._is_stopping = False
        self._tasks = TaskSupervisor()
        self._updates = TaskSupervisor()

    async def start(self) -> None:
        workers = list(self.workers.values())
        self._tasks.keep_running("channel states", self._state_watcher.run)
        await self._state_watcher.add(worker.channel for worker in workers)
        await self.lease_manager.start()
        await self._start_server(workers)
        await self._inbound.start_channels([worker.inbound for worker in workers if worker.inbound])

    async def drain(self) -> None:
        """Stop receiving, finish the work in flight, and release every lease."""
        self._is_stopping = True
        await self._inbound.stop_server()
        await _drain_workers(list(self.workers.values()), lambda: self.lease_manager.stop(self._shutdown))

    async def close(self) -> None:
        self._tasks.cancel()
        for worker in self.workers.values():
            worker.channel.tasks.cancel()
        await asyncio.gather(
            self._updates.wait(), *(worker.channel.close_adapter() for worker in self.workers.values())
        )

    async def update(self, changes: Mapping[str, Adapter | None]) -> dict[str, InvalidConfig]:
        """Add or replace each channel that has an adapter in `changes`, and remove the others.

        Returns the errors of the channels that remain as they were. Concurrent calls must name different channels.
        """
        return await self._updates.spawn("channel update", self._apply_changes(changes))

    async def _apply_changes(self, changes: Mapping[str, Adapter | None]) -> dict[str, InvalidConfig]:
        added = {name: self._create_worker(name, adapter) for name, adapter in changes.items() if adapter is not None}
        errors: dict[str, InvalidConfig] = {}
        try:
            await self._start_server(added.values())
        except InvalidConfig as error:
            errors = {name: error for name, worker in added.items() if worker.serves_media or worker.serves_webhook}
        new_workers = [worker for name, worker in added.items() if name not in errors]
        old_workers = [self.workers[name] for name in changes if name in self.workers and name not in errors]
        await self._stop_workers(old_workers)
        if new_workers and not self._is_stopping:
            # Before they accept messages, so that no call is made during a stored pause.
            await self._state_watcher.add(worker.channel for worker in new_workers)
        self._swap_workers(old_workers, new_workers)
        await asyncio.gather(self._start_workers(new_workers), self._close_adapters(old_workers))
        return errors

    async def _start_server(self, workers: Iterable[ChannelWorker]) -> None:
        if not self._is_stopping and any(worker.serves_media or worker.serves_webhook for worker in workers):
            await self._inbound.start_server(self.lease_manager.has_other_workers)

    async def _stop_workers(self, workers: Collection[ChannelWorker]) -> None:
        now = asyncio.get_running_loop().time()
        for worker in workers:
            worker.shutdown.begin(now)
        await _drain_workers(workers, lambda: self._remove_services(_list_services(workers)))
        for worker in workers:
            async with worker.shutdown.limit(Phase.CALLS_AND_HOOKS):
                await worker.channel.wait_for_calls()

    def _swap_workers(self, old_workers: Iterable[ChannelWorker], new_workers: Collection[ChannelWorker]) -> None:
        """Another thread that enqueues never finds a replaced channel missing."""
        while len(self.removed_names) > MAX_REMOVED_NAMES:
            del self.removed_names[next(iter(self.removed_names))]
        for worker in new_workers:
            self.workers[worker.name], self._adapters[worker.name] = worker, worker.channel.adapter
            self.removed_names.pop(worker.name, None)
        for worker in old_workers:
            if self.workers[worker.name] is worker:
                del self.workers[worker.name], self._adapters[worker.name]
                self.removed_names[worker.name] = None
            self._state_watcher.remove(worker.channel)
            worker.channel.tasks.cancel()
            worker.channel.end_result_subscriptions()

    async def _start_workers(self, workers: Collection[ChannelWorker]) -> None:
        if workers and not self._is_stopping:
            await self.lease_manager.add_services(_list_services(workers))
        if not self._is_stopping:
            await self._inbound.start_channels([worker.inbound for worker in workers if worker.inbound])

    async def _close_adapters(self, workers: Collection[ChannelWorker]) -> None:
        async def close_adapter(worker: ChannelWorker) -> None:
            async with worker.shutdown.limit(Phase.ADAPTERS):
                await worker.channel.close_adapter()

        if workers:
            ids_in_use = set(map(id, self._adapters.values()))
            await asyncio.gather(
                *(close_adapter(worker) for worker in workers if id(worker.channel.adapter) not in ids_in_use)
            )

    async def _remove_services(self, services: Collection[LeasedService]) -> None:
        for order in sorted({service.shutdown_order for service in services}):
            await self.lease_manager.remove_services(
                [service for service in services if service.shutdown_order == order]
            )


def _list_services(workers: Iterable[ChannelWorker]) -> list[LeasedService]:
    return [service for worker in workers for service in worker.services]


async def _drain_workers(workers: Collection[ChannelWorker], release_leases: Callable[[], Awaitable[None]]) -> None:
    inbound_channels = [worker.inbound for worker in workers if worker.inbound]
    await asyncio.gather(*(inbound.stop_receiving() for inbound in inbound_channels))
    await release_leases()
    await asyncio.gather(*(inbound.handler_runner.supervisor.stop_suspended() for inbound in inbound_channels))
