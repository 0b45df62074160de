"""Consumes one channel's send queue."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from ...domain.event import Event
from ...domain.inbound.state import Inbound
from ...domain.outbound import reservation
from ...domain.outbound.state import Outbound, get_send_queue
from ...projections import job_queue
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Lease
from ..channel.runtime import ChannelRuntime
from ..cluster.hook_routing import HookSet, drop_dominated_workers, select_by_rotation
from ..executor import OutboundExecutor
from ..queue.consumer import QueueConsumer
from ..shutdown import Phase, Shutdown

GRACE_SECONDS = 10.0
"""How long the release of a lease waits for hooks and the database, beyond a call's own timeout."""


class OutboundConsumer(QueueConsumer):
    shutdown_order = 2
    shutdown_phase = Phase.CALLS_AND_HOOKS

    def __init__(
        self, channel: ChannelRuntime, executor: OutboundExecutor, store: AsyncEventStore, shutdown: Shutdown
    ) -> None:
        grace = channel.options.timeout + GRACE_SECONDS
        super().__init__(
            get_send_queue(channel.name), store, executor.run, grace, shutdown, is_sharded=channel.adapter.spreads
        )
        self._channel = channel

    async def select_workers(self, hooks_by_worker: Mapping[str, HookSet]) -> Collection[str]:
        candidates = drop_dominated_workers(hooks_by_worker)
        if len(set(candidates.values())) == 1:
            return candidates
        required = await self._store.read(partial(job_queue.list_required_hooks, queue=self.name))
        return select_by_rotation(candidates, required, self._store.runtime.now())

    async def on_acquire(self, leases: Sequence[Lease], lease_states: Sequence[str]) -> None:
        await self._channel.on_lease_acquired()
        for lease_state in lease_states:
            self._channel.rate_limiter.import_state(
                lease_state, asyncio.get_running_loop().time(), self._store.runtime.now()
            )
        await super().on_acquire(leases, lease_states)
        self._set_rate_share(len(self._held_lease_names))

    async def on_release(self, lease_names: Collection[str]) -> None:
        try:
            await super().on_release(lease_names)
        finally:
            self._set_rate_share(len(self._held_lease_names))

    def on_idle(self, share: int) -> None:
        self._set_rate_share(share)

    def export_state(self) -> str:
        return self._channel.rate_limiter.export_state(asyncio.get_running_loop().time(), self._store.runtime.now())

    def _set_rate_share(self, lease_count: int) -> None:
        # Previews and direct sends need no lease, so a worker that holds none still gets one share.
        self._channel.admission.set_rate_share(max(1, lease_count) / len(self.lease_names))

    async def _decide_on_dead_owner(self, state: Outbound) -> list[Event]:
        if state.live is not None and state.live.awaits_final and (cause := state.intent.cause):
            inbound = (await self._store.load([cause])).get(cause)
            if isinstance(inbound, Inbound) and inbound.job.state != "done":
                # Its handler will run again and take the message over.
                return []
        return reservation.release(state, self._store.runtime.now(), "its process stopped")
