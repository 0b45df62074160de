"""Steps and questions on real time and threads, with each database."""

import threading

import pytest

from sendledger import NOT_RUN, MessageErased
from sendledger.domain.ids import derive_id
from sendledger.domain.inbound import events as e
from sendledger.domain.inbound.incoming import Incoming
from sendledger.domain.inbound.state import InboundEnvelope, Received
from sendledger.domain.message import Sender
from sendledger.domain.target import Target
from sendledger.store.changeset import Changeset
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases


async def test_a_turn_continues_after_a_restart_with_its_steps_and_a_typed_answer(create_bot, start):
    calls = []

    async def call(name):
        calls.append(name)
        return len(calls)

    async def handler(inbound):
        amount = await inbound.run_step("amount", call, "model", idempotent=True)
        if await inbound.ask(f"Refund {amount}?", to="qa:kim"):
            await inbound.run_step("refund", call, "refund", idempotent=False)
            await inbound.reply(f"Refunded {amount}")

    async def is_waiting():
        return [event.status for event in await first.list_events()] == ["waiting"]

    async with create_bot(handler) as first:
        first.platform.say("ada", "broken")
        await wait_until(is_waiting)
    second = await start(handler, platform=first.platform)
    second.platform.say("kim", "yes")
    await second.wait_for_posts(1, "ada")
    assert (calls, second.platform.texts()) == (["model", "refund"], ["Refund 1?", "Refunded 1"])


async def test_a_question_times_out(start):
    async def handler(inbound):
        await inbound.reply(f"Timed out: {(await inbound.ask_text('Why?', timeout=1)).timed_out}")

    bot = await start(handler)
    bot.platform.say("ada", "hello")
    await wait_until(lambda: "Timed out: True" in bot.platform.texts())


async def test_a_thread_that_outlasts_its_timeout_is_not_started_again(start):
    release, calls = threading.Event(), []

    def refund():
        calls.append(1)
        release.wait(20)

    async def handler(inbound):
        await inbound.run_step("refund", refund, idempotent=False, timeout=1, reconcile=lambda: NOT_RUN)

    bot = await start(handler)
    bot.platform.say("ada", "hello")
    try:
        [event] = await bot.wait_until_finished(1)
    finally:
        release.set()
    assert (event.held_step, calls) == ("refund", [1])


async def test_a_step_of_an_erased_event_raises_and_stores_no_result(start, caplog):
    errors = []

    async def handler(inbound):
        async def erase():
            await bot.state.erase(inbound.address)
            return "personal data"

        try:
            await inbound.run_step("lookup", erase, idempotent=False)
        except MessageErased as error:
            errors.append(error)

    bot = await start(handler)
    bot.platform.say("ada", "hello")
    await wait_until(lambda: errors)
    assert not [record for record in caplog.records if hasattr(record, "failed_task")]


@pytest.mark.parametrize("is_answered", [False, True])
async def test_a_question_that_format_1_recorded_keeps_its_code_and_its_answer(start, is_answered):
    async def handler(inbound):
        await inbound.reply(f"Result: {await inbound.ask('Refund?')}")

    bot, id = await start(handler), derive_id("event")
    code, now = derive_id(id, "1", "ada", ascii(("Refund?", ("Yes", "No"))))[:6], bot._engine.runtime.now()
    incoming = Incoming("1", "message", Target("direct", "ada"), Sender("ada"))
    changeset = Changeset.create_stream(id, Received(now, InboundEnvelope("qa", "bot", "ada", "qa:ada", incoming)))
    changeset.add(e.Acked(now, "after_record"), e.HandlerStarted(now, 1, "worker"), e.Asked(now, code, "ada", now + 60))
    await bot._engine.store.append(
        changeset.add(e.Answered(now, code, True, "2") if is_answered else e.HandedOver(now))
    )
    if not is_answered:
        [question] = await bot.wait_for_posts(1)
        assert bot.platform.press(question, "Yes").value == f"yes {code}"
    await wait_until(lambda: "Result: True" in bot.platform.texts())
    assert len(bot.platform.texts()) == 1 + (not is_answered)
