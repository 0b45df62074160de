"""Workers with more than `MAX_PERMANENT_QUEUES` queues, which lease only the active ones."""

import asyncio
from collections import Counter
from datetime import timedelta

import pytest

from sendledger import Messages
from sendledger.adapters.qa import QAPlatform
from sendledger.messages.client import get_engine
from sendledger.projections import job_queue
from sendledger.replay.cluster import lease_manager, queue_monitor
from sendledger.replay.restore import mark_restored
from sendledger.store import leases
from sendledger.store.sql import SqlSession
from sendledger.testkit.simulation import simulate
from tests.store.helpers import open_store
from tests.support.engines import BlockingAdapter, create_qa
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases

CHANNEL_COUNT = lease_manager.MAX_PERMANENT_QUEUES + 1


def create_worker(url, channel_count=CHANNEL_COUNT, lease=15, **channels):
    idle_channels = {f"idle{index}": create_qa() for index in range(channel_count)}
    return Messages(url, idle_channels | channels, lease=lease)


def count_leases_by_service(database):
    records = database.read(leases.read_leases)
    return Counter(":".join(name.split(":")[:2]) for name, record in records.items() if record.worker)


@pytest.fixture
def database(database_url):
    return open_store(database_url).database


@pytest.fixture
def short_idle_period(monkeypatch):
    for name in ("IDLE_RELEASE_SECONDS", "MAINTENANCE_INTERVAL_SECONDS", "CYCLE_SECONDS", "IDLE_CYCLE_SECONDS"):
        monkeypatch.setattr(lease_manager, name, 0.02)


async def test_only_a_queue_with_work_is_leased(database_url, database):
    async with create_worker(database_url, qa=create_qa()) as messages:
        assert database.read(leases.read_leases) == {}
        await messages.enqueue("idle0:ann", "later", send_at=timedelta(days=1))
        assert (await messages.send("qa:ann", "now")).status == "sent"
        assert count_leases_by_service(database) == {"send:qa": database.backend.shards}


@pytest.mark.usefixtures("short_idle_period")
async def test_idle_queue_is_released_and_claimed_again_for_a_scheduled_message(database_url, database, monkeypatch):
    monkeypatch.setattr(queue_monitor, "LOOKAHEAD_SECONDS", 0)
    async with create_worker(database_url, qa=(channel := create_qa())) as messages:
        await messages.send("qa:ann", "first")
        await wait_until(lambda: not count_leases_by_service(database))
        await messages.enqueue("qa:ann", "second", send_at=timedelta(seconds=0.3))
        await wait_until(lambda: channel.platform.texts() == ["first", "second"])


@pytest.mark.usefixtures("idle_clock", "short_idle_period")
async def test_rate_limit_carries_over_an_idle_release_to_another_worker(database_url, database):
    platform, interval = QAPlatform(), 1.0
    for text in ("first", "second"):
        async with create_worker(database_url, qa=create_qa(platform=platform, account_rate=1 / interval)) as messages:
            await messages.send("qa:ann", text)
            await wait_until(lambda: not count_leases_by_service(database))
    first, second = platform.shown()
    assert second.at - first.at > 0.9 * interval


@pytest.mark.parametrize("max_gap_events", [0, 10_000], ids=["long gap", "short gap"])
async def test_commit_of_another_process_activates_its_queue(database_url, monkeypatch, max_gap_events):
    monkeypatch.setattr(queue_monitor, "MAX_GAP_EVENTS", max_gap_events)
    monkeypatch.setattr(lease_manager, "MAINTENANCE_INTERVAL_SECONDS", 600)
    async with create_worker(database_url, lease=2400, qa=(channel := create_qa())):
        for text in ("claims", "scans"):
            await Messages(database_url, {"qa": create_qa()}).enqueue("qa:ann", text)
            await wait_until(lambda: text in channel.platform.texts())  # noqa: B023


async def test_commit_of_another_process_scans_no_other_queue(database_url, monkeypatch):
    scanned_queues, list_ready_jobs = [], job_queue.list_ready_jobs

    def record_scan(session, queue, *arguments):
        scanned_queues.append(queue)
        return list_ready_jobs(session, queue, *arguments)

    async with create_worker(database_url, qa=(channel := create_qa())) as messages:
        await messages.send("idle0:ann", "opens a dispatcher")
        await messages.until_idle()
        monkeypatch.setattr(job_queue, "list_ready_jobs", record_scan)
        await Messages(database_url, {"qa": create_qa()}).enqueue("qa:ann", "hi")
        await wait_until(channel.platform.texts)
    assert set(scanned_queues) == {"send:qa"}


async def test_start_runs_the_same_statements_for_any_number_of_idle_channels(database_url, monkeypatch):
    statements, run_text = set(), SqlSession.run_text
    counts = []

    def record_statement(session, sql, params=None):
        statements.add((sql, repr(params)))
        return run_text(session, sql, params)

    await create_worker(database_url).run(until_idle=True)
    monkeypatch.setattr(SqlSession, "run_text", record_statement)
    for channel_count in (CHANNEL_COUNT, 200):
        statements.clear()
        async with create_worker(database_url, channel_count):
            counts.append(len(statements))
    # Background tasks add a few statements at unpredictable times.
    assert counts[1] < counts[0] + 20


async def test_backlog_of_more_queues_than_one_claim_takes_is_sent(database_url, monkeypatch):
    monkeypatch.setattr(lease_manager, "MAX_CLAIMED_SERVICES", 5)
    messages = create_worker(database_url)
    await messages.enqueue_many([messages.draft(f"{name}:ann", "hi") for name in messages.channels])
    await messages.run(until_idle=True)
    assert await messages.state.counts() == {"sent": CHANNEL_COUNT}


async def test_workers_share_only_the_channels_that_both_have(postgres_url):
    database, platform = open_store(postgres_url).database, QAPlatform()
    shared = [create_qa(platform=platform) for _ in range(2)]
    async with (
        create_worker(postgres_url, qa=shared[0], own=create_qa()) as first,
        create_worker(postgres_url, qa=shared[1]),
    ):
        results = await asyncio.gather(
            *(first.send(f"{name}:{chat}", "hi") for name in ("qa", "own") for chat in range(20))
        )
        assert {result.status for result in results} == {"sent"}

        def list_lease_counts(queue):
            records = database.read(leases.read_leases)
            return [*Counter(record.worker for name, record in records.items() if name.startswith(queue)).values()]

        await wait_until(lambda: (list_lease_counts("send:qa"), list_lease_counts("send:own")) == ([24, 24], [48]))


async def test_worker_that_waits_for_a_call_while_it_stops_delays_no_idle_channel(postgres_url):
    blocking = BlockingAdapter("slow")
    first, second = create_worker(postgres_url, qa=blocking), create_worker(postgres_url)

    async def run_first():
        async with first:
            await first.enqueue("qa:ann", "slow")
            await blocking.blocked.wait()

    async with second:
        stopping = asyncio.create_task(run_first())
        await blocking.blocked.wait()
        results = await asyncio.gather(*(second.send(f"idle0:{chat}", "hi") for chat in range(20)))
        assert ({result.status for result in results}, stopping.done()) == ({"sent"}, False)
        blocking.proceed.set()
        await stopping


async def test_handler_replies_on_an_idle_send_queue_during_a_shutdown(database_url):
    messages, is_handling = create_worker(database_url, qa=(channel := create_qa())), asyncio.Event()

    @messages.on_message
    async def reply_during_shutdown(inbound):
        is_handling.set()
        await wait_until(lambda: "listen:qa" not in count_leases_by_service(open_store(database_url).database))
        await inbound.reply("bye")

    async with messages:
        channel.platform.say("ann", "hi")
        await is_handling.wait()
    assert channel.platform.texts() == ["bye"]


async def test_added_and_removed_channels_change_the_mode(database_url, database, monkeypatch, short_idle_period):
    monkeypatch.setattr(lease_manager, "MAX_PERMANENT_QUEUES", 1)
    async with Messages(database_url, {"qa": create_qa()}) as messages:
        await messages.add_channel("added", create_qa())
        assert (await messages.send("added:ann", "hi")).status == "sent"
        await wait_until(lambda: not count_leases_by_service(database))
        await messages.remove_channel("added")
        assert count_leases_by_service(database) == {"send:qa": database.backend.shards}
        assert (await messages.send("qa:ann", "hi")).status == "sent"


async def test_worker_without_a_lease_knows_of_a_restore(database_url):
    mark_restored(open_store(database_url))
    async with create_worker(database_url) as messages:
        assert get_engine(messages).sync_store.restored is not None


@pytest.mark.timeout(120)
def test_simulated_invariants_hold_with_leases_on_demand(monkeypatch):
    monkeypatch.setattr(lease_manager, "MAX_PERMANENT_QUEUES", 0)
    monkeypatch.setattr(lease_manager, "IDLE_RELEASE_SECONDS", 0.3)
    assert {seed: broken for seed in range(16) if (broken := simulate(seed).broken)} == {}
