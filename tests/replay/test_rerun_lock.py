"""Crashed handlers rerun concurrently, and only the one that crashes the process becomes a dead letter."""

import asyncio
from collections import Counter

import pytest

from sendledger.adapters.qa import QAPlatform
from sendledger.replay.inbound.rerun_lock import RerunGroup, RerunLock
from tests.messages.inbound.bots import Bot
from tests.support.idle_clock import IdleClock
from tests.support.processes import KILLED, kill_current_process, run_worker
from tests.support.wait import wait_until

CHAT_COUNT = 12


async def run_until_all_started(database_url, path, *, kills):
    """No handler returns before all have started."""
    barrier = asyncio.Barrier(CHAT_COUNT)

    async def wait_for_others(inbound):
        await barrier.wait()
        if kills:
            kill_current_process()

    async with Bot(database_url, wait_for_others, path=path) as bot:
        return await bot.wait_for_outcomes(CHAT_COUNT)


async def test_handlers_rerun_concurrently_after_two_crashes(database_url, tmp_path):
    platform = QAPlatform(path := tmp_path / "chats.jsonl")
    for index in range(CHAT_COUNT):
        platform.say(f"user{index}", "hi")
    for _ in range(2):
        assert await run_worker(run_until_all_started, database_url, path, kills=True) == KILLED
    assert await run_until_all_started(database_url, path, kills=False) == ["handled"] * CHAT_COUNT


async def run_with_poison(database_url, path, event_count, attempts):
    """Each healthy handler outlasts the poison one, so it is running at the crash if they start together."""
    IdleClock().install(pytest.MonkeyPatch())

    async def handle(inbound):
        await asyncio.sleep(0.1 if inbound.text == "poison" else 0.3)
        if inbound.text == "poison":
            kill_current_process()

    async with Bot(database_url, handle, path=path, handler_attempts=attempts) as bot:
        await bot.wait_until_finished(event_count)


@pytest.mark.parametrize(("attempts", "poison_count", "crash_count"), [(5, 1, 5), (1, 1, 2), (2, 2, 4)])
async def test_only_poison_events_become_dead_letters(database_url, tmp_path, attempts, poison_count, crash_count):
    platform = QAPlatform(path := tmp_path / "chats.jsonl")
    for index in range(6):
        platform.say(f"user{index}", "healthy")
        if index < poison_count:
            platform.say("ann", "poison")
    exit_codes = [
        await run_worker(run_with_poison, database_url, path, 6 + poison_count, attempts)
        for _ in range(crash_count + 1)
    ]
    assert exit_codes == [KILLED] * crash_count + [0]
    events = await Bot(database_url).list_events()
    assert Counter((event.envelope.incoming.body.text, event.status) for event in events) == {
        ("healthy", "handled"): 6,
        ("poison", "dead_letter"): poison_count,
    }


async def ask_after_crash(database_url, path, *, kills):
    barrier = asyncio.Barrier(2)

    async def handle(inbound):
        if kills:
            await barrier.wait()
            kill_current_process()
        await inbound.ask("Proceed?")

    async with Bot(database_url, handle, path=path, handler_attempts=2) as bot:
        await wait_until(lambda: len(bot.platform.shown()) == 2)


async def test_isolated_handler_that_waits_for_a_user_delays_no_other(database_url, tmp_path):
    platform = QAPlatform(path := tmp_path / "chats.jsonl")
    for user in ("ann", "bob"):
        platform.say(user, "hi")
    assert await run_worker(ask_after_crash, database_url, path, kills=True) == KILLED
    await ask_after_crash(database_url, path, kills=False)


async def test_least_suspected_group_runs_next_and_a_cancelled_waiter_is_skipped():
    lock, entered = RerunLock(), []

    async def enter(group):
        async with lock.hold(group):
            entered.append(group)

    suspect, cancelled, healthy = RerunGroup(2, "a"), RerunGroup(0, "b"), RerunGroup(1, 3)
    async with lock.hold(holder := RerunGroup(1, 0)):
        groups = (suspect, cancelled, healthy, holder, None)
        tasks = [asyncio.create_task(enter(group), eager_start=True) for group in groups]
        assert entered == [holder, None]
        tasks[1].cancel()
    await asyncio.wait(tasks)
    assert entered[2:] == [healthy, suspect]
