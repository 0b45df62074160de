"""Unchanged code never differs, and changed code does."""

import asyncio
import re

import pytest

from sendledger.testkit import replay
from tests.testkit.recordings.bots import assert_same, create_bot, echo, list_changes, quote_transcript, say_all


@pytest.mark.parametrize("key", [None, "audit-1"])
@pytest.mark.parametrize("address", ["tg:1", "tg:9"])
def test_removed_send_is_reported(record, address, key):
    async def handler(inbound, messages):
        await messages.send(address, "Copy", key=key)
        await inbound.reply(inbound.text)

    path = record(create_bot(handler), say_all("a"))
    assert_same(create_bot(handler), path, 1)
    expected = ("tg:1", ["Copy", "a"], ["a"]) if address == "tg:1" else ("tg:9", ["Copy"], [])
    assert list_changes(replay(create_bot(echo), path)) == [expected]


@pytest.mark.parametrize("record", ["export"], indirect=True)
def test_sends_of_format_1_are_no_difference(record):
    async def handler(inbound, messages):
        await messages.edit(await messages.send(inbound.address, "Draft"), "Final")
        await messages.send(inbound.address, "Keyed", key=inbound.text)

    path = record(create_bot(handler), say_all("a", "b"))
    text, replacement_count = re.subn(r', ?"turn_id": ?"\w+"', "", path.read_text())
    assert replacement_count == 6
    path.write_text(text)
    assert_same(create_bot(handler), path, 2)


def test_send_from_outside_a_running_handler_is_not_expected(record):
    async def handler(inbound, _):
        await asyncio.sleep(5)
        await inbound.reply("Done")

    def scenario(sandbox):
        sandbox.platform.say("tg:1", "a")
        sandbox.advance(2)
        sandbox.run(lambda messages: messages.send("tg:1", "cron"))

    assert_same(create_bot(handler), record(create_bot(handler), scenario), 1)


def test_key_that_an_unselected_turn_used_first_is_no_difference(record):
    async def handler(_, messages):
        await messages.send("tg:9", "Somebody wrote", key="daily")

    path = record(create_bot(handler), lambda sandbox: [sandbox.say(chat, "a") for chat in ("tg:1", "tg:2")])
    assert_same(create_bot(handler), path, 1, to="tg:2")


@pytest.mark.parametrize("duration", [0, 0.3])
def test_consecutive_turns_of_different_chats_do_not_overlap(record, duration):
    stock = {}

    async def handler(inbound, _):
        item_count = stock.get("count", 9)
        await inbound.reply(f"{item_count} left")
        await asyncio.sleep(duration)
        stock["count"] = item_count - 1

    path = record(create_bot(handler), lambda sandbox: [sandbox.say(f"tg:{chat}", "buy") for chat in range(1, 7)])
    stock.clear()
    assert_same(create_bot(handler), path, 6)


@pytest.mark.parametrize("interval", [0, 0.005, 0.02])
def test_transcript_race_is_skipped_and_no_difference(record, interval):
    def scenario(sandbox):
        for round_number in range(4):
            for text in "abc":
                sandbox.platform.say("tg:1", f"{text}{round_number}")
                sandbox.advance(interval)
            sandbox.advance(10)
        sandbox.say("tg:2", "alone")

    bot = create_bot(quote_transcript, dispatch="concurrent")
    result = replay(bot, path := record(bot, scenario), allow_skipped=True)
    assert result.differences == []
    assert set(result.skipped) <= {"the handler's transcript raced a concurrent turn"}
    assert result.turn_count + sum(result.skipped.values()) == 13
    assert len(replay(create_bot(echo, dispatch="concurrent"), path).differences) == 13


def test_concurrent_transcript_lacks_replies_that_a_rate_limit_delayed(record):
    async def handler(inbound, messages):
        for number in range(12 if inbound.text == "long" else 0):
            await inbound.reply(f"{number}")
        if inbound.text != "long":
            await quote_transcript(inbound, messages)

    def scenario(sandbox):
        sandbox.platform.say("tg:1", "long")
        sandbox.advance(2.5)
        sandbox.say("tg:1", "what")

    bot = create_bot(handler, dispatch="concurrent")
    assert_same(bot, record(bot, scenario), 2)


def test_pruned_history_is_left_out(record):
    def scenario(sandbox):
        say_all("old", "older")(sandbox)
        sandbox.advance(100)
        before = sandbox.now - 50
        sandbox.run(lambda messages: messages.state.prune(before))
        say_all("a", "b")(sandbox)

    bot = create_bot(quote_transcript)
    assert_same(bot, path := record(bot, scenario), 2)
    assert len(replay(create_bot(echo), path).differences) == 2


@pytest.mark.parametrize("removal", ["prune", "erase"])
def test_turn_whose_transcript_was_removed_later_has_a_note(record, removal):
    def scenario(sandbox):
        sandbox.say("tg:-5", "old", sender="1")
        sandbox.advance(100)
        before = sandbox.now - 50
        sandbox.say("tg:-5", "a", sender="2")
        sandbox.run(lambda bot: bot.state.prune(before) if removal == "prune" else bot.state.erase(sender="tg:1"))
        sandbox.say("tg:-5", "b", sender="2")

    async def count_messages(inbound, _):
        await inbound.reply(str(len(await inbound.transcript())))

    bot = create_bot(count_messages)
    [difference] = replay(bot, record(bot, scenario)).differences
    assert difference.text == "a"
    assert difference.notes == ["its transcript may lack messages that were pruned or erased after this turn"]
