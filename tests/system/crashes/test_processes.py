"""Several processes on one ledger, some of which are suspended or killed."""

import asyncio
import os
import signal

import pytest

from sendledger import Messages
from sendledger.adapters.qa import QA
from sendledger.messages.injection import MessagesWithRuntime
from sendledger.replay import deferred_projections
from tests.support.engines import (
    MULTIPART_TEXT,
    NO_RECONCILE,
    PARTS,
    SMALL_TEXT_LIMIT,
    Clock,
    create_qa,
    create_rejection,
    get_event_types,
    list_calls,
)
from tests.support.processes import KILLED, Worker, kill_current_process, run_worker
from tests.support.wait import wait_for_event, wait_for_status

pytestmark = pytest.mark.both_databases


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chats.jsonl"


async def send_many(database_url, path, name):
    async with Messages(database_url, {"qa": create_qa(path, latency=0.001)}) as messages:
        sends = [messages.send(f"qa:{index % 2}", f"{name} {index}", key=f"{name} {index}") for index in range(20)]
        for offset in range(0, 20, 4):
            assert {result.status for result in await asyncio.gather(*sends[offset : offset + 4])} == {"sent"}


async def test_two_processes_preserve_acceptance_order(database_url, path):
    assert await asyncio.gather(*(run_worker(send_many, database_url, path, name) for name in "ab")) == [0, 0]
    for chat in "01":
        accepted_keys = [summary.key for summary in await Messages(database_url).state.list(to=f"qa:{chat}")]
        assert len(accepted_keys) == 20
        assert create_qa(path).platform.texts(chat) == accepted_keys


class FreezingAdapter(QA):
    async def send(self, call):
        receipt = await super().send(call)
        if call.unit.index == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        return receipt


async def freeze_after_posting(database_url, path):
    # Lease renewals and the deferred projections are due well after the freeze, so it never stops a transaction.
    deferred_projections.INTERVAL_SECONDS = 600
    channel = FreezingAdapter(path, **NO_RECONCILE, **SMALL_TEXT_LIMIT)
    async with Messages(database_url, {"qa": channel}, lease=600) as messages:
        # After SIGCONT, `send` may see that the message is held before this worker records its receipt.
        assert (await messages.send("qa:ann", MULTIPART_TEXT, key="late")).status in ("sent", "unknown")
        await wait_for_status(messages, "late", "sent")


async def take_over_from_frozen(worker, database_url, path):
    await worker.wait_until_stopped()
    channel = create_qa(path, **NO_RECONCILE, **SMALL_TEXT_LIMIT)
    return MessagesWithRuntime(database_url, {"qa": channel}, runtime=Clock(offset_seconds=700)), channel


async def test_late_receipt_from_frozen_worker_resolves_held_unit(database_url, path):
    with Worker(freeze_after_posting, database_url, path) as frozen:
        messages, channel = await take_over_from_frozen(frozen, database_url, path)
        async with messages:
            await wait_for_event(messages, "late", "held")
            frozen.signal(signal.SIGCONT)
            state = await wait_for_status(messages, "late", "sent")
            assert await frozen.wait_for_exit() == 0
    assert "late_receipt_recorded" in await get_event_types(messages, "late")
    assert channel.platform.texts() == PARTS
    assert state.receipt.platform_ids == ("1", "2", "3")
    assert len(list_calls(channel)) == 2, "the worker that lost its lease started another unit"


async def test_late_receipt_after_resend_is_recorded_as_duplicate(database_url, path):
    with Worker(freeze_after_posting, database_url, path) as frozen:
        messages, channel = await take_over_from_frozen(frozen, database_url, path)
        async with messages:
            await wait_for_event(messages, "late", "held")
            await messages.state.resolve("late", sent=False)
            await wait_for_status(messages, "late", "sent")
            frozen.signal(signal.SIGCONT)
            duplicate = await wait_for_event(messages, "late", "duplicate_recorded")
    assert channel.platform.texts() == [PARTS[0], *PARTS]
    assert [part.platform_id for part in duplicate.parts] == ["1"]


async def crash_in_send_context(database_url, path, steps):
    messages = Messages(database_url, {"qa": create_qa(path, **SMALL_TEXT_LIMIT)})
    async with messages, messages.send_context("qa:ann", MULTIPART_TEXT, key="reserved") as context:
        for step in steps:
            await getattr(context, step)()
        kill_current_process()


@pytest.mark.parametrize("steps", [[], ["render"], ["render", "send"]], ids=["opened", "rendered", "sent"])
async def test_send_context_of_crashed_process_is_finished_by_next_worker(database_url, path, steps):
    assert await run_worker(crash_in_send_context, database_url, path, steps) == KILLED
    channel = create_qa(path, **SMALL_TEXT_LIMIT)
    messages = Messages(database_url, {"qa": channel})
    await messages.run(until_idle=True)
    assert (await messages.state.get("reserved")).status == "sent"
    assert channel.platform.texts() == PARTS


async def enqueue_and_send_marker(database_url, path, text):
    async with Messages(database_url, {"qa": create_qa(path, chat_rate=0.001)}) as messages:
        await messages.enqueue("qa:ann", text)
        await messages.send(f"qa:marker-{text}", "marker")


async def test_chat_rate_limit_persists_across_processes(database_url, path):
    for text in "abc":
        assert await run_worker(enqueue_and_send_marker, database_url, path, text) == 0
    platform = create_qa(path).platform
    assert (platform.texts("ann"), platform.texts().count("marker")) == (["a"], 3)


async def crash_during_cooldown(database_url):
    channel = create_qa()
    channel.platform.fail(create_rejection("rate_limit", retry_after=1.0))
    async with Messages(database_url, {"qa": channel}) as messages:
        await wait_for_event(messages, (await messages.enqueue("qa:ann", "rejected")).id, "retry_scheduled")
        kill_current_process()


async def test_cooldown_survives_a_crash(database_url):
    assert await run_worker(crash_during_cooldown, database_url) == KILLED
    channel = create_qa()
    async with Messages(database_url, {"qa": channel}) as messages:
        await messages.send("qa:bob", "another chat")
        cooldown = (await messages.state.channel("qa")).cooldown
    assert channel.platform.shown("bob")[0].at >= cooldown.at + 0.99
