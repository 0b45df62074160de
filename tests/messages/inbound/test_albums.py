"""An album is one turn."""

import pytest

from sendledger import Messages
from sendledger.adapters.qa.platform import ACCOUNT
from sendledger.replay.inbound.debounce import MAX_BATCH_SIZE
from tests.support.engines import create_qa
from tests.support.wait import wait_until

pytestmark = pytest.mark.usefixtures("idle_clock")

MENTION = f"@{ACCOUNT} look"
DISPATCH_MODES = ["serial", "collect", "interrupt", "concurrent"]


def say_item(bot, album, text="", sender="ann"):
    file = bot.platform.upload(b"image", f"{album}.png")
    bot.platform.say("#room", text, sender=sender, album=album, attachments=[file])


@pytest.fixture
def start_recording(start):
    async def start_bot(**options):
        async def record_turn(inbound):
            turns.append((inbound.text, [file.name for file in inbound.attachments]))

        turns = []
        return await start(record_turn, collect_window=0.2, session_scope="sender", **options), turns

    return start_bot


@pytest.mark.parametrize("dispatch", DISPATCH_MODES)
async def test_album_is_one_turn_despite_interleaved_message(start_recording, dispatch):
    bot, turns = await start_recording(dispatch=dispatch)
    say_item(bot, "a", "look")
    bot.platform.say("#room", "hello", sender="bob")
    say_item(bot, "a")
    assert await bot.wait_for_outcomes(3) == ["handled"] * 3
    assert sorted(turns) == [("hello", []), ("look", ["a.png", "a.png"])]


@pytest.mark.parametrize("dispatch", DISPATCH_MODES)
@pytest.mark.parametrize("mention_index", [0, 2])
async def test_mention_in_one_item_addresses_only_its_album(start_recording, dispatch, mention_index):
    bot, turns = await start_recording(dispatch=dispatch, require_mention=True)
    for index in range(3):
        say_item(bot, "a", MENTION if index == mention_index else "")
    for _ in range(2):
        say_item(bot, "b", sender="bob")
    assert await bot.wait_for_outcomes(5) == ["handled"] * 3 + ["not_mentioned"] * 2
    assert turns == [(MENTION, ["a.png"] * 3)]


async def test_consecutive_albums_are_separate_turns(start_recording):
    bot, turns = await start_recording()
    for album in "aabb":
        say_item(bot, album)
    await bot.wait_for_outcomes(4)
    assert turns == [("", ["a.png"] * 2), ("", ["b.png"] * 2)]


@pytest.mark.parametrize("dispatch", DISPATCH_MODES)
async def test_late_item_of_addressed_album_is_handled(start_recording, dispatch):
    bot, turns = await start_recording(dispatch=dispatch, require_mention=True)
    say_item(bot, "a", MENTION)
    await bot.wait_for_outcomes(1)
    say_item(bot, "a")
    say_item(bot, "b", sender="bob")
    assert await bot.wait_for_outcomes(3) == ["handled", "handled", "not_mentioned"]
    assert turns == [(MENTION, ["a.png"]), ("", ["a.png"])]


async def test_item_beyond_batch_size_is_handled(start_recording):
    bot, turns = await start_recording(require_mention=True)
    say_item(bot, "a", MENTION)
    for _ in range(MAX_BATCH_SIZE):
        bot.platform.say("#room", MENTION, sender="bob")
    say_item(bot, "a")
    assert set(await bot.wait_for_outcomes(MAX_BATCH_SIZE + 2)) == {"handled"}
    assert sum(len(files) for _, files in turns) == 2


async def test_event_is_mentioned_if_any_item_is(start):
    async def reply_with_mentioned(inbound):
        await inbound.reply(str(inbound.event.mentioned))

    bot = await start(reply_with_mentioned, collect_window=0.2)
    say_item(bot, "a")
    say_item(bot, "a", MENTION)
    assert [post.text for post in await bot.wait_for_posts(1)] == ["True"]


@pytest.mark.parametrize("has_message_handler", [True, False])
@pytest.mark.parametrize("command_index", [0, 1])
async def test_command_in_any_caption_gets_whole_album(database_url, command_index, has_message_handler):
    async def record_command(inbound):
        commands.append((inbound.kind, inbound.value, inbound.arguments, len(inbound.attachments)))

    channel, commands = create_qa(collect_window=0.2), []
    messages = Messages(database_url, {"qa": channel})
    messages.on_command("resize")(record_command)
    if has_message_handler:
        messages.on_message(record_command)
    for index in range(3):
        say_item(channel, "a", "/resize 50" if index == command_index else "")
    async with messages:
        await wait_until(lambda: commands)
    assert commands == [("command", "resize", "50", 3)]


@pytest.fixture
def start_asking(start):
    async def start_bot(**options):
        async def ask_once(inbound):
            if inbound.text == "start":
                answer = await inbound.ask_text("Which?")
                await inbound.reply(f"got {answer}")

        bot = await start(ask_once, collect_window=0.2, **options)
        bot.platform.say("#room", "start", sender="ann")
        await bot.wait_for_posts(1)
        # The question is posted before its handler starts to wait.
        await wait_until(lambda: bot.state.list(status="waiting"))
        return bot

    return start_bot


@pytest.mark.parametrize("dispatch", DISPATCH_MODES)
@pytest.mark.parametrize("caption_index", [0, 2])
async def test_album_is_one_answer(start_asking, dispatch, caption_index):
    bot = await start_asking(dispatch=dispatch)
    for index in range(3):
        say_item(bot, "a", "these" if index == caption_index else "")
    asker, *items = await bot.wait_until_finished(4)
    assert [post.text for post in bot.platform.shown()] == ["Which?", "got these"]
    assert [item.merged_into for item in items] == [asker.id] * 3


async def test_album_that_is_no_answer_interrupts_waiting_handler(start_asking):
    bot = await start_asking(dispatch="interrupt")
    say_item(bot, "a")
    say_item(bot, "a")
    asker, first_item, _ = await bot.wait_until_finished(3)
    assert (asker.cancelled_by, bot.received_texts) == (first_item.id, ["start", ""])
