"""Edits and deletes use the stored receipt."""

import time
from datetime import timedelta

import pytest

from sendledger import Broadcast, InvalidMessage, Messages, NotFound, gateway_failure
from sendledger.adapters.qa import QA
from sendledger.domain.receipt import ReceiptPart
from sendledger.messages.injection import MessagesWithRuntime
from sendledger.store import stream_reader
from tests.support.engines import (
    MULTIPART_TEXT,
    NO_RECONCILE,
    PARTS,
    SMALL_TEXT_LIMIT,
    BlockingAdapter,
    Clock,
    create_qa,
    create_rejection,
)
from tests.support.wait import wait_for_event, wait_until

pytestmark = pytest.mark.both_databases


@pytest.mark.parametrize(
    "name", [lambda r: r, lambda r: r.receipt, lambda r: r.id, lambda r: "k"], ids=["result", "receipt", "id", "key"]
)
async def test_message_can_be_edited_and_deleted_after_restart(database_url, start, name):
    channel = create_qa(**SMALL_TEXT_LIMIT)
    async with Messages(database_url, {"qa": channel}) as first:
        sent = name(await first.send("qa:ann", MULTIPART_TEXT, key="k"))
    messages = await start(channel)
    assert ((await messages.edit(sent, MULTIPART_TEXT.upper())).status, channel.platform.texts()) == (
        "sent",
        [part.upper() for part in PARTS],
    )
    assert ((await messages.delete(sent)).status, channel.platform.texts()) == ("sent", [])


@pytest.mark.parametrize("durability", ["required", "disabled"], ids=["recorded send", "direct send"])
async def test_edits_change_part_count_and_delete_removes_all_parts(start, durability):
    channel = create_qa(**SMALL_TEXT_LIMIT)
    messages = await start(channel)
    sent = await messages.send("qa:ann", "short", durability=durability)
    for text, shown in [(MULTIPART_TEXT, PARTS), ("short again", ["short again"]), (MULTIPART_TEXT, PARTS)]:
        edit = await messages.edit(sent, text)
        assert channel.platform.texts() == shown
    await messages.delete(edit)
    assert channel.platform.texts() == []


@pytest.mark.parametrize("durability", ["required", "disabled"], ids=["recorded send", "direct send"])
async def test_engine_without_durability_can_edit_and_delete(start, durability):
    channel = create_qa()
    messages = await start(channel, durability="disabled")
    sent = await messages.send("qa:ann", "old", durability=durability)
    await messages.edit(sent, "new")
    assert channel.platform.texts() == ["new"]
    await messages.delete(sent.receipt)
    assert channel.platform.texts() == []


async def test_edit_has_its_own_relation_and_origin(start):
    messages, origin = await start(channel := create_qa(**SMALL_TEXT_LIMIT)), gateway_failure()
    sent = await messages.send("qa:ann", "short")
    edit = await messages.edit(sent, MULTIPART_TEXT, relation=Broadcast("correction"), origin=origin)
    assert [summary.id for summary in await messages.state.list(relation="broadcast")] == [edit.id]
    assert [(post.text, post.origin) for post in channel.platform.shown()[1:]] == [(part, origin) for part in PARTS[1:]]


async def test_edit_waits_for_message_in_flight(start):
    channel = BlockingAdapter("old")
    messages = await start(channel)
    assert (await messages.edit(await messages.enqueue("qa:ann", "old"), "new", timeout=0)).status == "queued"
    channel.proceed.set()
    await wait_until(lambda: channel.platform.texts() == ["new"])


async def test_deleted_message_rejects_edit_and_ignores_delete(start):
    messages = await start(create_qa())
    sent = await messages.send("qa:ann", "hello")
    await messages.delete(sent)
    assert (await messages.edit(sent, "new")).failure.kind == "not_found"
    assert (await messages.delete(sent)).status == "suppressed"


async def test_invalid_revision_is_rejected_before_recording(start):
    messages = await start(create_qa(delete=False))
    sent = await messages.send("qa:ann", "hello")
    with pytest.raises(InvalidMessage, match="cannot delete"):
        await messages.delete(sent)
    with pytest.raises(InvalidMessage, match="needs text"):
        await messages.edit(sent, " ")
    with pytest.raises(InvalidMessage, match="not int"):
        await messages.edit(1, "new")
    with pytest.raises(NotFound):
        await messages.edit("no such key", "new")
    assert len(await messages.state.list()) == 1


async def test_retry_skips_messages_replaced_by_later_revision(start):
    channel = create_qa()
    messages = await start(channel)
    await messages.send("qa:ann", "Building", key="build")
    for method in ("edit", "send"):
        channel.platform.fail(create_rejection("permission"), method=method)
    assert (await messages.edit("build", "50%")).status == "failed"
    assert (await messages.send("qa:ann", "Oops", key="oops")).status == "failed"
    await messages.edit("build", "Done")
    await messages.delete("oops")
    assert (await messages.state.retry_all(status="failed")).messages == 0
    assert channel.platform.texts() == ["Done"]


async def test_delete_fails_while_original_outcome_is_unknown(start):
    channel = create_qa(reconcile=False)
    channel.platform.lose_answer()
    messages = await start(channel)
    unknown = await messages.send("qa:ann", "hello")
    delete = await messages.delete(unknown)
    assert (delete.status, "resolve" in delete.failure.detail) == ("failed", True)
    await messages.state.resolve(unknown.id, sent=True, attempt=1, platform_id=channel.platform.shown()[0].id)
    await messages.state.retry(delete.id)
    await wait_until(lambda: not channel.platform.texts())


async def test_edit_without_visible_text_deletes_nothing(start):
    messages = await start(channel := create_qa())
    edit = await messages.edit(await messages.send("qa:ann", "hello"), "#")
    assert (edit.status, channel.platform.texts()) == ("failed", ["hello"])


async def test_edit_reads_only_latest_revisions(start, monkeypatch):
    messages = await start(channel := create_qa(**SMALL_TEXT_LIMIT))
    sent = await messages.send("qa:ann", "0")
    for text in [MULTIPART_TEXT, *map(str, range(30)), MULTIPART_TEXT]:
        await messages.edit(sent, text)
    load, loaded = stream_reader.load_states, set()
    monkeypatch.setattr(stream_reader, "load_states", lambda session, ids: loaded.update(ids) or load(session, ids))
    await messages.edit(sent, "last")
    assert (channel.platform.texts(), len(loaded) < 15) == (["last"], True)


async def test_resolved_edit_defers_later_edit(start):
    messages = await start(channel := create_qa(timeout=60))
    sent = await messages.send("qa:ann", "hello")
    channel.platform.lose_answer(method="edit")
    channel.platform.fail(create_rejection("permission"), method="edit")
    edit = await messages.edit(sent, "edited")
    assert edit.status == "unknown"
    await messages.state.resolve(edit.id, sent=True, attempt=2)
    later = await messages.edit(sent, "later", timeout=0)
    assert (await wait_for_event(messages, later.id, "deferred")).awaited_edits == (f"{edit.id}/1",)


@pytest.mark.usefixtures("idle_clock")
async def test_direct_edit_is_retried_after_late_arrival_window(start):
    messages = await start(channel := create_qa(timeout=0.3), durability="disabled")
    sent = await messages.send("qa:ann", "hello")
    channel.platform.lose_answer(method="edit")
    started_at = time.monotonic()
    assert (await messages.edit(sent, "edited")).status == "sent"
    assert time.monotonic() - started_at >= 0.35


async def test_scheduled_edits_after_later_edit_keep_parts_consistent(database_url):
    channel = create_qa(**SMALL_TEXT_LIMIT)
    async with Messages(database_url, {"qa": channel}) as messages:
        sent = await messages.send("qa:ann", "short")
        for hours in (1, 2):
            await messages.edit(sent, f"after {hours}", send_at=timedelta(hours=hours))
        await messages.edit(sent, MULTIPART_TEXT)
    async with MessagesWithRuntime(database_url, {"qa": channel}, runtime=Clock(offset_seconds=3 * 3600)) as messages:
        await messages.until_idle()
        assert ((await messages.edit(sent, MULTIPART_TEXT)).status, channel.platform.texts()) == ("sent", PARTS)


async def test_delete_removes_preview_of_open_live_message(start):
    messages = await start(channel := create_qa(preview_interval=0.005))
    async with messages.live("qa:ann") as live:
        await live.append("a secret")
        await wait_for_event(messages, live.id, "preview_shown")
        assert (await messages.delete(live.id)).status == "sent"
    await messages.until_idle()
    assert channel.platform.texts() == []


@pytest.mark.parametrize("is_added_by_edit", [False, True])
async def test_edit_fails_if_text_part_has_no_platform_id(start, is_added_by_edit):
    channel = create_qa(**SMALL_TEXT_LIMIT | NO_RECONCILE)
    messages = await start(channel)
    if is_added_by_edit:
        await messages.send("qa:ann", PARTS[0], key="k")
    channel.platform.lose_answer()
    held = await (
        messages.edit("k", MULTIPART_TEXT) if is_added_by_edit else messages.send("qa:ann", MULTIPART_TEXT, key="k")
    )
    await messages.state.resolve(held.id, sent=True)
    await wait_for_event(messages, held.id, "receipt_committed")

    result = await messages.edit("k", MULTIPART_TEXT.upper())

    assert (result.status, channel.platform.texts()) == ("failed", list(PARTS))
    assert "without a platform id" in result.failure.detail
    await messages.delete("k")
    assert channel.platform.texts() == [PARTS[is_added_by_edit]]


class AdapterWithoutIds(QA):
    """Confirms the parts in `texts` without a platform id."""

    def __init__(self, texts):
        super().__init__(**SMALL_TEXT_LIMIT)
        self._texts = texts

    async def send(self, call):
        receipt = await super().send(call)
        return ReceiptPart() if call.unit.text in self._texts else receipt


@pytest.mark.parametrize("durability", ["required", "disabled"], ids=["recorded revision", "direct revision"])
async def test_revision_of_direct_send_fails_for_part_without_id(start, durability):
    messages = await start(channel := AdapterWithoutIds([PARTS[1], "single"]), durability=durability)
    sent = await messages.send("qa:ann", MULTIPART_TEXT, durability="disabled")
    edit = await messages.edit(sent, MULTIPART_TEXT.upper())
    assert (edit.status, channel.platform.texts()) == ("failed", PARTS)
    delete = await messages.delete(await messages.send("qa:bob", "single", durability="disabled"))
    assert (delete.status, "without a platform id" in delete.failure.detail) == ("failed", True)
