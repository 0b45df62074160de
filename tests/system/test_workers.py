"""Several workers on one PostgreSQL ledger."""

import asyncio
import fcntl
import os
import signal
import time
from collections import Counter
from contextlib import AsyncExitStack, ExitStack
from datetime import timedelta

import pytest

from sendledger import Messages
from sendledger.adapters.qa import QAPlatform
from sendledger.store import leases
from sendledger.store.backends.postgres.liveness import RECONNECT_GRACE_SECONDS
from sendledger.store.sql import SHARDS
from tests.messages.inbound.bots import Bot
from tests.store.helpers import open_store, run_sql
from tests.support.engines import IDEMPOTENT, BlockingAdapter, create_qa, list_calls
from tests.support.postgres import start_dedicated_server
from tests.support.processes import Worker
from tests.support.wait import wait_until


def count_leases_by_worker(database, queue="send:qa"):
    records = database.read(leases.read_leases)
    return Counter(record.worker for name, record in records.items() if name.startswith(queue) and record.worker)


async def wait_for_balance(database, count, queue="send:qa", without=()):
    """Wait until `count` workers, none of them in `without`, own equal numbers of shards. Return their ids."""

    def get_workers_if_balanced():
        counts = count_leases_by_worker(database, queue)
        return list(counts.values()) == [SHARDS // count] * count and counts.keys().isdisjoint(without) and set(counts)

    return await wait_until(get_workers_if_balanced)


@pytest.fixture
def database(postgres_url):
    return open_store(postgres_url).database


@pytest.fixture
async def start(postgres_url):
    async with AsyncExitStack() as stack:
        yield lambda channel: stack.enter_async_context(Messages(postgres_url, {"qa": channel}))


async def run_worker(url, path, lease):
    await Messages(url, {"qa": create_qa(path, latency=0.02, concurrency=20, **IDEMPOTENT)}, lease=lease).run()


async def test_each_chat_and_its_topics_have_one_owner(start, database):
    platform = QAPlatform()
    engines = await asyncio.gather(*(start(create_qa(platform=platform)) for _ in range(3)))
    await wait_for_balance(database, 3)
    chats = [f"#room{number}" for number in range(30)]
    for topic in ("", "/a", "/b"):
        await engines[0].enqueue_many([engines[0].draft(f"qa:{chat}{topic}", "now") for chat in chats])
    await asyncio.gather(*(engines[1].enqueue(f"qa:{chat}", "due", send_at=timedelta(seconds=0.2)) for chat in chats))
    await wait_until(lambda: len(platform.shown()) == 4 * len(chats))
    owners = {chat: set() for chat in chats}
    for summary in await engines[2].state.list(limit=1000):
        state = await engines[2].state.get(summary.id)
        owners[state.target.id].add(state.attempt.worker)
    assert {len(workers) for workers in owners.values()} == {1}
    assert len(set.union(*owners.values())) == 3


async def test_worker_without_the_channel_owns_no_shard(start, postgres_url, database):
    async with Messages(postgres_url, {"other": create_qa()}):
        await start(create_qa())
        assert list(count_leases_by_worker(database).values()) == [SHARDS]


async def test_unsharded_adapter_runs_on_one_worker(start, database):
    channels = [create_qa(), create_qa()]
    for channel in channels:
        channel.spreads = False
        messages = await start(channel)
    await asyncio.gather(*(messages.send(f"qa:{number}", "hi") for number in range(20)))
    assert ([len(list_calls(channel)) for channel in channels], list(count_leases_by_worker(database).values())) == (
        [20, 0],
        [1],
    )


async def test_rebalancing_under_load_causes_no_unknown_outcome(start, postgres_url, database):
    platform = QAPlatform(latency=0.02)
    first = await start(create_qa(platform=platform, reconcile=False, concurrency=10))
    chats, texts, stop_producer = range(40), [], asyncio.Event()

    async def maintain_backlog():
        while not stop_producer.is_set():
            texts.extend(batch := [str(len(texts) + index) for index in range(10)])
            await first.enqueue_many([first.draft(f"qa:{chat}", text) for text in batch for chat in chats])
            await wait_until(lambda: stop_producer.is_set() or len(platform.shown()) >= (len(texts) - 10) * len(chats))

    producer = asyncio.create_task(maintain_backlog())
    await wait_until(platform.shown)
    async with Messages(postgres_url, {"qa": create_qa(platform=platform, reconcile=False, concurrency=10)}):
        await wait_for_balance(database, 2)
        assert len(platform.shown()) < len(texts) * len(chats)
    stop_producer.set()
    await producer
    await first.until_idle()
    assert all(platform.texts(str(chat)) == texts for chat in chats)
    assert await first.state.counts() == {"sent": len(texts) * len(chats)}


async def test_shard_with_a_call_in_flight_is_not_rebalanced(start, database):
    first = await start(blocking := BlockingAdapter("slow", reconcile=False))
    sending = asyncio.create_task(first.send("qa:ann", "slow"))
    await blocking.blocked.wait()
    await start(create_qa(platform=blocking.platform))
    await wait_for_balance(database, 2)
    blocking.proceed.set()
    assert (await sending).status == "sent"


async def test_account_rate_limit_applies_across_workers(start, database):
    platform, rate, count = QAPlatform(), 60, 90
    engines = [await start(create_qa(platform=platform, account_rate=rate)) for _ in range(3)]
    await wait_for_balance(database, 3)
    started_at = time.time()
    await asyncio.gather(*(engines[0].send(f"qa:{number}", "hi") for number in range(count)))
    # Each worker's first call is not delayed.
    assert all(post.at - started_at >= (index - len(engines)) / rate for index, post in enumerate(platform.shown(), 1))
    assert len(platform.shown()) == count


async def test_one_worker_polls_and_all_handle(postgres_url, database):
    async with Bot(postgres_url) as first, Bot(postgres_url, platform=first.platform) as second:
        await wait_for_balance(database, 2, "receive:qa")
        for number in range(20):
            first.platform.say(f"user{number}", "hi")
        await first.wait_until_finished(20)
        assert len(first.received_texts) + len(second.received_texts) == 20
        assert first.received_texts
        assert second.received_texts
        assert list(count_leases_by_worker(database, "listen:qa").values()) == [1]


async def test_killed_workers_shards_fail_over_before_its_lease_expires(start, postgres_url, database, tmp_path):
    with Worker(run_worker, postgres_url, tmp_path / "chats", 600) as worker:
        killed_workers = await wait_for_balance(database, 1)
        await start(create_qa())
        await wait_for_balance(database, 2)
        worker.signal(signal.SIGKILL)
        await wait_for_balance(database, 1, without=killed_workers)


async def freeze_with_write_lock(url):
    def freeze(session):
        session.run_text("SELECT 1")
        os.kill(os.getpid(), signal.SIGSTOP)

    store = open_store(url)
    store.database.backend.set_idle_transaction_timeout(3)
    store.database.close()
    store.database.write(freeze)


async def test_worker_frozen_with_the_write_lock_is_disconnected(postgres_url, database):
    def is_frozen():
        query = "SELECT 1 FROM pg_stat_activity WHERE state = 'idle in transaction' AND application_name = %(name)s"
        return database.read(lambda session: session.run_text(query, {"name": session.backend.schema}))

    with Worker(freeze_with_write_lock, postgres_url) as worker:
        await worker.wait_until_stopped()
        await wait_until(is_frozen)
        assert (await Messages(postgres_url, {"qa": create_qa()}).enqueue("qa:ann", "hi")).status == "queued"
        assert not is_frozen()


async def test_server_restart_changes_no_lease(postgres_installed):
    with start_dedicated_server(fsync=False) as server:
        database, platform = open_store(server.url).database, QAPlatform()
        first, second = (Messages(server.url, {"qa": create_qa(platform=platform)}, lease=12) for _ in range(2))
        async with first, second:
            await wait_for_balance(database, 2)
            before = {name: record[:2] for name, record in database.read(leases.read_leases).items()}
            await asyncio.to_thread(lambda: (server.crash(), server.start()))
            assert (await first.send("qa:ann", "hi")).status == "sent"
            # Both workers renew after the period in which a missing liveness lock is ignored.
            expires_at = time.time() + RECONNECT_GRACE_SECONDS + 12
            await wait_until(
                lambda: run_sql(server.url, "SELECT min(expires_at) FROM sendledger_workers")[0][0] > expires_at
            )
            assert {name: record[:2] for name, record in database.read(leases.read_leases).items()} == before


async def test_kills_freeze_and_server_crash_cause_no_duplicate_or_reordering(postgres_installed, tmp_path):
    path, chats, batch_count, batch_size, lease = tmp_path / "chats.jsonl", [str(chat) for chat in range(100)], 5, 10, 3
    platform = QAPlatform(path)
    with start_dedicated_server() as server, ExitStack() as stack:
        messages, database = Messages(server.url, {"qa": create_qa()}), open_store(server.url).database
        workers = [stack.enter_context(Worker(run_worker, server.url, path, lease)) for _ in range(3)]
        numbers = iter(range(batch_count * batch_size))

        async def start_batch():
            await wait_for_balance(database, 3)
            before, texts = len(platform.shown()), [str(next(numbers)) for _ in range(batch_size)]
            await messages.enqueue_many([messages.draft(f"qa:{chat}", text) for text in texts for chat in chats])
            await wait_until(lambda: len(platform.shown()) > before + 100)
            return lambda: len(platform.shown()) >= before + batch_size * len(chats)

        for index in range(3):
            is_delivered = await start_batch()
            workers[index].signal(signal.SIGKILL)
            await wait_until(is_delivered)
            workers[index] = stack.enter_context(Worker(run_worker, server.url, path, lease))

        is_delivered = await start_batch()
        with path.open("rb") as file:
            # The QA platform locks this file, so the worker must not be frozen while it holds that lock.
            fcntl.flock(file, fcntl.LOCK_EX)
            workers[0].signal(signal.SIGSTOP)
            await workers[0].wait_until_stopped()
        await wait_for_balance(database, 2)
        await wait_until(is_delivered)
        workers[0].signal(signal.SIGCONT)

        is_delivered = await start_batch()
        server.crash()
        server.start()
        await wait_until(is_delivered)
        await wait_for_balance(database, 3)

        async def are_all_sent():
            return await messages.state.counts() == {"sent": 5000}

        await wait_until(are_all_sent)
        for worker in workers:
            worker.signal(signal.SIGTERM)
        assert [await worker.wait_for_exit() for worker in workers] == [0, 0, 0]
    assert all(platform.texts(chat) == [str(number) for number in range(batch_count * batch_size)] for chat in chats)
