"""The previews of each live mode."""

import asyncio

import pytest

from sendledger import File, InvalidMessage, Progress
from sendledger.store.mapper import encode
from tests.messages.live.streams import (
    ANSWER,
    INTERRUPTED_MARKER,
    PAGED,
    PAGES,
    append_and_wait,
    stream_chunks,
    wait_for_previewer,
    wait_for_texts,
)
from tests.support.engines import NO_RECONCILE, create_rejection, get_event_types, list_calls
from tests.support.wait import wait_for_event, wait_until

pytestmark = pytest.mark.both_databases


async def test_phases_and_final_share_one_stream(start):
    bot = await start()
    async with bot.live("qa:ann") as live:
        assert live.phase == "idle"
        await append_and_wait(bot, live, "Hel")
        await wait_until(lambda: live.phase == "previewing")
        await live.append("lo")
    assert (live.phase, live.result.status, live.result.receipt.platform_ids) == ("finalized", "sent", ("1",))
    assert (bot.platform.texts(), list_calls(bot.channel)) == (["Hello"], ["ann"])
    event_types = await get_event_types(bot, live.id)
    steps = ["live_opened", "preview_started", "preview_shown", "final_recorded", "attempt_started", "acked"]
    assert [step for step in event_types if step in steps] == steps


async def test_immediately_complete_text_is_one_message(start):
    bot = await start(preview_interval=1)
    async with bot.live("qa:ann") as live:
        await live.feed(stream_chunks("a", None, "b"))
    assert (bot.platform.texts(), list_calls(bot.channel, "edit")) == (["ab"], [])


async def test_updates_coalesce_without_blocking_producer(start):
    bot = await start()
    bot.platform.latency = 0.2
    async with bot.live("qa:ann") as live:
        await live.append("0")
        await wait_for_texts(bot, "0")
        ran = []
        asyncio.get_running_loop().call_soon(ran.append, "something else")
        for _ in range(1000):
            await live.append("1")
        assert ran == []
    assert bot.platform.texts() == [live.text]
    assert (len(list_calls(bot.channel)), len(list_calls(bot.channel, "edit"))) == (1, 1)


async def test_preview_edit_is_stored_as_suffix(start):
    bot = await start()
    async with bot.live("qa:ann") as live:
        for _ in range(20):
            await append_and_wait(bot, live, "word " * 30 + "end.")
    edits = [entry.event for entry in await bot.state.history(live.id) if entry.type == "preview_edited"]
    assert [edit.suffix for edit in edits] == ["word " * 30 + "end."] * 19
    assert len(encode(edits[-1])) < 1.2 * len(encode(edits[0]))


@pytest.mark.parametrize("settings", [{}, NO_RECONCILE, {"native_stream": True, "live": "native"}], ids=str)
async def test_overflow_starts_new_message_and_receipt_lists_all(start, settings):
    bot = await start(**PAGED | settings)
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, f"{PAGES[0]}\n\n{PAGES[1]}\n\n", *PAGES[:2])
        await live.append(PAGES[2])
    assert (bot.platform.texts(), live.result.receipt.platform_ids) == (PAGES, ("1", "2", "3"))


async def test_overflow_stays_in_old_message_until_new_one_has_it(start):
    bot = await start(**PAGED | NO_RECONCILE)
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, f"{PAGES[0]}\n\nsecond")
        bot.platform.fail(create_rejection("transient"), method="edit", times=1)
        await live.append(" part of it all")
        await wait_until(lambda: "second" not in bot.platform.texts()[0])
        assert bot.platform.texts() == PAGES[:2]


async def test_silent_marker_prefix_is_not_previewed(start):
    bot = await start()
    async with bot.live("qa:ann") as live:
        for chunk in ("NO", "_RE", "PLY"):
            await live.append(chunk)
            await wait_for_previewer(live)
    assert (live.result.status, list_calls(bot.channel)) == ("suppressed", [])
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, "NO way")


async def test_rate_limit_stops_preview_edits(start):
    bot = await start()
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, "a")
        bot.platform.fail(create_rejection("rate_limit", retry_after=30), method="edit")
        await live.append("b")
        await wait_for_event(bot, live.id, "preview_failed")
        # The control channel has the same preview interval and no cooldown.
        async with (control := await start(name="control")).live("control:ann") as control_live:
            for _ in range(5):
                await live.append("c")
                await append_and_wait(control, control_live, "c")
        assert (await live.finish(timeout=0.05)).status == "queued"
    assert (bot.platform.texts(), len(list_calls(bot.channel, "edit"))) == (["a"], 1)
    assert (await bot.state.channel("qa")).cooldown is not None


@pytest.mark.usefixtures("idle_clock")
async def test_only_latest_preview_is_shown_after_rate_limit(start):
    bot = await start()
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, "a")
        bot.platform.fail(create_rejection("rate_limit", retry_after=0.3), method="edit")
        await live.append("b")
        await wait_until(lambda: list_calls(bot.channel, "edit"))
        await live.append("c")
        await append_and_wait(bot, live, "d")
        assert len(list_calls(bot.channel, "edit")) == 2


async def test_before_send_applies_to_previews(start):
    bot = await start()
    bot.before_send(lambda message: message.body.text.replace("secret", "[x]"))
    async with bot.live("qa:ann", plain=True) as live:
        await append_and_wait(bot, live, "the sec", "the")
        await append_and_wait(bot, live, "ret is ", "the [x] is")
        await live.append("out")
    assert bot.platform.texts() == ["the [x] is out"]


async def test_before_send_gets_unspaced_text_by_phrase(start):
    bot = await start()
    bot.before_send(lambda message: None)
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, "你好，世界。还有", "你好，世界。")
    assert bot.platform.texts() == ["你好，世界。还有"]


async def test_open_live_message_blocks_no_send_and_is_not_in_transcript(start):
    bot = await start()
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, "slow")
        assert (await bot.send("qa:ann", "quick")).status == "sent"
        assert [message.body.text for message in await bot.state.transcript("qa:ann")] == ["quick"]
    assert [message.body.text for message in await bot.state.transcript("qa:ann")] == ["slow", "quick"]


async def test_preview_waits_for_earlier_message(start):
    bot = await start()
    bot.platform.fail(create_rejection("transient"), times=4)
    await bot.enqueue("qa:ann", "earlier")
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, "later", "earlier", "later")


async def test_progress_mode_shows_only_status_then_final(start):
    bot = await start()
    async with bot.live("qa:ann", mode="progress") as live:
        await live.feed(stream_chunks("Found it", Progress("Searching")))
        await wait_for_texts(bot, "Searching")
    assert (bot.platform.texts(), list_calls(bot.channel)) == (["Found it"], ["ann"])


async def test_native_mode_uses_platform_stream_and_status(start):
    bot = await start(native_stream=True, progress=True)
    async with bot.live("qa:ann", mode="native") as live:
        await append_and_wait(bot, live, "one two", "one")
        await live.progress("Thinking")
        await wait_until(lambda: bot.channel.stream.statuses == ["Thinking"])
        await append_and_wait(bot, live, " **three** ", "one two three")
    assert (bot.platform.texts(), list_calls(bot.channel)) == (["one two three"], ["ann"])
    assert "preview_failed" not in await get_event_types(bot, live.id)


async def test_block_mode_sends_text_and_media_once(start):
    bot = await start(block_size=10, caption_limit=0)
    chart = File(b"bytes", "chart.png")
    async with bot.live("qa:ann", mode="block") as live:
        await append_and_wait(bot, live, f"{PAGES[0]}\n\nsec", PAGES[0])
        await live.attach(chart)
        await live.finish(ANSWER, attachments=[chart])
    assert [post.data or post.text for post in bot.platform.shown()] == [*PAGES, b"bytes"]
    assert list_calls(bot.channel, "edit") == []


async def test_failed_block_fails_result(start):
    bot = await start(block_size=10)
    bot.platform.fail(create_rejection("permission"))
    for _ in range(2):
        async with bot.live("qa:ann", mode="block", key="answer") as live:
            await live.append(ANSWER)
        assert (live.result.status, live.result.superseded) == ("failed", False)
    assert bot.platform.texts() == PAGES[1:]


@pytest.mark.parametrize("yield_count", range(6))
async def test_block_recorded_during_finish_is_sent_once(start, yield_count):
    bot = await start(block_size=10)
    async with bot.live("qa:ann", mode="block") as live:
        await live.append(ANSWER)
        for _ in range(yield_count):
            await asyncio.sleep(0.001 if yield_count > 2 else 0)
    assert bot.platform.texts() == PAGES


async def test_channel_without_edits_gets_only_final(start):
    bot = await start(edit=False)
    async with bot.live("qa:ann") as live:
        await live.append("a")
        assert (await bot.state.get(live.id)).live.mode == "off"
        await live.append("b")
    assert bot.platform.calls.count(("send", "ann")) == 1
    assert bot.platform.texts() == ["ab"]


async def test_invalid_input_raises_and_message_stays_open(start):
    bot = await start()
    with pytest.raises(InvalidMessage, match="partial"):
        await bot.live("qa:ann", mode="partal").__aenter__()
    with pytest.raises(InvalidMessage):
        await bot.live("qa:ann", attachments=["no-such-file"]).__aenter__()
    assert await bot.state.list() == []
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, "kept")
        for invalid_call in (
            live.update("x" * (2 << 20)),
            live.attach("no-such-file"),
            live.finish("other", key="another"),
            live.finish(error=True),
        ):
            with pytest.raises(InvalidMessage):
                await invalid_call
        await append_and_wait(bot, live, " on", "kept on")
    assert live.result.status == "sent"


async def test_exception_marks_preview_interrupted(start):
    bot = await start()
    with pytest.raises(ZeroDivisionError):
        async with bot.live("qa:ann") as live:
            await append_and_wait(bot, live, "half")
            raise ZeroDivisionError
    await wait_for_texts(bot, "half" + INTERRUPTED_MARKER)
    assert live.phase == "cancelled"
