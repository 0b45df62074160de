"""How a final replaces its previews, and the cleanup that follows."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from sendledger import Button, Failure, File, Messages, NotRunning, Reply
from sendledger.adapters import ReceiptPart
from sendledger.adapters.qa import QA
from sendledger.domain.live import events as live_events
from sendledger.domain.live.events import LiveInterrupted
from sendledger.domain.outbound.state import IntentRecorded
from tests.messages.inbound.bots import Bot
from tests.messages.live.streams import (
    ANSWER,
    FAST_PREVIEWS,
    INTERRUPTED_MARKER,
    PAGED,
    PAGES,
    append_and_wait,
    wait_for_preview_confirmed,
    wait_for_texts,
)
from tests.projections.test_rebuild import read_projection_rows
from tests.support.engines import NO_RECONCILE, create_rejection, get_event_types, list_calls
from tests.support.wait import wait_for_event, wait_for_status, wait_until

pytestmark = pytest.mark.both_databases

SHORT_LATE_ARRIVAL_WINDOW = {"timeout": 0.3, "settle": 0.05}


def list_write_calls(bot):
    return [method for method, _ in bot.platform.calls if method in ("send", "edit", "delete")]


@pytest.mark.parametrize(
    ("settings", "final"),
    [
        ({"stale_after": 0.001}, {}),
        ({}, {"attachments": [File(b"bytes", "chart.png")]}),
        ({}, {"relation": Reply("7")}),
        ({}, {"relation": Reply("7", quote="words")}),
        ({}, {"fresh": True}),
    ],
    ids=["stale", "media", "another reply target", "quote", "requested"],
)
async def test_fresh_final_is_sent_before_preview_is_deleted(start, settings, final):
    bot = await start(**settings)
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, "text")
        result = await live.finish(**final)
    assert (bot.platform.texts(), result.receipt.platform_ids) == (["text"], ("2",))
    assert list_write_calls(bot) == ["send", "send", "delete"]


@pytest.mark.parametrize("kind", ["not_found", "permission", "invalid_payload"])
async def test_final_is_sent_as_new_message_if_edit_is_rejected(start, kind):
    bot = await start()
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, "text")
        bot.platform.fail(create_rejection(kind), method="edit")
    assert (bot.platform.texts(), list_write_calls(bot)) == (["text"], ["send", "edit", "send", "delete"])


async def test_final_adds_buttons_by_edit_and_keeps_initial_attachments(start):
    bot = await start(caption_limit=0)
    async with bot.live("qa:ann", buttons=[[Button("Go")]]) as live:
        await append_and_wait(bot, live, "text")
    assert [(post.id, post.buttons[0][0].label) for post in bot.platform.shown()] == [("1", "Go")]
    async with bot.live("qa:bob", attachments=[File(b"a", "a")]) as live:
        await live.attach(File(b"b", "b"))
    assert sorted(post.data for post in bot.platform.shown("bob")) == [b"a", b"b"]


async def test_attached_file_can_be_deleted_before_the_final(start, tmp_path):
    (path := tmp_path / "chart.png").write_bytes(b"chart")
    async with (bot := await start()).live("qa:ann") as live:
        await live.attach(path)
        path.unlink()
    assert [post.data for post in bot.platform.shown()] == [b"chart"]


@pytest.mark.parametrize(
    ("initial", "final"), [({"reply_to": "6"}, {"relation": Reply("7")}), ({"relation": Reply("6")}, {"reply_to": "7"})]
)
async def test_reply_target_of_final_overrides_initial_one(start, initial, final):
    async with (bot := await start()).live("qa:ann", **initial) as live:
        await live.finish("text", **final)
    assert [post.reply_to for post in bot.platform.shown()] == ["7"]


@pytest.mark.parametrize("vetoed", [False, True])
async def test_error_final_does_not_replace_preview(start, vetoed):
    bot = await start()
    bot.before_send(lambda message: False if vetoed and message.body.text == "Tool failed" else None)
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, "so far ")
        await live.finish("Tool failed", error=True)
    assert [text.replace(" \n", "\n") for text in bot.platform.texts()] == [
        "so far" + INTERRUPTED_MARKER,
        "Tool failed",
    ][: 2 - vetoed]


async def test_cancel_deletes_previews(start):
    bot = await start(**PAGED)
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, ANSWER, *PAGES)
        assert (await live.cancel()).status == "suppressed"
    assert bot.platform.texts() == []


async def test_shorter_final_deletes_unused_previews(start):
    bot = await start(**PAGED)
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, ANSWER, *PAGES)
        result = await live.finish("Never mind")
    assert (bot.platform.texts(), result.receipt.platform_ids) == (["Never mind"], ("1",))


async def test_best_effort_final_without_text_keeps_preview(start):
    bot = await start(caption_limit=0)
    async with bot.live("qa:ann", atomicity="best_effort_parts") as live:
        await append_and_wait(bot, live, "text")
        bot.platform.fail(create_rejection("permission"))
        await live.attach(File(b"bytes", "chart.png"))
    assert bot.platform.texts() == ["text" + INTERRUPTED_MARKER]


async def test_partial_failure_marks_preview_and_retry_completes_it(start):
    bot = await start(**PAGED)
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, "first")
        bot.platform.fail(create_rejection("permission"), skip=1)
        assert (await live.finish(ANSWER)).status == "partial_failed"
    assert bot.platform.texts() == ["first" + INTERRUPTED_MARKER, PAGES[1]]
    await bot.state.retry(live.id)
    await wait_for_texts(bot, *PAGES)


async def test_interrupted_marker_keeps_posted_parts_of_final(start):
    bot = await start(**PAGED)
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, PAGES[0])
        bot.platform.fail(create_rejection("permission"), method="edit")
        bot.platform.fail(create_rejection("permission"), skip=2)
        await live.finish(ANSWER)
    assert bot.platform.texts() == [PAGES[0], PAGES[1], PAGES[2] + INTERRUPTED_MARKER]


@pytest.mark.parametrize("mode", ["partial", "progress"])
@pytest.mark.usefixtures("idle_clock")
async def test_cancelling_final_with_unknown_outcome_deletes_nothing(start, mode):
    bot = await start(max_attempts=1, **SHORT_LATE_ARRIVAL_WINDOW)
    async with bot.live("qa:ann", mode=mode) as live:
        await live.append("half")
        await live.progress("Working")
        await wait_for_event(bot, live.id, "preview_shown")
        bot.platform.fail(Failure("unknown", "no answer"), method="edit", after=True)
        assert (await live.finish("half and the rest")).status == "unknown"
    await bot.state.cancel(live.id)
    await bot.until_idle()
    assert bot.platform.texts() == ["half and the rest" + INTERRUPTED_MARKER]


@pytest.mark.parametrize("revised", [None, "revised"])
@pytest.mark.usefixtures("idle_clock")
async def test_late_preview_edit_is_overwritten(start, revised):
    bot = await start(**SHORT_LATE_ARRIVAL_WINDOW | {"settle": 0.5})
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, "a")
        bot.platform.lose_answer(method="edit")
        await live.append("b")
        await wait_for_event(bot, live.id, "preview_failed")
        await live.finish("the final")
    if revised:
        await bot.edit(live.result, revised)
    bot.platform.change("1", text="ab")
    await bot.until_idle()
    assert bot.platform.texts() == [revised or "the final"]


@pytest.mark.parametrize("settings", [{}, {"reconcile": False, "idempotency_window": float("inf")}], ids=str)
@pytest.mark.usefixtures("idle_clock")
async def test_unknown_preview_does_not_block_final_and_is_deleted(start, settings):
    bot = await start(**SHORT_LATE_ARRIVAL_WINDOW | settings)
    bot.platform.lose_answer()
    async with bot.live("qa:ann") as live:
        await live.append("half")
        await wait_for_event(bot, live.id, "preview_failed")
        await live.append(" more")
    await bot.until_idle()
    event_types = await get_event_types(bot, live.id)
    assert event_types.index("receipt_committed") < event_types.index("preview_sought")
    assert bot.platform.texts() == ["half more"]


@pytest.mark.parametrize(
    ("texts", "shown"),
    [(["one two", "one"], 2), (["one two three", "four"], 1)],
    ids=["only its mark makes the next one longer", "the clock went back after the one before"],
)
def test_reconciled_preview_stays_unless_later_one_is_as_long(texts, shown):
    def call(kind, number, **fields):
        return kind(at=-number, number=number, deadline=0, monotonic_time=number, boot_id="", **fields)

    intent = Messages(channels={"qa": QA()}).draft("qa:ann").intent
    state = IntentRecorded(0, intent, "worker").create_state("id", 1).apply(live_events.LiveOpened(0, "partial"))
    for number, text in enumerate(texts, 1):
        state = state.apply(call(live_events.PreviewStarted, number, text=text))
        if number == shown:
            state = state.apply(live_events.PreviewShown(0, number, ReceiptPart("shown")))
    for event in [
        live_events.LiveInterrupted(0, "a crash"),
        call(
            live_events.PreviewEdited,
            3,
            preview_index=0,
            prefix_length=len(texts[shown - 1]),
            suffix=INTERRUPTED_MARKER,
        ),
        live_events.PreviewShown(0, 3),
        live_events.PreviewSought(0, number=3 - shown, parts=(ReceiptPart("late"),)),
    ]:
        state = state.apply(event)
    assert ([preview.part.platform_id for preview in state.live.previews], state.live.parts_to_delete) == (
        ["shown", "late"],
        (),
    )


@pytest.mark.usefixtures("idle_clock")
async def test_preview_confirmed_after_final_is_deleted(start, monkeypatch):
    monkeypatch.setattr("sendledger.replay.live.previewer.LAST_CALL_TIMEOUT_SECONDS", 0.01)
    bot, send, proceed = await start(**NO_RECONCILE), QA.send, asyncio.Event()

    async def send_and_block(adapter, call):
        receipt = await send(adapter, call)
        await (proceed.wait() if call.is_preview else asyncio.sleep(0))
        return receipt

    monkeypatch.setattr(QA, "send", send_and_block)
    async with bot.live("qa:ann") as live:
        await live.append("text")
        await wait_for_texts(bot, "…")
    await bot.until_idle()
    assert bot.platform.texts() == ["…", "text"]
    proceed.set()
    await wait_for_texts(bot, "text")


@pytest.mark.parametrize("settings", [{}, NO_RECONCILE, {"native_stream": True, "live": "native"}], ids=str)
async def test_finished_live_message_can_be_edited_and_deleted(start, settings):
    bot = await start(**PAGED | settings)
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, f"{PAGES[0]}\n\n{PAGES[1]}\n\n", *PAGES[:2])
        await live.append(PAGES[2])
    await bot.edit(live.result, "short")
    assert bot.platform.texts() == ["short"]
    await bot.delete(live.id)
    assert bot.platform.texts() == []


async def test_anchored_send_is_placeholder_then_edit(start):
    bot = await start(**NO_RECONCILE)
    bot.platform.lose_answer()
    result = await bot.send("qa:ann", "content", anchored=True)
    assert (bot.platform.texts(), result.status, result.receipt.platform_ids) == (["…", "content"], "sent", ("2",))
    await bot.edit(result, "changed")
    assert bot.platform.texts() == ["…", "changed"]
    await bot.delete(result)
    assert bot.platform.texts() == ["…"]


async def test_producer_without_lease_shows_previews(start):
    owner = await start()
    await owner.send("qa:bob", "mine")
    await owner.delete((await owner.state.list())[0].id)
    producer = await start(platform=owner.platform)
    async with producer.live("qa:ann") as live:
        await append_and_wait(producer, live, "Hel")
        await live.append("lo")
    assert (live.result.status, owner.platform.texts(), list_calls(owner.channel)) == (
        "sent",
        ["Hello"],
        ["bob", "ann"],
    )


async def test_producer_presumed_dead_still_delivers(start):
    bot = await start()
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, "half")
        await bot._engine.store.update_with_retry(await bot.state.get(live.id), lambda _: [LiveInterrupted(0, "hung")])
        await wait_for_texts(bot, "half" + INTERRUPTED_MARKER)
        await live.append(" more")
    assert (live.result.status, bot.platform.texts()) == ("sent", ["half more"])


async def test_takeover_supersedes_earlier_producer(start):
    bot = await start()
    async with bot.live("qa:ann", key="k") as old:
        await append_and_wait(bot, old, "old")
        async with bot.live("qa:ann", key="k") as new:
            await old.append(" again")
            await append_and_wait(bot, new, "new")
    assert (bot.platform.texts(), old.result.superseded, new.result.superseded) == (["new"], True, False)


@pytest.mark.usefixtures("idle_clock")
async def test_takeover_during_marking_removes_marker(start):
    bot = await start(**SHORT_LATE_ARRIVAL_WINDOW)
    async with bot.live("qa:ann", key="k") as first:
        await append_and_wait(bot, first, "half")
        bot.platform.latency = 0.1
        await first.interrupt("gave up")
    await wait_for_texts(bot, "half" + INTERRUPTED_MARKER)
    async with bot.live("qa:ann", key="k") as second:
        await second.append("whole")
    await bot.until_idle()
    assert bot.platform.texts() == ["whole"]


async def test_message_open_at_shutdown_raises_and_is_marked_on_restart(database_url, start, caplog):
    bot = Bot(database_url, **FAST_PREVIEWS)
    with pytest.raises(NotRunning):
        async with AsyncExitStack() as stack:
            async with bot:
                live = await stack.enter_async_context(bot.live("qa:ann"))
                await append_and_wait(bot, live, "half")
            await live.append(" more")
    await wait_for_texts(await start(platform=bot.platform), "half" + INTERRUPTED_MARKER)
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []


async def test_rebuild_gives_same_rows_for_live_messages(start, database_url):
    bot = await start(**PAGED | NO_RECONCILE)
    for chat, final in enumerate([{}, {"fresh": True, "tags": ["late"]}, {"text": "oops", "error": True}]):
        async with bot.live(f"qa:{chat}", tags=["early"]) as live:
            await live.append(ANSWER)
            await wait_until(lambda chat=chat: bot.platform.texts(str(chat)) == PAGES)
            await live.finish(**final)
    async with bot.live("qa:open", key="open") as live:
        await live.interrupt("gave up")
    await wait_for_status(bot, live.id, "cancelled")
    await bot.until_idle()
    async with bot.live("qa:open", key="open") as live:
        await live.append("text")
        await wait_until(lambda: bot.platform.texts("open") == ["text"])
        await wait_for_preview_confirmed(bot, live.id)
        before = read_projection_rows(database_url)
        await bot.state.rebuild()
        assert read_projection_rows(database_url) == before


@pytest.mark.parametrize(
    ("rewrite", "status", "cleanup_call"), [(False, "suppressed", "delete"), (0.5, "failed", "edit")]
)
async def test_final_that_ends_at_rendering_is_cleaned_up_once(start, rewrite, status, cleanup_call):
    bot = await start(latency=0.05)
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, "text")
        bot.before_send(lambda message: rewrite)
        result = await live.finish()
    await bot.until_idle()
    assert (result.status, list_write_calls(bot)) == (status, ["send", cleanup_call])


async def test_suppressed_final_is_recorded_during_a_cooldown(start):
    bot = await start()
    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, "text")
        bot.platform.fail(create_rejection("rate_limit", retry_after=600))
        await wait_for_event(bot, (await bot.enqueue("qa:bob", "starts the cooldown")).id, "retry_scheduled")
        bot.before_send(lambda message: False)
        await live.finish(timeout=0)
    await wait_for_status(bot, live.id, "cancelled")


async def test_final_that_is_cancelled_during_preparation_is_cleaned_up_once(start, monkeypatch):
    bot = await start(latency=0.2, prepares=True)

    async def cancel_message(call):
        await bot.state.cancel(call.message_id)
        await wait_for_event(bot, call.message_id, "preview_edited")
        return {}

    async with bot.live("qa:ann") as live:
        await append_and_wait(bot, live, "text")
        monkeypatch.setattr(bot.channel, "prepare", cancel_message)
        result = await live.finish(fresh=True)
    await bot.until_idle()
    assert (result.status, list_write_calls(bot)) == ("failed", ["send", "edit"])
