import asyncio
import logging
from datetime import timedelta

import pytest

from sendledger import File, MessageErased, Messages
from sendledger.messages.injection import MessagesWithRuntime
from tests.messages.inbound.bots import Bot
from tests.store.helpers import run_sql
from tests.support.engines import BlockingAdapter, Clock, create_qa, create_rejection
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases


def read_database_files(directory):
    return b"".join(path.read_bytes() for path in directory.glob("ledger.db*") if path.is_file())


def list_logged_errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]


def interrupt(*_):
    raise InterruptedError


async def test_erase_removes_text_and_attachments_from_the_files_while_a_worker_runs(sqlite_url, tmp_path):
    secrets = [
        b"INBOUND-TEXT",
        b"INBOUND-NAME",
        b"INBOUND-BYTES",
        b"OUTBOUND-TEXT",
        b"OUTBOUND-BYTES",
        b"SECRET-KEY",
        b"annabel",
    ]
    shared = File(b"SHARED-BYTES")

    async def forward(inbound):
        await inbound.reply(inbound.text, attachments=[File(await inbound.attachments[0].read())])

    async with Bot(sqlite_url, forward) as bot:
        bot.platform.say("annabel", "INBOUND-TEXT", attachments=[bot.platform.upload(b"INBOUND-BYTES", "INBOUND-NAME")])
        await bot.wait_until_finished(1)
        await asyncio.gather(
            *(bot.send(f"qa:{to}", f"{text} " * 50) for to, text in [("annabel", "OUTBOUND-TEXT"), ("bob", "x")] * 30)
        )
        await bot.send("qa:annabel", key="SECRET-KEY", attachments=[File(b"OUTBOUND-BYTES" * 5000), shared])
        await bot.enqueue("qa:bob", attachments=[shared], send_at=timedelta(days=1))
        with pytest.raises(InterruptedError):
            await bot.state.rebuild(interrupt)
        assert all(secret in read_database_files(tmp_path) for secret in secrets)
        assert await bot.state.erase("qa:annabel", dry_run=True) == await bot.state.erase("qa:annabel") == 33
        assert [secret for secret in secrets if secret in read_database_files(tmp_path)] == []
        assert run_sql(sqlite_url, "SELECT data FROM sendledger_blobs") == [(b"SHARED-BYTES",)]
        assert (await bot.state.verify()).ok
        assert await bot.state.counts() == {"erased": 33, "sent": 30, "pending": 1}


async def test_erased_key_and_redelivery_have_no_effect(database_url):
    async with Bot(database_url) as bot:
        update = bot.platform.say("ann", "hi")
        await bot.wait_until_finished(1)
        first = await bot.send("qa:ann", "one", key="k")
        await bot.state.erase("qa:ann", by="dpo")
        await bot.state.rebuild()
        bot.platform.redeliver(update)
        for result in (await bot.send("qa:ann", "one", key="k"), bot.enqueue_sync("qa:ann", "other", key="k")):
            assert (result.status, result.id) == ("failed", first.id)
        async with bot.live("qa:ann", key="k") as live:
            await live.append("streamed")
        bot.platform.say("ann", "anew")
        await bot.wait_for_posts(3)
    assert (bot.received_texts, bot.platform.texts()) == (["hi", "anew"], ["re: hi", "one", "re: anew"])
    assert [(step.status, step.by) for step in (await bot.state.timeline(first.id)).steps] == [("erased", "dpo")]
    with pytest.raises(MessageErased):
        await bot.state.get(first.id)


async def test_worker_drops_erased_jobs_and_continues(start, caplog):
    messages = await start(channel := BlockingAdapter("in flight"))
    pending_results = asyncio.gather(messages.send("qa:ann", "in flight"), messages.send("qa:ann", "queued"))
    await channel.blocked.wait()
    await wait_until(lambda: messages.state.list(status="pending"))
    assert await messages.state.erase("qa:ann") == 2
    assert [result.status for result in await pending_results] == ["suppressed"] * 2
    channel.proceed.set()
    assert (await messages.send("qa:ann", "later")).status == "sent"
    assert (channel.platform.texts(), list_logged_errors(caplog)) == (["in flight", "later"], [])
    assert (await messages.state.verify()).ok


async def test_erase_during_a_handler_does_not_block_the_cursor(database_url, caplog):
    proceed = asyncio.Event()
    async with Bot(database_url, lambda _: proceed.wait(), ack="after_dispatch") as bot:
        update = bot.platform.say("ann", "one")
        await wait_until(lambda: bot.received_texts)
        await bot.state.erase("qa:ann")
        proceed.set()
        bot.platform.say("ann", "two")
        await wait_until(lambda: len(bot.received_texts) > 1 and bot.platform.is_confirmed(update))
    assert (bot.received_texts, list_logged_errors(caplog)) == (["one", "two"], [])


async def test_prune_removes_only_old_finished_messages(database_url):
    async with MessagesWithRuntime(
        database_url, {"qa": (channel := create_qa())}, runtime=(clock := Clock())
    ) as messages:
        for key in ("old", "to be edited"):
            await messages.send("qa:ann", key, key=key)
        await messages.edit("to be edited", "later", key="edit", send_at=timedelta(days=9))
        channel.platform.fail(create_rejection("permission"), times=2)
        for key in ("failed", "touched since"):
            await messages.send("qa:ann", key, key=key)
        await messages.until_idle()
        clock.jump(1000)
        await messages.state.cancel("touched since")
        await messages.send("qa:ann", "new", key="new")
        await messages.until_idle()
    assert await messages.state.prune(clock.now() - 500) == 1
    assert [summary.key for summary in await messages.state.list()] == [
        None,
        "to be edited",
        "edit",
        "failed",
        "touched since",
        "new",
    ]
    assert (await messages.enqueue("qa:ann", "old", key="old")).status == "suppressed"
    assert (await messages.state.verify()).ok


async def test_unreadable_message_is_erased(database_url):
    messages = Messages(database_url, {"qa": create_qa()})
    await messages.enqueue("qa:ann", "secret", attachments=[File(b"data")])
    run_sql(database_url, "UPDATE sendledger_events SET topic = 'outbound.held'")
    assert await messages.state.erase("qa:ann") == 1
    assert run_sql(database_url, "SELECT digest FROM sendledger_blobs") == []
    assert (await messages.state.verify()).ok


async def test_prune_keeps_the_replies_of_a_dead_letter(database_url):
    async def handler(inbound):
        await inbound.reply("one")
        await inbound.give_up("a bug")

    async with Bot(database_url, handler) as bot:
        bot.platform.say("ann", "hi")
        assert await bot.wait_for_outcomes(1) == ["dead_letter"]
        assert await bot.state.prune(Clock(offset_seconds=60).now()) == 0


async def test_prune_keeps_the_edits_that_a_pending_edit_needs(database_url):
    async with Messages(database_url, {"qa": create_qa()}) as messages:
        sent = await messages.send("qa:ann", "one")
        await messages.edit(sent, "two")
        await messages.edit(sent, "three", send_at=timedelta(hours=1))
        await messages.until_idle()
        assert await messages.state.prune(Clock(offset_seconds=60).now()) == 0
