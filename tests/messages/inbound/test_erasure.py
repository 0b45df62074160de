"""A handler whose conversation is erased while it runs records and sends nothing afterwards."""

import asyncio
from contextlib import suppress

import pytest
from sqlalchemy import select

from sendledger import MessageErased, Messages, Reply
from sendledger.adapters import Incoming, Sender, Target
from sendledger.domain.tombstone import Erased
from sendledger.messages.client import get_engine
from sendledger.projections.listing import Pager
from sendledger.store.schema import events
from tests.support.engines import Clock, create_qa, list_calls

pytestmark = pytest.mark.both_databases

TEXT = "a private first paragraph\n\nand a private second one"


async def assert_only_tombstones_remain(messages):
    await messages.until_idle()
    query = select(events.c.topic).where(~events.c.topic.startswith("channel.")).distinct()
    topics = get_engine(messages).sync_store.database.read(lambda session: session.run_once(query))
    assert [topic for (topic,) in topics] == [Erased.TOPIC]


async def send_reply(inbound):
    return (await inbound.reply(TEXT)).status


async def enqueue_reply(inbound):
    return (await inbound.reply(TEXT, timeout=0)).status


async def send_live_reply(inbound):
    async with inbound.live() as live:
        await live.append(TEXT)
    return live.result.status


async def send_reply_after_progress(inbound):
    await inbound.progress(TEXT)
    return await send_reply(inbound)


async def ask_question(inbound):
    with pytest.raises(MessageErased):
        await inbound.ask(TEXT)
    return "suppressed"


@pytest.mark.parametrize("settings", [{}, {"live": "block", "block_size": 10, "ack": "after_durable_send"}], ids=str)
@pytest.mark.parametrize(
    "respond", [send_reply, enqueue_reply, send_live_reply, send_reply_after_progress, ask_question]
)
async def test_reply_after_erasure_is_not_recorded_or_sent(start, respond, settings):
    started, erased, status = asyncio.Event(), asyncio.Event(), asyncio.Future()

    async def handler(inbound):
        started.set()
        await erased.wait()
        status.set_result(await respond(inbound))

    bot = await start(handler, **settings)
    bot.platform.say("ann", "hi")
    await started.wait()
    assert await bot.state.erase("qa:ann") == 1
    erased.set()
    assert await asyncio.wait_for(status, 30) == "suppressed"
    await assert_only_tombstones_remain(bot)
    assert list_calls(bot.channel) == []


async def test_block_after_erasure_is_not_recorded_or_sent(start):
    finished = asyncio.Event()

    async def handler(inbound):
        with suppress(MessageErased):
            async with inbound.live(mode="block") as live:
                await bot.state.erase("qa:ann")
                await live.append(TEXT)
        finished.set()

    bot = await start(handler, block_size=10)
    bot.platform.say("ann", "hi")
    await asyncio.wait_for(finished.wait(), 30)
    await assert_only_tombstones_remain(bot)
    assert list_calls(bot.channel) == []


async def test_bridge_send_context_after_erasure_is_not_recorded_or_sent(database_url):
    messages, statuses = Messages(database_url, {"qa": (channel := create_qa())}), []

    async def handler(turn):
        await messages.state.erase("qa:ann")
        async with turn.send_context(TEXT):
            pass
        statuses.extend(delivery.status for delivery in turn.deliveries)

    bridge = messages.bridge("qa", handler, durable=True)
    async with messages:
        with pytest.raises(MessageErased):
            await bridge.run_inbound(Incoming("1", "message", Target("direct", "ann"), Sender("ann")))
        await assert_only_tombstones_remain(messages)
    assert (statuses, list_calls(channel)) == (["handled_no_send"], [])


async def test_erase_removes_reply_committed_after_its_listing(start, monkeypatch):
    loop, inbound_future, erased = asyncio.get_running_loop(), asyncio.Future(), asyncio.Event()
    read_page, statuses = Pager.read_page, []

    async def handler(inbound):
        inbound_future.set_result(inbound)
        await erased.wait()

    def reply_after_listing(pager, session):
        page = read_page(pager, session)
        if not statuses and any(summary.id == inbound.id for summary in page):
            statuses.append(asyncio.run_coroutine_threadsafe(send_reply(inbound), loop).result(30))
        return page

    bot = await start(handler)
    bot.platform.say("ann", "hi")
    inbound = await inbound_future
    monkeypatch.setattr(Pager, "read_page", reply_after_listing)
    assert (await bot.state.erase("qa:ann"), statuses) == (2, ["sent"])
    erased.set()
    await assert_only_tombstones_remain(bot)


async def test_reply_to_a_pruned_message_is_sent(start):
    async def handler(inbound):
        inbound_id.set_result(inbound.id)

    inbound_id = asyncio.Future()
    bot = await start(handler)
    bot.platform.say("ann", "hi")
    relation = Reply(inbound=await inbound_id)
    await bot.until_idle()
    assert await bot.state.prune(Clock(offset_seconds=60).now()) == 1
    assert (await bot.send("qa:ann", "late reply", relation=relation, key="late")).status == "sent"
    assert (await bot.send("qa:ann", "late reply", relation=relation, key="late")).status == "sent"
    assert bot.platform.texts() == ["late reply"]
