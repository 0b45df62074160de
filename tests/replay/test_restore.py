"""A restored ledger sends nothing twice, as counted at the platform."""

import asyncio
import sqlite3
import stat
import threading
from contextlib import closing
from datetime import timedelta

import pytest
from sqlalchemy import create_engine

from sendledger import File, IllegalMove, IncompatibleStore, InvalidInput, Messages
from sendledger.adapters.support.previews import PLACEHOLDER
from sendledger.messages.injection import MessagesWithRuntime
from sendledger.ops.cli import main
from sendledger.replay import restore
from tests.support.engines import (
    IDEMPOTENT,
    MULTIPART_TEXT,
    NO_RECONCILE,
    PARTS,
    SMALL_TEXT_LIMIT,
    BlockingAdapter,
    Clock,
    OtherMachineClock,
    create_qa,
    create_rejection,
)
from tests.support.wait import TIMEOUT_SECONDS, wait_until

pytestmark = [pytest.mark.both_databases, pytest.mark.usefixtures("idle_clock")]

SHORT_TIMEOUT = {"timeout": 1.0}


@pytest.fixture
def backup_path(tmp_path):
    return tmp_path / "backup.db"


def open_backup(backup_path, channel, **options):
    return MessagesWithRuntime(f"sqlite:///{backup_path}", {"qa": channel}, **options)


@pytest.mark.parametrize("was_sent", [True, False])
@pytest.mark.parametrize("settings", [{}, IDEMPOTENT], ids=["reconcile", "idempotency key"])
async def test_queued_message_is_posted_once_with_reconciliation_or_idempotency(
    database_url, backup_path, settings, was_sent
):
    channel = create_qa(**SMALL_TEXT_LIMIT | SHORT_TIMEOUT | settings)
    original = Messages(database_url, {"qa": channel})
    await original.enqueue("qa:ann", MULTIPART_TEXT)
    await original.state.backup(backup_path)
    if was_sent:
        await original.run(until_idle=True)
    restored = open_backup(backup_path, channel)
    await restored.run(until_idle=True)
    assert channel.platform.texts() == PARTS
    assert await restored.state.counts() == {"sent": 1}
    assert (await restored.state.verify()).ok


async def test_wait_for_proof_of_absence_is_independent_of_backup_age(database_url, backup_path):
    channel = create_qa(**SHORT_TIMEOUT)
    original = Messages(database_url, {"qa": channel})
    await original.enqueue("qa:ann", "hello")
    await original.state.backup(backup_path)
    async with open_backup(backup_path, channel, runtime=Clock(offset_seconds=3600)):
        await wait_until(lambda: channel.platform.texts() == ["hello"])


async def test_queued_message_is_held_without_reconciliation_and_new_ones_are_sent(database_url, backup_path):
    channel = create_qa(**NO_RECONCILE)
    original = Messages(database_url, {"qa": channel})
    await original.enqueue("qa:ann", "waiting", key="waiting")
    await original.enqueue("qa:bob", "scheduled", send_at=timedelta(hours=1))
    await original.state.backup(backup_path)
    await original.run(until_idle=True)
    restored = open_backup(backup_path, channel, runtime=(clock := Clock()))
    await restored.enqueue("qa:ann", "after the restore")
    await restored.run(until_idle=True)
    clock.advance(3601)
    await restored.run(until_idle=True)
    assert channel.platform.texts() == ["waiting", "after the restore", "scheduled"]
    assert await restored.state.counts() == {"sent": 2, "unknown_after_send": 1}
    await restored.state.resolve("waiting", sent=False)
    await restored.run(until_idle=True)
    assert channel.platform.texts()[3:] == ["waiting"]


async def test_resolving_a_held_message_does_not_repeat_its_later_parts(database_url, backup_path):
    channel = create_qa(**SMALL_TEXT_LIMIT | NO_RECONCILE)
    channel.platform.lose_answer()
    original = Messages(database_url, {"qa": channel})
    await original.enqueue("qa:ann", MULTIPART_TEXT, key="held")
    await original.run(until_idle=True)
    await original.state.backup(backup_path)
    restored = open_backup(backup_path, channel)
    await restored.run(until_idle=True)
    for messages in (original, restored):
        await messages.state.resolve("held", sent=True)
        await messages.run(until_idle=True)
        assert channel.platform.texts() == PARTS
    assert await restored.state.counts() == {"unknown_after_send": 1}


async def test_repeated_decision_does_not_resolve_the_next_part(sqlite_url, backup_path):
    channel = create_qa(**SMALL_TEXT_LIMIT | NO_RECONCILE)
    original = Messages(sqlite_url, {"qa": channel})
    await original.enqueue("qa:ann", MULTIPART_TEXT, key="held")
    await original.state.backup(backup_path)
    restored = open_backup(backup_path, channel)
    for index in range(len(PARTS) - 1):
        await restored.run(until_idle=True)
        attempt = (await restored.state.get("held")).attempts
        await restored.state.resolve("held", sent=True, attempt=attempt)
        await restored.run(until_idle=True)
        with pytest.raises(IllegalMove, match="not the latest attempt"):
            await restored.state.resolve("held", sent=True, attempt=attempt)
        assert (await restored.state.get("held")).next_unit_index == index + 1
    assert (await restored.state.timeline("held")).attempts == []


async def test_message_expired_since_backup_is_unknown_not_failed(database_url, backup_path):
    channel = create_qa(**NO_RECONCILE)
    original = Messages(database_url, {"qa": channel})
    await original.enqueue("qa:ann", "reminder", send_at=timedelta(hours=1))
    await original.state.backup(backup_path)
    restored = open_backup(backup_path, channel, runtime=Clock(offset_seconds=3 * 86400))
    await restored.run(until_idle=True)
    assert (await restored.state.counts(), channel.platform.texts()) == ({"unknown_after_send": 1}, [])


async def test_reply_to_a_waiting_inbound_event_is_not_repeated(database_url, backup_path):
    channel, backup_done = create_qa(**SHORT_TIMEOUT), asyncio.Event()

    async def handle_message(inbound):
        if not backup_done.is_set():
            await original.state.backup(backup_path)
            backup_done.set()
        await inbound.reply("answer")

    original = Messages(database_url, {"qa": channel})
    original.on_message(handle_message)
    async with original:
        channel.platform.say("ann", "question")
        await backup_done.wait()
        await original.until_idle()
    restored = open_backup(backup_path, channel)
    restored.on_message(handle_message)
    await restored.run(until_idle=True)
    assert channel.platform.texts() == ["answer"]
    assert await restored.state.counts() == {"sent": 1, "handled": 1}


async def test_preview_that_became_the_final_is_not_overwritten(database_url, backup_path):
    channel = create_qa(preview_interval=0.01)
    async with Messages(database_url, {"qa": channel}) as original, original.live("qa:ann") as live:
        await live.append("The start")
        await wait_until(lambda: live.phase == "previewing" and channel.platform.texts())
        await original.state.backup(backup_path)
        await live.append(" and the end")
    restored = open_backup(backup_path, channel)
    async with restored:
        await restored.wait(live.id)
        await restored.until_idle()
    assert channel.platform.texts() == ["The start and the end"]


async def test_interrupted_marking_is_finished_by_the_next_start(sqlite_url, backup_path, monkeypatch):
    channel = create_qa(**NO_RECONCILE)
    original = Messages(sqlite_url, {"qa": channel})
    await original.enqueue_many([original.draft(f"qa:{index}", "hello") for index in range(5)])
    await original.state.backup(backup_path)
    mark_page, page_numbers = restore._mark_page, iter(range(2))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(restore, "PAGE_SIZE", 2)
        patch.setattr(restore, "_mark_page", lambda *arguments: 1 / (1 - next(page_numbers)) and mark_page(*arguments))
        await open_backup(backup_path, channel).run(until_idle=True)
    restored = open_backup(backup_path, channel)
    await restored.run(until_idle=True)
    assert (await restored.state.counts(), channel.platform.texts()) == ({"unknown_after_send": 5}, [])


def test_mark_restored_covers_staged_rows_of_a_backup_made_by_other_means(sqlite_url, backup_path, tmp_path, capsys):
    channel = create_qa(**NO_RECONCILE)
    original = Messages(sqlite_url, {"qa": channel})
    original.enqueue_sync("qa:ann", "logged")
    engine = create_engine(sqlite_url)
    with engine.begin() as connection:
        original.enqueue_sync("qa:bob", "staged", connection=connection)
    engine.dispose()
    with closing(sqlite3.connect(engine.url.database)) as source, closing(sqlite3.connect(backup_path)) as copy:
        source.backup(copy)
    asyncio.run(original.run(until_idle=True))
    (config := tmp_path / "sendledger.toml").write_text(f'database = "sqlite:///{backup_path}"')
    with pytest.raises(SystemExit, match="0"):
        main(["mark-restored", "--config", str(config)])
    assert "2 waiting messages" in capsys.readouterr().out
    asyncio.run(open_backup(backup_path, channel).run(until_idle=True))
    assert sorted(channel.platform.texts()) == ["logged", "staged"]


async def test_backup_finishes_under_load_and_is_private(database_url, backup_path):
    messages, stop = Messages(database_url, {"qa": create_qa()}), threading.Event()
    await messages.enqueue_many([messages.draft("qa:ann", "x" * 2000) for _ in range(1000)])

    def enqueue_until_stopped():
        while not stop.is_set():
            messages.enqueue_sync("qa:bob", "load")

    writer = asyncio.create_task(asyncio.to_thread(enqueue_until_stopped))
    try:
        position = await messages.state.backup(backup_path)
    finally:
        stop.set()
        await writer
    assert stat.S_IMODE(backup_path.stat().st_mode) == 0o600
    assert [path.name for path in backup_path.parent.glob("*backup*")] == ["backup.db"]
    verification = await open_backup(backup_path, create_qa()).state.verify()
    assert (verification.problems, verification.events) == ([], position)
    assert position >= 1000
    with pytest.raises(InvalidInput, match="already exists"):
        await messages.state.backup(backup_path)


async def test_backup_is_restored_by_copy_and_stays_usable(sqlite_url, backup_path, database_url, tmp_path):
    original = Messages(f"sqlite:///{tmp_path / 'original.db'}", {"qa": (channel := create_qa(**NO_RECONCILE))})
    await original.enqueue("qa:ann", "waiting")
    await original.state.backup(backup_path)
    restored = Messages(database_url, {"qa": channel})
    await restored.state.copy_from(f"sqlite:///{backup_path}")
    for messages in (restored, open_backup(backup_path, channel)):
        await messages.run(until_idle=True)
        assert await messages.state.counts() == {"unknown_after_send": 1}


async def test_copy_makes_its_source_read_only(database_url, tmp_path):
    source = Messages(database_url, {"qa": (channel := create_qa())})
    await source.enqueue("qa:ann", "once")
    target = Messages(f"sqlite:///{tmp_path / 'target.db'}", {"qa": channel})
    await target.state.copy_from(database_url)
    await target.run(until_idle=True)
    second_target = Messages(f"sqlite:///{tmp_path / 'second.db'}")
    for write in (source.run(), source.enqueue("qa:ann", "lost"), second_target.state.copy_from(database_url)):
        with pytest.raises(IncompatibleStore, match=r"was copied to .*target\.db"):
            await write
    assert (channel.platform.texts(), await source.state.counts()) == (["once"], {"pending": 1})


async def test_failed_copy_leaves_its_source_writable(database_url, tmp_path):
    source = Messages(database_url, {"qa": create_qa()})
    await source.enqueue("qa:ann", "first")
    with pytest.raises(ZeroDivisionError):
        await Messages(f"sqlite:///{tmp_path / 'target.db'}").state.copy_from(database_url, lambda *_: 1 / 0)
    assert (await source.enqueue("qa:ann", "second")).status == "queued"


async def test_fallback_that_was_posted_after_the_backup_is_not_repeated(sqlite_url, backup_path):
    channel = create_qa(**SHORT_TIMEOUT)
    original = Messages(sqlite_url, {"qa": channel})
    await original.enqueue("qa:ann", "", attachments=[File(url := "https://example.com/a.png", kind="image")])
    await original.state.backup(backup_path)
    restored = open_backup(backup_path, channel)
    for messages in (original, restored):
        channel.platform.fail(create_rejection("invalid_payload"))
        await messages.run(until_idle=True)
    assert (await restored.state.counts(), channel.platform.texts()) == ({"sent": 1}, [url])


@pytest.mark.parametrize("has_fallback", [True, False])
@pytest.mark.parametrize("cause", ["expiry", "rejection"])
async def test_message_is_held_instead_of_failed_if_its_fallback_may_be_posted(
    sqlite_url, backup_path, cause, has_fallback
):
    channel = create_qa(**SHORT_TIMEOUT)
    original = Messages(sqlite_url, {"qa": channel})
    attachments = [File("https://example.com/a.png", kind="image")] if has_fallback else []
    await original.enqueue("qa:ann", "" if has_fallback else "plain", attachments=attachments)
    await original.state.backup(backup_path)
    channel.platform.fail(create_rejection("invalid_payload"))
    await original.run(until_idle=True)
    assert len(channel.platform.texts()) == has_fallback
    channel.platform.fail(create_rejection("permission"))
    restored = open_backup(backup_path, channel, runtime=Clock(offset_seconds=3 * 86400 if cause == "expiry" else 0))
    await restored.run(until_idle=True)
    assert await restored.state.counts() == {"unknown_after_send" if has_fallback else "failed": 1}


async def test_parts_after_one_that_was_skipped_are_not_repeated(sqlite_url, backup_path):
    channel = create_qa(**SMALL_TEXT_LIMIT | SHORT_TIMEOUT)
    original = Messages(sqlite_url, {"qa": channel})
    await original.enqueue("qa:ann", MULTIPART_TEXT, atomicity="best_effort_parts")
    await original.state.backup(backup_path)
    channel.platform.fail(create_rejection("permission"))
    await original.run(until_idle=True)
    assert channel.platform.texts() == PARTS[1:]
    await open_backup(backup_path, channel).run(until_idle=True)
    assert channel.platform.texts() == [*PARTS[1:], PARTS[0]]


async def test_live_reply_that_was_interrupted_in_the_backup_is_not_repeated(sqlite_url, backup_path):
    channel = create_qa(**SHORT_TIMEOUT, backoff=0.01)

    async def handle_message(inbound):
        if inbound.attempt > 1 and not backup_path.exists():
            await original.state.backup(backup_path)
        async with inbound.live() as live:
            if inbound.attempt == 1:
                raise RuntimeError("the first attempt fails")
            await live.finish("answer")

    original = Messages(sqlite_url, {"qa": channel})
    original.on_message(handle_message)
    async with original:
        channel.platform.say("ann", "question")
        await wait_until(channel.platform.texts)
        await original.until_idle()
    restored = open_backup(backup_path, channel)
    restored.on_message(handle_message)
    await restored.run(until_idle=True)
    assert channel.platform.texts() == ["answer"]
    assert await restored.state.counts() == {"unknown_after_send": 1, "handled": 1}


async def test_restored_message_is_reconciled_on_another_machine(sqlite_url, backup_path):
    channel = create_qa(**SHORT_TIMEOUT)
    original = Messages(sqlite_url, {"qa": channel})
    await original.enqueue("qa:ann", "waiting")
    await original.state.backup(backup_path)
    await open_backup(backup_path, channel, runtime=OtherMachineClock()).state.mark_restored()
    await asyncio.wait_for(open_backup(backup_path, channel).run(until_idle=True), TIMEOUT_SECONDS)
    assert channel.platform.texts() == ["waiting"]


async def test_preview_is_removed_if_the_backup_has_a_final_that_is_posted_separately(sqlite_url, backup_path):
    channel = create_qa(**SHORT_TIMEOUT, preview_interval=0.01, on_unknown="resend", label_repeats=False)
    async with Messages(sqlite_url, {"qa": channel}) as original, original.live("qa:ann") as live:
        await live.append("answer")
        await wait_until(lambda: live.phase == "previewing" and channel.platform.texts())
        channel.platform.fail(create_rejection("rate_limit", retry_after=60))
        await live.finish(fresh=True, timeout=0)
        await wait_until(lambda: channel.platform.calls.count(("send", "ann")) == 2)
        await original.state.backup(backup_path)
    restored = open_backup(backup_path, channel, runtime=Clock(offset_seconds=120))
    await restored.run(until_idle=True)
    assert channel.platform.texts() == ["answer"]


async def test_idempotency_window_is_not_trusted_if_the_clock_is_earlier_than_the_backup(sqlite_url, backup_path):
    channel = create_qa(**SHORT_TIMEOUT, reconcile=False, idempotency_window=60)
    original = Messages(sqlite_url, {"qa": channel})
    await original.enqueue("qa:ann", "waiting")
    await original.state.backup(backup_path)
    (clock := Clock()).jump(-3600)
    restored = open_backup(backup_path, channel, runtime=clock)
    await restored.run(until_idle=True)
    assert (await restored.state.counts(), channel.platform.texts()) == ({"unknown_after_send": 1}, [])


async def test_anchored_send_with_an_unconfirmed_placeholder_is_held(database_url, backup_path):
    """The placeholder may have been edited into the text since the backup, so posting another would repeat that."""
    channel = BlockingAdapter(PLACEHOLDER, **NO_RECONCILE)
    async with Messages(database_url, {"qa": channel}) as original:
        sending = asyncio.create_task(original.send("qa:ann", "hello", anchored=True))
        await channel.blocked.wait()
        await original.state.backup(backup_path)
        channel.proceed.set()
        assert (await sending).status == "sent"
    restored = open_backup(backup_path, channel)
    await restored.run(until_idle=True)
    assert channel.platform.texts() == ["hello"]
    assert await restored.state.counts() == {"unknown_after_send": 1}


async def test_label_of_resend_gives_no_part_the_key_of_another(database_url, backup_path):
    options = SMALL_TEXT_LIMIT | IDEMPOTENT | SHORT_TIMEOUT | {"on_unknown": "resend"}
    channel = create_qa(**options)
    original = Messages(database_url, {"qa": channel})
    await original.enqueue("qa:ann", MULTIPART_TEXT)
    await original.state.backup(backup_path)
    await original.run(until_idle=True)

    channel.platform.fail(create_rejection("permission"))
    restored = open_backup(backup_path, channel)
    await restored.run(until_idle=True)

    assert (channel.platform.texts(), await restored.state.counts()) == (PARTS, {"sent": 1})
