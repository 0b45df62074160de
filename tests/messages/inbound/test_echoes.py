import asyncio

import pytest

from sendledger.adapters import gateway_failure
from tests.messages.inbound.bots import NOTICE, Bot, answer, fail, ignore
from tests.support.engines import NO_RECONCILE, get_event_types

pytestmark = pytest.mark.both_databases


async def test_own_message_is_dropped_by_author(start):
    bot = await start(echo="own", allow_bots=True)
    bot.platform.say("ann", "hi")
    assert await bot.wait_for_outcomes(2) == ["handled", "own_message"]


async def test_echo_as_user_input_is_dropped_by_receipt_index(create_bot):
    bot = create_bot(echo="user", webhook_secret="hush-hush")
    async with bot:
        sent = await bot.send("qa:me", "note")
        echo = bot.platform.say("me", "note", message=sent.receipt.parts[0].platform_id)
        typed = bot.platform.say("me", "note")
        states = [state for update in (echo, typed) for state in await bot.receive("qa", update.raw)]
    assert [event.dropped for event in states] == ["own_message", None]


@pytest.mark.parametrize("dispatch", ["serial", "collect", "interrupt", "concurrent"])
@pytest.mark.usefixtures("idle_clock")
async def test_echo_before_receipt_is_dropped_without_interrupting(start, dispatch):
    async def reply_twice(inbound):
        await inbound.reply("one")
        await inbound.reply("two")

    bot = await start(reply_twice, echo="user", latency=0.05, dispatch=dispatch, collect_window=0.01)
    bot.platform.say("me", "hi")
    first = (await bot.wait_until_finished(2))[0]
    assert "interrupted" not in await get_event_types(bot, first.id)
    assert await bot.wait_for_outcomes(3) == ["handled", "own_message", "own_message"]
    assert bot.platform.texts() == ["one", "two"]


@pytest.mark.usefixtures("idle_clock")
async def test_echo_is_not_collected(start):
    bot = await start(ignore, echo="user", dispatch="collect", collect_window=0.3)
    serve = bot.platform.serve

    async def receipt_after_echo(method, chat, effect):
        result = await serve(method, chat, effect)
        if method == "send":
            await bot.wait_for_events(2)
        return result

    bot.platform.serve = receipt_after_echo
    bot.platform.say("me", "hi")
    await bot.send("qa:me", "a reminder")
    assert await bot.wait_for_outcomes(2) == ["handled", "own_message"]
    assert bot.received_texts == ["hi"]


@pytest.mark.parametrize("settings", [NO_RECONCILE, {"receipt_ids": False}], ids=["response lost", "no ids"])
async def test_echo_without_platform_id_is_matched_by_text(start, settings):
    bot = await start(echo="user", **settings)
    if settings is NO_RECONCILE:
        bot.platform.lose_answer()
    bot.platform.say("me", "hi")
    assert await bot.wait_for_outcomes(2) == ["handled", "own_message"]
    bot.platform.say("me", "other words")
    assert (await bot.wait_for_outcomes(4))[2:] == ["handled", "own_message"]


@pytest.mark.parametrize("allow_bots", [False, "mentions", True])
@pytest.mark.parametrize(("origin", "latency"), [("native", 0), ("register", 0), ("register", 0.05)])
async def test_failure_notice_is_posted_and_dropped_by_other_bots(start, origin, latency, allow_bots):
    broken = await start(fail, account="broken", handler_attempts=1, origin=origin, latency=latency)
    other = await start(name="other", platform=broken.platform, allow_bots=allow_bots)
    broken.platform.say("#room", "hi", to="broken")
    [outcome] = await other.wait_for_outcomes(1)
    # Until its receipt is recorded, a notice that only the receipt index identifies is an ordinary bot message.
    assert outcome in ({"failure_echo"} if origin == "native" or allow_bots is True else {"failure_echo", "bot"})
    assert (other.received_texts, other.platform.texts()) == ([], [NOTICE])


@pytest.mark.parametrize(
    ("chat", "fields"),
    [
        ("#room", {"bot": True}),
        ("#room", {"origin": gateway_failure()}),
        ("direct", {"bot": True, "origin": gateway_failure()}),
    ],
    ids=["untagged", "by a person", "not in a shared room"],
)
async def test_message_resembling_notice_is_handled(start, chat, fields):
    bot = await start(allow_bots=True)
    bot.platform.say(chat, NOTICE, **fields)
    assert await bot.wait_for_outcomes(1) == ["handled"]


@pytest.mark.parametrize(("handler", "outcome"), [(answer, "handled"), (fail, "dead_letter")])
async def test_bot_budget_stops_reply_loop(start, tmp_path, handler, outcome):
    settings = {"allow_bots": True, "bot_budget": 3, "handler_attempts": 1, "origin": "register"}
    one = await start(handler, account="one", **settings)
    other_database_url = f"sqlite:///{tmp_path / 'elsewhere.db'}"
    async with Bot(other_database_url, handler, account="two", platform=one.platform, **settings) as two:
        await one.send("qa:#room", "hello")
        assert await two.wait_for_outcomes(4) == [outcome] * 3 + ["bot_loop"]
        one.platform.say("#room", "a third bot", sender="third", bot=True, to="two")
        assert (await two.wait_for_outcomes(5))[4] == outcome


async def test_bot_budget_resets_after_window(start):
    bot = await start(ignore, allow_bots=True, bot_budget=1, bot_window=0.02)
    for count in (1, 2):
        bot.platform.say("#room", "report", bot=True)
        assert await bot.wait_for_outcomes(count) == ["handled"] * count
        await asyncio.sleep(0.03)
