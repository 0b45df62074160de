"""One worker's part of one leased service: the leases that it holds, and those that it should claim or release."""

import asyncio
from collections.abc import Collection, Mapping
from math import ceil, inf

from ...store.changeset import Lease
from ...store.leases import UNOWNED, LeaseRecord, Worker
lazy from .lease_manager import LeasedService


class Allocation:
    def __init__(self, service: LeasedService, worker_id: str) -> None:
        self.service = service
        self.is_offered = True
        self.held: dict[str, Lease] = {}
        self.releasing: dict[str, asyncio.Task[None]] = {}
        """The task that releases each lease whose work in flight has not ended."""
        self.share = 0
        """The number of leases that this worker should hold."""
        self.has_mixed_hooks = False
        """The service's workers have different hooks, so the share may change with the time and the queue's jobs."""
        self.surplus_since: float | None = None
        self.active_at = -inf
        self._worker_id = worker_id
        self._first_index = 0
        """Each worker starts to claim at a different lease, so that simultaneous claims do not compete."""

    async def update_share(self, workers: Mapping[str, Worker]) -> bool:
        """Compute `share` from the live `workers`, which include this one. Returns whether it has changed."""
        name, lease_count, previous = self.service.name, len(self.service.lease_names), self.share
        hooks = {id: worker.hooks for id, worker in workers.items() if name in worker.services or id == self._worker_id}
        selected = sorted(await self.service.select_workers(hooks))
        self.has_mixed_hooks, self.share = len(set(hooks.values())) > 1, 0
        if self._worker_id in selected:
            self.share = ceil(lease_count / len(selected))
            self._first_index = selected.index(self._worker_id) * lease_count // len(selected)
        return self.share != previous

    def list_lost_leases(self, records: Mapping[str, LeaseRecord]) -> list[str]:
        return [name for name, lease in self.held.items() if records.get(name, UNOWNED).epoch != lease.epoch]

    def group_surplus_leases(self) -> list[list[str]]:
        """Prefer idle leases. Each busy one is a group of its own, so that a slow call delays only its own release."""
        busy = self.service.get_busy_lease_names()
        surplus = sorted(self.held, key=lambda name: name in busy)[: len(self.held) - self.share]
        return [[name for name in surplus if name not in busy], *([name] for name in surplus if name in busy)]

    def select_leases_to_claim(self, records: Mapping[str, LeaseRecord], other_workers: Collection[str]) -> list[str]:
        unowned = [name for name in self._list_unheld() if records.get(name, UNOWNED).worker not in other_workers]
        return unowned[: max(0, self.share - len(self.held))]

    def list_unrecorded_releases(self, records: Mapping[str, LeaseRecord], claimed: Collection[str]) -> list[str]:
        """Return the leases that were released while the database was unavailable. No other worker may claim them."""
        recorded = [name for name in self._list_unheld() if records.get(name, UNOWNED).worker == self._worker_id]
        return [name for name in recorded if name not in claimed]

    def _list_unheld(self) -> list[str]:
        names, index = self.service.lease_names, self._first_index
        rotated = [*names[index:], *names[:index]]
        return [name for name in rotated if name not in self.held and name not in self.releasing]
