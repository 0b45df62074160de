import asyncio
from datetime import timedelta

import pytest

from sendledger import Broadcast, Messages
from sendledger.messages.injection import MessagesWithRuntime
from sendledger.replay.queue import dispatcher, partitions, scheduler
from tests.support.engines import (
    MULTIPART_TEXT,
    NO_RECONCILE,
    PARTS,
    SMALL_TEXT_LIMIT,
    BlockingAdapter,
    Clock,
    create_qa,
    create_rejection,
    get_event_types,
    list_calls,
)
from tests.support.wait import wait_for_event, wait_for_status, wait_until

pytestmark = pytest.mark.both_databases


async def test_concurrent_sends_keep_order_without_interleaving(start):
    channel = create_qa(latency=0.002, **SMALL_TEXT_LIMIT)
    messages = await start(channel)
    await asyncio.gather(*(messages.send("qa:ann", text) for text in ["one", MULTIPART_TEXT, "two", MULTIPART_TEXT]))
    assert channel.platform.texts() == ["one", *PARTS, "two", *PARTS]


async def test_blocked_send_delays_only_its_conversation(start):
    channel = BlockingAdapter("slow")
    messages = await start(channel)
    await messages.enqueue("qa:ann", "slow")
    await messages.enqueue("qa:ann", "behind")
    assert (await messages.send("qa:bob", "elsewhere")).status == "sent"
    assert channel.platform.texts() == ["elsewhere"]
    channel.proceed.set()
    await messages.until_idle()
    assert channel.platform.texts("ann") == ["slow", "behind"]


async def test_message_in_backoff_blocks_partition_until_cancelled(start):
    channel = create_qa(backoff=600, max_backoff=600)
    channel.platform.fail(create_rejection("transient"))
    messages = await start(channel)
    first, second = [await messages.enqueue("qa:ann", text) for text in ("first", "second")]
    await wait_for_event(messages, first.id, "retry_scheduled")
    await messages.send("qa:bob", "elsewhere")
    assert channel.platform.texts("ann") == []
    await messages.state.cancel(first.id)
    await wait_for_status(messages, second.id, "sent")
    assert channel.platform.texts("ann") == ["second"]


@pytest.mark.usefixtures("idle_clock")
async def test_message_in_reconciliation_blocks_partition(start):
    channel = create_qa(timeout=1)
    channel.platform.fail(create_rejection("conflict"))
    messages = await start(channel)
    await asyncio.gather(messages.send("qa:ann", "first"), messages.send("qa:ann", "second"))
    assert list_calls(channel, "reconcile")
    assert channel.platform.texts() == ["first", "second"]


@pytest.mark.parametrize(("kind", "status"), [("conflict", "unknown"), ("permission", "failed")])
async def test_held_or_failed_message_is_requeued_at_the_back(start, kind, status):
    channel = create_qa(**NO_RECONCILE)
    channel.platform.fail(create_rejection(kind))
    messages = await start(channel)
    first, second = await asyncio.gather(messages.send("qa:ann", "first"), messages.send("qa:ann", "second"))
    assert (first.status, second.status) == (status, "sent")
    await (messages.state.retry(first.id) if status == "failed" else messages.state.resolve(first.id, sent=False))
    await wait_for_status(messages, first.id, "sent")
    assert channel.platform.texts() == ["second", "first"]


@pytest.mark.parametrize("max_partitions", [1, 3, 100])
async def test_backlog_larger_than_buffers_drains_in_order(database_url, monkeypatch, max_partitions):
    for name, value in {
        "MAX_PARTITIONS": max_partitions,
        "BUFFER_BYTES": 8000,
        "SCAN_PAGE_SIZE": 7,
        "PAGE_SIZE": 8,
    }.items():
        monkeypatch.setattr(dispatcher if hasattr(dispatcher, name) else partitions, name, value)
    channel = create_qa()
    channel.platform.fail(create_rejection("transient"), times=3, skip=20)
    messages, committed_texts = Messages(database_url, {"qa": channel}), []
    other_producer = Messages(database_url, {"qa": create_qa()})
    messages.after_commit(lambda message, result: committed_texts.append(message.body.text))
    sends = [(str(index * index % 11), f"n{index}") for index in range(240)]
    drafts = [messages.draft(f"qa:{chat}", text) for chat, text in sends]
    await messages.enqueue_many(drafts[:120])
    async with messages:
        for offset in range(120, 240, 10):
            await (messages if offset % 30 else other_producer).enqueue_many(drafts[offset : offset + 10])
        await messages.until_idle()
    for chat in {chat for chat, _ in sends}:
        assert channel.platform.texts(chat) == [text for to, text in sends if to == chat]
    assert sorted(committed_texts) == sorted(text for _, text in sends)


async def test_scheduled_send_joins_partition_when_due(start):
    clock, channel = Clock(), BlockingAdapter("slow")
    messages = await start(channel, runtime=clock)
    scheduled = await messages.send("qa:ann", "scheduled", send_at=timedelta(hours=1))
    assert scheduled.status == "queued"
    assert (await messages.send("qa:ann", "at once")).status == "sent"
    for text in ("slow", "before it is due"):
        await messages.enqueue("qa:ann", text)
    await channel.blocked.wait()
    clock.advance(3601)
    await messages.enqueue("qa:ann", "after it is due")
    channel.proceed.set()
    await messages.until_idle()
    assert channel.platform.texts() == ["at once", "slow", "before it is due", "scheduled", "after it is due"]


async def test_scheduled_send_is_not_sent_early(start):
    channel = create_qa()
    messages = await start(channel)
    result = await messages.enqueue("qa:ann", "soon", send_at=timedelta(seconds=0.2))
    state = await wait_for_status(messages, result.id, "sent")
    assert channel.platform.shown()[0].at >= state.intent.send_at


async def test_sends_due_during_downtime_are_ordered_by_due_time(database_url, monkeypatch):
    monkeypatch.setattr(scheduler, "PAGE_SIZE", 2)
    clock, channel = Clock(), create_qa()
    messages = MessagesWithRuntime(database_url, {"qa": channel}, runtime=clock)
    for minute in (50, 25, 5, 15, 12, 14, 90):
        await messages.enqueue("qa:ann", f"at {minute}", send_at=timedelta(minutes=minute))
    for minute in range(0, 60, 20):
        await messages.enqueue("qa:ann", f"at {minute}")
        clock.advance(20 * 60)
    async with messages:
        await messages.until_idle()
    assert channel.platform.texts() == [f"at {minute}" for minute in (0, 5, 12, 14, 15, 20, 25, 40, 50)]


@pytest.mark.usefixtures("idle_clock")
async def test_context_that_sends_after_its_due_time_is_ordered_by_its_send(database_url):
    clock, channel = Clock(), create_qa()
    async with MessagesWithRuntime(database_url, {"qa": channel}, runtime=clock) as messages:
        await messages.enqueue("qa:ann", "due at 2", send_at=timedelta(seconds=2))
        async with messages.send_context("qa:ann", "sent at 3", send_at=timedelta(seconds=1)) as context:
            clock.advance(3)
            await context.send()
    assert channel.platform.texts() == ["due at 2", "sent at 3"]


async def test_broadcasts_have_lowest_priority(start):
    channel = BlockingAdapter("slow", concurrency=1)
    messages = await start(channel)
    await messages.enqueue("qa:first", "slow")
    await channel.blocked.wait()
    await messages.enqueue_many([messages.draft(f"qa:{index}", "news", relation=Broadcast()) for index in range(3)])
    await messages.enqueue("qa:ann", "answer")
    await messages.state.counts()
    channel.proceed.set()
    await messages.until_idle()
    assert channel.platform.texts() == ["slow", "answer", "news", "news", "news"]


async def test_new_worker_does_not_recover_live_workers_attempt(start):
    channel = BlockingAdapter("slow", posted=True, **NO_RECONCILE)
    owner = await start(channel)
    slow = await owner.enqueue("qa:ann", "slow")
    await channel.blocked.wait()
    other_channel = create_qa(platform=channel.platform, **NO_RECONCILE)
    assert (await (await start(other_channel)).send("qa:bob", "through the owner")).status == "sent"
    channel.proceed.set()
    await wait_for_status(owner, slow.id, "sent")
    assert "outcome_unknown" not in await get_event_types(owner, slow.id)
    assert channel.platform.texts("ann") == ["slow"]


async def test_worker_consumes_only_configured_channels(database_url, start):
    other_result = await Messages(database_url, {"other": create_qa()}).enqueue("other:ann", "other channel")
    channel = create_qa()
    messages = await start(channel)
    await messages.enqueue("qa:ann", "own channel")
    await messages.until_idle()
    assert await wait_until(channel.platform.texts) == ["own channel"]
    assert await get_event_types(messages, other_result.id) == ["intent_recorded"]
