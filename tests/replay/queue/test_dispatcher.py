"""The dispatcher on a real store, with a job function that only records and cancels its messages."""

import asyncio
from collections import defaultdict

import pytest

from sendledger import Broadcast, Messages
from sendledger.domain.outbound import events
from sendledger.projections.job_queue import compute_shard
from sendledger.replay.cluster.queue_monitor import QueueMonitor
from sendledger.replay.cluster.shard_assignment import ShardAssignment, get_lease_names
from sendledger.replay.queue import dispatcher as dispatcher_module
from sendledger.replay.queue import partitions
from sendledger.replay.queue.dispatcher import Dispatcher
from sendledger.store.changeset import Changeset, Lease
from tests.support.engines import create_qa
from tests.support.stores import open_event_store
from tests.support.wait import wait_until


class Harness:
    def __init__(self, store, database_url):
        self.store = store
        self.monitor = QueueMonitor(store, lambda queue: None)
        self.producer = Messages(database_url, {"qa": create_qa()})
        self.started, self.finished = [], []
        self.blockers = defaultdict(asyncio.Event)
        """By text. A job with such a text waits until its event is set."""

    def start(self, lease_count=1, held_indexes=(0,)):
        names = get_lease_names("send:qa", lease_count)
        self.dispatcher = Dispatcher(self.store, self.monitor, ShardAssignment("send:qa", names), self.run_job)
        self.dispatcher.add_shards([Lease(names[index], 1) for index in held_indexes])

    async def append(self, chat, text, **options):
        changeset = self.producer.draft(f"qa:{chat}", text, **options).create_changeset(self.store.runtime.now())
        await self.store.append(changeset)
        return changeset.after

    async def run_job(self, state, job):
        self.started.append(text := state.intent.body.text)
        if text in self.blockers:
            await self.blockers[text].wait()
        await self.store.append_or_reload(Changeset(state, [events.Cancelled(0.0, "test"), events.Acked(0.0)]))
        self.finished.append(text)

    async def wait_for_finished(self, count):
        await wait_until(lambda: len(self.finished) >= count)


@pytest.fixture(params=[False, True], ids=["few queues", "many queues"])
async def harness(sqlite_url, request):
    async with open_event_store(sqlite_url) as store:
        harness = Harness(store, sqlite_url)
        harness.monitor.is_selective = request.param
        resolver = asyncio.create_task(harness.monitor.resolve_gaps())
        yield harness
        resolver.cancel()
        await harness.dispatcher.stop(0)


async def test_partition_runs_one_job_at_a_time_and_delays_no_other(harness):
    harness.blockers["a1"].clear()
    harness.start()
    for chat, text in [("a", "a1"), ("a", "a2"), ("b", "b1")]:
        await harness.append(chat, text)
    await harness.wait_for_finished(1)
    assert (harness.started, harness.finished) == (["a1", "b1"], ["b1"])
    harness.blockers["a1"].set()
    await harness.wait_for_finished(3)
    assert harness.finished == ["b1", "a1", "a2"]


async def test_commit_of_another_process_is_delivered_before_a_later_local_one(harness):
    harness.start()
    await harness.append("a", "first")
    await harness.wait_for_finished(1)
    await harness.producer.enqueue("qa:a", "external")
    await harness.append("a", "local")
    await harness.wait_for_finished(3)
    assert harness.finished == ["first", "external", "local"]


async def test_backlog_larger_than_the_buffers_runs_once_in_order(harness, monkeypatch):
    monkeypatch.setattr(partitions, "BUFFER_BYTES", 0)
    monkeypatch.setattr(dispatcher_module, "SCAN_PAGE_SIZE", 7)
    texts = [str(index) for index in range(40)]
    await asyncio.gather(*(harness.append("a", text) for text in texts))
    harness.start()
    await harness.wait_for_finished(40)
    assert harness.started == texts


async def test_only_held_shards_are_delivered_until_more_are_added(harness):
    states = [await harness.append(f"chat{index}", f"text{index}") for index in range(10)]
    expected = {state.intent.body.text for state in states if compute_shard(state.target) % 2 == 0}
    assert 0 < len(expected) < 10
    harness.start(lease_count=2)
    await harness.wait_for_finished(len(expected))
    assert set(harness.started) == expected
    harness.dispatcher.add_shards([Lease("send:qa:1", 1)])
    await harness.wait_for_finished(10)
    assert len(harness.started) == 10


async def test_normal_job_passes_a_broadcast_at_its_partition_limit_but_not_its_own_chat(harness, monkeypatch):
    monkeypatch.setattr(dispatcher_module, "MAX_BROADCAST_PARTITIONS", 1)
    harness.blockers["bulk a"].clear()
    for chat in "abc":
        await harness.append(chat, f"bulk {chat}", relation=Broadcast())
    await harness.append("c", "normal c")
    harness.start()
    await harness.wait_for_finished(2)
    await wait_until(lambda: "bulk a" in harness.started)
    assert [text for text in harness.started if text != "bulk a"] == ["bulk c", "normal c"]
    harness.blockers["bulk a"].set()
    await harness.wait_for_finished(4)
    assert harness.started[3:] == ["bulk b"]


async def test_partition_for_an_unrecorded_job_opens_only_if_none_exists(harness):
    harness.blockers["a1"].clear()
    harness.start()
    assert harness.dispatcher.try_open_partition("b", 0) is None, "the first scan has not finished"
    await harness.append("a", "a1")
    partition = await wait_until(lambda: harness.started and harness.dispatcher.try_open_partition("b", 0))
    harness.dispatcher.partitions.start(partition)
    assert harness.dispatcher.try_open_partition("a", 0) is None


async def test_stop_ends_a_finalizer_that_is_enqueued_after_the_grace_period(harness):
    tasks = []

    async def end_message_on_cancellation(state, job):
        tasks.append(asyncio.current_task())
        job.is_uninterruptible = True
        try:
            await asyncio.Event().wait()
        finally:
            if state.status == "pending":
                await harness.store.append(Changeset(state, [events.Cancelled(0.0, "test")]))

    harness.run_job = end_message_on_cancellation
    harness.start()
    await harness.append("a", "a1")
    await wait_until(lambda: tasks)
    await harness.dispatcher.stop(0)
    assert [task.done() for task in tasks] == [True, True]
    # The fixture stops the current dispatcher.
    harness.run_job = lambda state, job: asyncio.sleep(0)
    harness.start()
