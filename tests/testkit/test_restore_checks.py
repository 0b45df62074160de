"""The final checks allow for the data that a restore discarded, and for nothing else."""

import asyncio
from collections import Counter
from contextlib import closing

import pytest

from sendledger import Button
from sendledger.adapters.qa import QAPlatform
from sendledger.adapters.support.previews import PLACEHOLDER
from sendledger.testkit.simulation.backup import restore_backup_on_exit
from sendledger.testkit.simulation.environment import SimulationEnvironment
from sendledger.testkit.simulation.fake_platform import FakePlatform, extract_words
from sendledger.testkit.simulation.final_invariants import FinalChecker
from sendledger.testkit.simulation.operator import Operator
from sendledger.testkit.simulation.outbound_workload import create_text


@pytest.fixture
def env():
    with closing(SimulationEnvironment(0, min_timer_delay=0.1)) as env:
        yield env


def create_platform(env, **settings):
    return FakePlatform(env, "one", {"reconcile": False, "idempotency_window": 0, "on_unknown": "hold"} | settings)


def run_process(platform, work, handler=None):
    env = platform.env
    process = env.spawn("worker")
    messages = env.create_messages(process, {"one": platform.create_adapter()})
    if handler is not None:
        messages.on_message(handler)

    async def run():
        async with messages:
            await work(messages)

    task = process.create_task(run())
    env.scheduler.run(60, task.done)
    task.result()


def list_violated_invariants(platform):
    checker = FinalChecker(platform, platform.env.log, Counter(), is_clock_steady=True)
    return [invariant for invariant, _ in checker.iter_violations([])]


def test_platform_may_keep_lost_text_of_reused_key(env):
    platform = create_platform(env, idempotency_window=float("inf"))
    with restore_backup_on_exit(env):
        run_process(platform, lambda messages: messages.send("one:ada", "old text", key="m1"))
    run_process(platform, lambda messages: messages.send("one:ada", "m1new", key="m1"))

    assert platform.texts() == ["old text"]
    assert list_violated_invariants(platform) == []
    env.log.lost_events.clear()
    assert list_violated_invariants(platform) == ["P2"]


def test_lost_edit_may_be_repeated_on_resent_copy(env):
    platform = create_platform(env, on_unknown="resend")

    async def enqueue_with_edit(messages):
        await messages.send("one:ada", "m1old", key="m1", timeout=0)
        await messages.edit("m1", "m1new", timeout=0)

    platform.down_until = float("inf")
    run_process(platform, enqueue_with_edit)
    platform.down_until = 0
    with restore_backup_on_exit(env):
        run_process(platform, lambda messages: messages.until_idle())
    run_process(platform, lambda messages: messages.until_idle())

    assert platform.texts() == ["m1new", "m1new"]
    assert list_violated_invariants(platform) == []
    env.log.lost_events.clear()
    assert list_violated_invariants(platform) == ["P3"]


def test_platform_repeats_rejection_of_unit_that_was_split(env):
    platform = create_platform(env, idempotency_window=float("inf"))

    async def send(messages):
        await messages.send("one:ada", "m1p0", key="m1", buttons=[[Button("Yes", "yes")]])

    with restore_backup_on_exit(env):
        platform.scripted_faults = ["invalid_payload"]
        run_process(platform, send)
    platform.repeat_payload_rejections()
    run_process(platform, send)

    assert platform.texts() == ["m1p0", "Yes"]


def test_correction_may_appear_twice_if_its_edit_fails_only_before_restore(env):
    platform = create_platform(env, idempotency_window=float("inf"))
    edit_faults = ["permission", "ok"]

    async def handler(inbound):
        if inbound.attempt > 1:
            platform.scripted_faults = [edit_faults.pop(0)]
        await inbound.reply(f"m1r{inbound.attempt}")
        if inbound.attempt == 1:
            raise RuntimeError("the first attempt fails")

    async def record_event(messages):
        async with messages.receive_context("one", QAPlatform().say("ada", "hello").raw) as context:
            await context.record()

    run_process(platform, record_event)
    with restore_backup_on_exit(env):
        run_process(platform, lambda _: asyncio.sleep(10), handler)
    run_process(platform, lambda _: asyncio.sleep(10), handler)

    assert platform.texts() == ["m1r2", "m1r2"]
    assert list_violated_invariants(platform) == []
    env.log.lost_events.clear()
    assert list_violated_invariants(platform) == ["P6"]


def test_operator_names_placeholder_that_became_the_message(env):
    platform = create_platform(env)

    async def resolve_placeholder(messages):
        await messages.until_idle()
        [state] = env.log.outbound.values()
        await Operator(env, [platform]).resolve(state)
        await asyncio.sleep(5)

    platform.down_until = float("inf")
    run_process(platform, lambda messages: messages.enqueue("one:ada", "m1p0", anchored=True))
    with restore_backup_on_exit(env):
        platform.down_until, platform.scripted_faults = 0, ["lost_response"]
        run_process(platform, lambda messages: messages.until_idle())
    run_process(platform, resolve_placeholder)

    assert [state.status for state in env.log.outbound.values()] == ["sent"]
    assert platform.texts() == [PLACEHOLDER, "m1p0"]


def test_edit_of_held_message_fails_after_restore_and_can_be_retried(env):
    platform = create_platform(env)

    async def enqueue_with_edit(messages):
        await messages.send("one:ada", "m1old", key="m1", timeout=0)
        await messages.edit("m1", "m1new", key="m1e", timeout=0)

    async def resolve_and_retry(messages):
        await messages.state.resolve("m1", sent=True, platform_id=platform.shown()[0].id)
        await messages.state.retry("m1e")
        await messages.until_idle()

    platform.down_until = float("inf")
    run_process(platform, enqueue_with_edit)
    platform.down_until = 0
    with restore_backup_on_exit(env):
        run_process(platform, lambda messages: messages.until_idle())
    run_process(platform, lambda messages: messages.until_idle())
    assert [state.status for state in env.log.outbound.values()] == ["unknown_after_send", "failed"]
    assert list_violated_invariants(platform) == []
    env.log.lost_events.clear()
    assert list_violated_invariants(platform) == ["P2"]

    run_process(platform, resolve_and_retry)
    assert [state.status for state in env.log.outbound.values()] == ["sent", "sent"]
    assert platform.texts() == ["m1new"]


def test_resent_final_is_not_deduplicated_with_lost_batch(env):
    platform = create_platform(env, idempotency_window=float("inf"), text_limit=48)
    text = create_text("m1", 3)

    async def send_with_preview(messages):
        async with messages.send_context("one:ada", text, key="m1") as context:
            platform.scripted_faults = ["transient"]
            await context.preview_update("starting")
            await asyncio.sleep(1)
            await context.preview_update("working")
            await asyncio.sleep(1)
            await context.send()

    async def resend(messages):
        await messages.until_idle()
        await messages.state.resolve("m1", sent=False)
        await messages.until_idle()

    process = env.spawn("worker")
    messages = env.create_messages(process, {"one": platform.create_adapter()})

    async def run():
        async with messages:
            await send_with_preview(messages)

    process.create_task(run())
    env.scheduler.run(60, lambda: any(env.log.list_events(id, "preview_failed") for id in env.log.outbound))
    with restore_backup_on_exit(env):
        env.scheduler.run(10)
    post_count = len(platform.texts())
    run_process(platform, resend)

    assert extract_words(" ".join(platform.texts()[post_count:])) == extract_words(text)
