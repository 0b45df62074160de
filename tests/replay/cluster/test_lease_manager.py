"""Lease managers on a real store. The tests run each cycle themselves, and move the clock."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from sendledger.replay import tasks
from sendledger.replay.cluster import lease_manager
from sendledger.replay.cluster.lease_manager import LeasedService, LeaseManager
from sendledger.replay.hooks import Hooks
from sendledger.replay.shutdown import Shutdown
from tests.support.engines import Clock
from tests.support.stores import open_event_store
from tests.support.wait import wait_until

LEASE_SECONDS = 600
LEASE_NAMES = ["queue:0", "queue:1", "queue:2", "queue:3"]


class RecordingService(LeasedService):
    shutdown_order = 0

    def __init__(self, worker_id):
        super().__init__("queue", LEASE_NAMES)
        self.worker_id = worker_id
        self.epochs, self.imported_states, self.busy_names = {}, [], []
        self.may_release = asyncio.Event()
        self.may_release.set()

    async def on_acquire(self, leases, lease_states):
        self.epochs |= dict(leases)
        self.imported_states += lease_states

    async def on_release(self, lease_names):
        await self.may_release.wait()
        self.epochs = {name: epoch for name, epoch in self.epochs.items() if name not in lease_names}

    def get_busy_lease_names(self):
        return self.busy_names

    def export_state(self):
        return f"state of {self.worker_id}"


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
async def create_worker(sqlite_url, clock):
    async with AsyncExitStack() as stack:

        async def create_worker(worker_id):
            store, service = (
                await stack.enter_async_context(open_event_store(sqlite_url, clock)),
                RecordingService(worker_id),
            )
            manager = LeaseManager(store, worker_id, [service], Hooks(), LEASE_SECONDS)
            stack.push_async_callback(manager.stop, Shutdown([]))
            await run_cycle(manager)
            return manager, service

        yield create_worker


async def run_cycle(manager):
    await manager._run_cycle()
    await manager._releases.wait()


async def test_idle_leases_move_to_a_new_worker_after_the_rebalance_delay(create_worker, clock, monkeypatch):
    monkeypatch.setattr(lease_manager, "REBALANCE_DELAY_SECONDS", 100)
    first, first_service = await create_worker("first")
    first_service.busy_names = LEASE_NAMES[:2]
    second, second_service = await create_worker("second")
    await run_cycle(first)
    assert (len(first_service.epochs), second_service.epochs) == (4, {})
    clock.advance(101)
    await run_cycle(first)
    await run_cycle(second)
    assert first_service.epochs == {"queue:0": 1, "queue:1": 1}
    assert second_service.epochs == {"queue:2": 3, "queue:3": 3}
    assert second_service.imported_states == ["state of first"]


async def test_leases_of_a_stalled_worker_are_taken_when_it_expires_and_it_drops_them(create_worker, clock):
    first, first_service = await create_worker("first")
    second, second_service = await create_worker("second")
    clock.advance(LEASE_SECONDS + 1)
    await run_cycle(second)
    assert second_service.epochs == dict.fromkeys(LEASE_NAMES, 2)
    await run_cycle(first)
    assert first_service.epochs == {}


async def test_renewal_keeps_the_leases_past_their_first_expiry(create_worker, clock):
    first, _ = await create_worker("first")
    for _ in range(3):
        clock.advance(LEASE_SECONDS / 2)
        await run_cycle(first)
    _, second_service = await create_worker("second")
    assert second_service.epochs == {}


async def test_stopping_worker_keeps_its_leases_until_their_work_has_finished(create_worker):
    first, first_service = await create_worker("first")
    second, second_service = await create_worker("second")
    first_service.may_release.clear()
    stopping = asyncio.create_task(first.stop(Shutdown([])), eager_start=True)
    await run_cycle(second)
    assert second_service.epochs == {}
    first_service.may_release.set()
    await stopping
    await run_cycle(second)
    assert list(second_service.epochs) == LEASE_NAMES


async def test_heartbeat_survives_an_unexpected_exception(create_worker, clock, monkeypatch, caplog):
    manager, service = await create_worker("first")
    monkeypatch.setattr(tasks, "RESTART_DELAY_SECONDS", 0)
    monkeypatch.setattr(lease_manager, "CYCLE_SECONDS", 0.001)
    monkeypatch.setattr(lease_manager, "IDLE_CYCLE_SECONDS", 0.001)
    await manager.start()
    calls = []

    def fail_once():
        calls.append(clock.now())
        return "" if len(calls) > 1 else 1 / 0

    service.export_state = fail_once
    clock.advance(LEASE_SECONDS / 2)
    await wait_until(lambda: len(calls) > 1)
    assert [record.failed_task for record in caplog.records] == ["lease heartbeat"]
