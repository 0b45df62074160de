"""A key that is used again after its message was pruned or erased."""

import pytest

from sendledger import KeyReused
from sendledger.store.mapper import encode
from tests.messages.admin.test_staged import stage_messages
from tests.messages.inbound.bots import Bot
from tests.store.helpers import run_sql
from tests.support.engines import Clock

pytestmark = pytest.mark.both_databases


async def send_through_each_entry_point(bot, text):
    """The status, or the error's name, from each entry point that takes the key `k`."""

    async def enqueue_sync():
        return bot.enqueue_sync("qa:ann", text, key="k")

    async def enqueue_many():
        return (await bot.enqueue_many([bot.draft("qa:ann", text, key="k")]))[0]

    async def stage():
        return stage_messages(bot, bot.database_url, [("qa:ann", text, {"key": "k"})])[0]

    async def stream():
        async with bot.live("qa:ann", key="k") as live:
            await live.append(text)
        return live.result

    outcomes = []
    sends = (bot.send("qa:ann", text, key="k"), bot.enqueue("qa:ann", text, key="k"))
    for call in (*sends, enqueue_sync(), enqueue_many(), stage(), stream()):
        try:
            outcomes.append((await call).status)
        except KeyReused:
            outcomes.append("KeyReused")
    return outcomes


@pytest.fixture
async def bot(database_url):
    async with Bot(database_url) as bot:
        bot.database_url = database_url
        await bot.send("qa:ann", "January", key="k")
        await bot.until_idle()
        yield bot


async def test_pruned_key_suppresses_the_same_text_and_rejects_new_text(bot):
    assert await bot.state.prune(Clock(offset_seconds=60).now()) == 1
    assert await send_through_each_entry_point(bot, "January") == ["suppressed"] * 6
    assert await send_through_each_entry_point(bot, "May") == ["KeyReused"] * 5 + ["failed"]
    assert bot.platform.texts() == ["January"]


async def test_erased_key_keeps_no_digest_and_reports_no_success(bot, database_url):
    await bot.state.erase("qa:ann")
    assert run_sql(database_url, "SELECT state FROM sendledger_events WHERE state LIKE '%%digest%%'") == []
    assert await send_through_each_entry_point(bot, "May") == ["failed"] * 6
    assert bot.platform.texts() == ["January"]


async def test_staged_row_with_a_pruned_key_and_new_text_becomes_a_failed_message(bot, database_url):
    [entry] = [entry async for entry in bot.state.feed(follow=False) if entry.topic == "outbound.intent_recorded"]
    id, state = entry.stream, encode(entry.event).decode()
    await bot.state.prune(Clock(offset_seconds=60).now())
    for stored in (state, state.replace("January", "May")):
        run_sql(database_url, f"INSERT INTO sendledger_staged (stream, state) VALUES ('{id}', '{stored}')")
    assert await bot.state.counts() == {"pruned": 1, "failed": 1}
    await bot.send("qa:ann", "later")
    assert await bot.state.counts() == {"pruned": 1, "failed": 1, "sent": 1}


async def test_broadcast_resumes_after_erase_and_prune_but_rejects_new_text(bot):
    await bot.broadcast(["qa:bob", "qa:cy"], "news", key="b")
    await bot.until_idle()
    await bot.state.erase("qa:bob")
    await bot.state.prune(Clock(offset_seconds=60).now())
    assert (await bot.broadcast(["qa:bob", "qa:cy", "qa:dee"], "news", key="b")).total == 1
    with pytest.raises(KeyReused):
        await bot.broadcast(["qa:cy"], "other news", key="b")
