import asyncio
from contextlib import suppress

import pytest

from tests.messages.inbound.bots import fail, hang
from tests.support.engines import get_event_types
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases


@pytest.fixture
async def bot(start):
    """It does not poll, so only the test feeds it."""
    return await start(webhook_secret="hush-hush", ack="after_dispatch", allow_bots=True, bot_budget=1)


def open_context(bot, /, **fields):
    return bot.receive_context("qa", bot.platform.say("ann", "hi", **fields).raw)


async def test_steps_run_explicitly_and_duplicate_runs_none(bot):
    raw = bot.platform.say("ann", "hi").raw
    async with bot.receive_context("qa", raw) as context:
        assert await context.dedupe()
        assert (await context.resolve()).envelope.session == "qa:ann"
        assert await bot.list_events() == []
        assert (await context.record()).status == "received"
        await context.nack("not yet")
        assert await context.dispatch()
        await context.ack()
        await context.ack()
        await context.nack("too late")
        await context.commit()
    async with bot.receive_context("qa", raw) as again:
        assert not await again.dedupe()
        assert not await again.dispatch()
        await again.fail("not its to fail")
    assert await get_event_types(bot, context.id) == ["received", "nacked", "handler_started", "acked", "handled"]
    assert bot.platform.texts() == ["re: hi"]


async def test_commit_without_dispatch_skips_handlers(bot):
    async with open_context(bot) as context:
        await context.commit()
    assert (await bot.wait_for_outcomes(1), bot.received_texts) == (["handled"], [])


@pytest.mark.parametrize(("last_step", "failure_count"), [("record", 0), ("fail", 1), ("dispatch", 1)])
@pytest.mark.parametrize("raises", [False, True])
async def test_unfinished_event_goes_to_handlers_and_failure_counts_once(bot, last_step, failure_count, raises):
    with suppress(KeyError):
        async with open_context(bot) as context:
            await getattr(context, last_step)(*{"fail": ["no luck"], "dispatch": [fail]}.get(last_step, []))
            if raises:
                raise KeyError
    [event] = await bot.wait_until_finished(1)
    assert (event.counted_failures, bot.platform.texts()) == (max(failure_count, raises), ["re: hi"])


async def test_cancelled_context_counts_no_failure(bot):
    started = []

    async def handler(inbound):
        started.append(inbound)
        await hang(inbound)

    async def dispatch():
        async with open_context(bot) as context:
            await context.dispatch(handler)

    task = asyncio.create_task(dispatch())
    await wait_until(lambda: started)
    task.cancel()
    await asyncio.wait([task])
    [event] = await bot.wait_until_finished(1)
    assert (event.counted_failures, bot.platform.texts()) == (0, ["re: hi"])


async def test_bot_budget_applies_in_context(bot):
    for _ in range(2):
        async with open_context(bot, bot=True) as context:
            await context.dispatch()
    assert await bot.wait_for_outcomes(2) == ["handled", "bot_loop"]
