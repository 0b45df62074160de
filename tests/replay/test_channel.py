"""The circuit breaker, rate limits, cooldowns and shutdown of a channel."""

import asyncio
import time
from collections import Counter

import pytest

from sendledger import Messages
from sendledger.replay.queue.partitions import PartitionPool
from tests.support.engines import (
    MULTIPART_TEXT,
    NO_RECONCILE,
    PARTS,
    SMALL_TEXT_LIMIT,
    BlockingAdapter,
    create_qa,
    create_rejection,
    get_event_types,
    list_calls,
)
from tests.support.wait import wait_for_event, wait_for_status, wait_until

pytestmark = pytest.mark.both_databases

OUTAGE = create_rejection("transient", outage=True)
ALWAYS = float("inf")


def enqueue_to_chats(messages, count):
    return messages.enqueue_many([messages.draft(f"qa:{chat}", "hello") for chat in range(count)])


async def test_outage_allows_only_probes_until_it_ends(start):
    channel = create_qa(**NO_RECONCILE)
    channel.platform.lose_answer()
    channel.platform.fail(OUTAGE, method="probe", times=ALWAYS)
    messages = await start(channel)
    await messages.send("qa:ann", "response lost")
    await enqueue_to_chats(messages, 20)
    probe_count = len(list_calls(channel, "probe"))
    await wait_until(lambda: len(list_calls(channel, "probe")) > probe_count + 3)
    assert (list_calls(channel), (await messages.state.channel("qa")).pause.reason) == (["ann"], "outage")
    channel.platform.clear_faults()
    await messages.until_idle()
    assert await messages.state.counts() == {"sent": 20, "unknown_after_send": 1}
    assert (await messages.state.channel("qa")).pause is None


@pytest.mark.parametrize("prepares", [False, True], ids=["plain", "with prepare step"])
@pytest.mark.usefixtures("idle_clock")
async def test_half_open_circuit_sends_one_at_a_time_until_success(start, prepares):
    channel = create_qa(prepares=prepares, latency=0.005, **NO_RECONCILE)
    channel.platform.lose_answer(times=4)
    channel.platform.fail(OUTAGE, method="probe", times=3)
    messages = await start(channel)
    await messages.send("qa:ann", "response lost")
    await enqueue_to_chats(messages, 10)
    await messages.until_idle()
    methods = "".join(method[0] for method, _ in channel.platform.calls if method != "prepare")
    assert methods == "sppp" + "ps" * 4 + "s" * 6


async def test_cancelled_half_open_send_releases_its_permit(start):
    channel = BlockingAdapter("abandoned", **NO_RECONCILE)
    channel.platform.lose_answer()
    messages = await start(channel)
    await messages.send("qa:ann", "response lost")
    trial_task = asyncio.create_task(messages.send("qa:ann", "abandoned", durability="disabled"))
    await channel.blocked.wait()
    trial_task.cancel()
    assert (await messages.send("qa:bob", "next")).status == "sent"


@pytest.mark.parametrize("limit", [{"concurrency": 1}, {"account_rate": 0.001}], ids=["slot", "rate"])
async def test_attempt_is_recorded_only_after_admission(start, limit):
    channel = BlockingAdapter("hello", **limit)
    messages = await start(channel)
    await enqueue_to_chats(messages, 5)
    await channel.blocked.wait()
    assert await messages.state.counts() == {"sending": 1, "pending": 4}
    channel.proceed.set()


async def test_chat_rate_limit_delays_only_that_chat(start):
    channel = create_qa(chat_rate=0.001)
    messages = await start(channel)
    await messages.send("qa:ann", "first")
    await messages.enqueue("qa:ann/thread", "too soon")
    await messages.send("qa:bob", "elsewhere")
    assert channel.platform.texts() == ["first", "elsewhere"]


async def test_account_rate_limit_applies_across_chats(start):
    channel = create_qa(account_rate=50)
    messages = await start(channel)
    started_at = time.time()
    await enqueue_to_chats(messages, 10)
    await messages.until_idle()
    assert [post.at - started_at >= index / 50 for index, post in enumerate(channel.platform.shown())] == [True] * 10


async def test_rate_limiting_can_be_disabled(start):
    messages = await start(create_qa(account_rate=0.001, chat_rate=0.001, rate_limit=False))
    assert [(await messages.send("qa:ann", text)).status for text in "ab"] == ["sent", "sent"]


async def test_account_cooldown_applies_to_sends_and_edits_in_every_chat(start):
    channel = create_qa()
    messages = await start(channel)
    earlier = await messages.send("qa:bob", "old")
    channel.platform.fail(create_rejection("rate_limit", retry_after=0.4))
    started_at = time.time()
    await wait_for_event(messages, (await messages.enqueue("qa:ann", "rejected")).id, "retry_scheduled")
    results = await asyncio.gather(messages.edit(earlier, "new"), messages.send("qa:cy", "hello"))
    assert min(result.receipt.sent_at for result in results) >= started_at + 0.4


async def test_chat_cooldown_does_not_delay_other_chats(start):
    channel = create_qa()
    channel.platform.fail(create_rejection("rate_limit", retry_after=600, is_chat_scoped=True))
    messages = await start(channel)
    await wait_for_event(messages, (await messages.enqueue("qa:ann", "rejected")).id, "retry_scheduled")
    await messages.enqueue("qa:ann/thread", "the same chat")
    await messages.send("qa:bob", "elsewhere")
    assert list_calls(channel) == ["ann", "bob"]


async def test_chat_cooldown_transfers_to_next_worker(database_url, start):
    channel = create_qa()
    channel.platform.fail(create_rejection("rate_limit", retry_after=600, is_chat_scoped=True))
    async with Messages(database_url, {"qa": channel}) as first:
        await wait_for_event(first, (await first.enqueue("qa:ann", "rejected")).id, "retry_scheduled")
    messages = await start(channel)
    await messages.enqueue("qa:ann/thread", "the same chat")
    await messages.send("qa:bob", "elsewhere")
    assert list_calls(channel) == ["ann", "bob"]


async def test_shutdown_finishes_only_the_call_in_flight_and_returns_queued(database_url, start, monkeypatch):
    channel = BlockingAdapter(PARTS[0], **NO_RECONCILE, **SMALL_TEXT_LIMIT)
    drain = PartitionPool.drain

    async def drain_and_unblock(pool, *arguments):
        # The callback runs after `drain` has marked every partition as stopping.
        asyncio.get_running_loop().call_soon(channel.proceed.set)
        await drain(pool, *arguments)

    async with Messages(database_url, {"qa": channel}) as messages:
        send_task = asyncio.create_task(messages.send("qa:ann", MULTIPART_TEXT))
        await channel.blocked.wait()
        await messages.enqueue("qa:ann", "behind")
        monkeypatch.setattr(PartitionPool, "drain", drain_and_unblock)
    result = await send_task
    assert (result.status, result.receipt.platform_ids, channel.platform.texts()) == ("queued", ("1",), PARTS[:1])
    await (await start(channel)).until_idle()
    assert channel.platform.texts() == [*PARTS, "behind"]
    assert Counter(await get_event_types(messages, result.id))["attempt_started"] == 3


async def test_standby_worker_takes_over_when_owner_stops(database_url, start):
    channel = create_qa()
    async with Messages(database_url, {"qa": create_qa()}):
        successor = await start(channel)
    await wait_for_status(successor, (await successor.enqueue("qa:ann", "hello")).id, "sent")
    assert channel.platform.texts() == ["hello"]


async def test_prepare_and_send_count_once_against_rate_limit(start):
    messages = await start(create_qa(prepares=True, account_rate=0.001))
    assert (await messages.send("qa:ann", "hello")).status == "sent"
