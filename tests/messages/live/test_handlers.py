"""Live replies and status lines in a handler that may run more than once."""

import asyncio
from datetime import timedelta

import pytest

from sendledger import File, InvalidMessage
from tests.messages.live.streams import (
    ANSWER,
    INTERRUPTED_MARKER,
    PAGES,
    append_and_wait,
    stream_chunks,
    wait_for_previewer,
    wait_for_texts,
)
from tests.support.engines import list_calls
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases


@pytest.fixture
def run_handler(start):
    """Run `handler(bot, inbound)` for one message, and return the bot once it is idle."""

    async def run(handler, **settings):
        bot = await start(lambda inbound: handler(bot, inbound), **settings)
        bot.platform.say("ann", "hello")
        assert await bot.wait_for_outcomes(1) == ["handled"]
        return bot

    return run


async def test_rerun_keeps_preview_until_its_text_is_as_long(run_handler):
    first_text, seen = "the first run got this far before it failed", []

    async def handler(bot, inbound):
        seen.append(await inbound.replies())
        if inbound.attempt > 1:
            await wait_for_texts(bot, first_text + INTERRUPTED_MARKER)
        async with inbound.live() as live:
            if inbound.attempt == 1:
                await append_and_wait(bot, live, first_text)
                raise RuntimeError
            await live.append("the")
            await wait_for_previewer(live)
            seen.append(bot.platform.texts())
            await append_and_wait(bot, live, " second run gets a good deal further than that")

    bot = await run_handler(handler)
    assert seen == [[], [], [first_text + INTERRUPTED_MARKER]]
    assert (bot.platform.texts(), list_calls(bot.channel)) == (
        ["the second run gets a good deal further than that"],
        ["ann"],
    )


@pytest.mark.parametrize("mode", ["partial", "block"])
@pytest.mark.parametrize("rerun_text", [ANSWER, "something else"])
async def test_rerun_keeps_recorded_streamed_reply(run_handler, mode, rerun_text):
    results = []

    async def handler(bot, inbound):
        results.append(await inbound.reply(stream_chunks(ANSWER if inbound.attempt == 1 else rerun_text)))
        assert inbound.attempt > 1

    bot = await run_handler(handler, live=mode, block_size=10)
    assert bot.platform.texts() == (PAGES if mode == "block" else [ANSWER])
    assert [result.superseded for result in results] == [False, False]


@pytest.mark.parametrize("mode", ["partial", "block"])
async def test_after_durable_send_acks_when_final_is_recorded(run_handler, mode):
    seen = []

    async def handler(bot, inbound):
        async def answer():
            yield ANSWER
            await wait_until(bot.platform.texts)
            seen.append((await bot.state.inbound(inbound.id)).acked)

        seen.append((await inbound.reply(answer(), timeout=0)).status)
        seen.append((await bot.state.inbound(inbound.id)).acked)

    bot = await run_handler(handler, live=mode, block_size=10, ack="after_durable_send")
    assert (seen, "\n\n".join(bot.platform.texts())) == ([False, "queued", True], ANSWER)


async def test_status_becomes_next_reply_and_uses_no_ordinal(run_handler):
    async def handler(bot, inbound):
        if inbound.attempt == 1:
            await inbound.progress("Searching")
            await wait_for_texts(bot, "Searching")
        await inbound.reply("one")
        await inbound.reply("two")
        assert inbound.attempt > 1

    bot = await run_handler(handler)
    assert (bot.platform.texts(), len(list_calls(bot.channel))) == (["one", "two"], 2)


async def test_status_without_reply_is_deleted(run_handler):
    async def handler(bot, inbound):
        await inbound.progress("Searching")
        await wait_for_texts(bot, "Searching")

    bot = await run_handler(handler)
    assert (bot.platform.texts(), await bot.state.replies((await bot.list_events())[0].id)) == ([], [])


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("options", [{}, {"plain": True}], ids=str)
async def test_reply_follows_messages_sent_after_its_status(run_handler, streamed, options):
    async def handler(bot, inbound):
        await inbound.progress("Searching")
        await wait_for_texts(bot, "Searching")
        await inbound.reply(stream_chunks("aside") if streamed else "aside", name="aside")
        await inbound.reply("answer", **options)

    assert (await run_handler(handler)).platform.texts() == ["aside", "answer"]


async def test_status_concurrent_with_reply_loses_no_reply(run_handler):
    async def handler(bot, inbound):
        await asyncio.gather(inbound.progress("Searching"), inbound.reply("one"))
        await inbound.reply("two")

    assert (await run_handler(handler)).platform.texts() == ["one", "two"]


async def test_status_during_stream_is_shown_in_that_reply(run_handler):
    async def handler(bot, inbound):
        async def answer():
            yield "Let me look."
            await inbound.progress("Searching")
            await wait_for_texts(bot, "Let me look.\n\nSearching")
            yield " Done."

        await inbound.reply(answer())

    bot = await run_handler(handler)
    assert (bot.platform.texts(), list_calls(bot.channel)) == (["Let me look. Done."], ["ann"])


async def test_plain_reply_after_status_has_plain_preview(run_handler):
    async def handler(bot, inbound):
        await inbound.progress("Searching")
        async with inbound.live(plain=True) as live:
            await append_and_wait(bot, live, "**stars**")

    assert (await run_handler(handler)).platform.texts() == ["**stars**"]


async def test_rejected_reply_deletes_status(run_handler):
    async def handler(bot, inbound):
        await inbound.progress("Searching")
        await wait_for_texts(bot, "Searching")
        with pytest.raises(InvalidMessage):
            await inbound.reply("text", quote="hello", key="mine")

    assert (await run_handler(handler)).platform.texts() == []


async def test_block_mode_rerun_continues_at_first_changed_block(run_handler):
    changed = [PAGES[0], "other words", PAGES[2], "and the end of it"]

    async def handler(bot, inbound):
        async with inbound.live() as live:
            await live.append(f"{ANSWER}\n\nand" if inbound.attempt == 1 else "\n\n".join(changed))
            if inbound.attempt == 1:
                await wait_for_texts(bot, *PAGES)
                raise RuntimeError

    bot = await run_handler(handler, live="block", block_size=10)
    assert bot.platform.texts() == [*PAGES, *changed[1:]]


@pytest.mark.parametrize("streamed", [True, False])
async def test_iterator_options_reach_live_reply(run_handler, streamed):
    async def handler(bot, inbound):
        await inbound.progress("Drawing")
        options = {"attachments": iter([File(b"png", "a.png")]), "tags": iter(["chart"])}
        await inbound.reply(stream_chunks("Here") if streamed else "Here", **options)

    bot = await run_handler(handler)
    [listed] = await bot.state.list(tag="chart")
    assert [file.name for file in (await bot.state.get(listed.id)).intent.body.attachments] == ["a.png"]


async def test_reply_can_be_scheduled_after_status(run_handler):
    async def handler(bot, inbound):
        await inbound.progress("Noting")
        await inbound.reply("Reminder", send_at=timedelta(days=1))
        await inbound.reply("Noted")

    bot = await run_handler(handler)
    assert (bot.platform.texts(), (await bot.state.counts())["pending"]) == (["Noted"], 1)


async def test_status_after_handler_ends_is_ignored(run_handler):
    captured = []

    async def handler(bot, inbound):
        captured.append(inbound)

    bot = await run_handler(handler)
    await captured[0].progress("Working")
    assert await bot.state.list(direction="outbound") == []
