import asyncio
import gc
import weakref
from itertools import count

import aiohttp
import pytest

from sendledger.adapters import Body, Incoming, Sender, Target
from sendledger.adapters.qa import QAPlatform
from sendledger.domain.errors import StoreError
from sendledger.store import async_event_store
from sendledger.store.event_store import EventStore
from tests.messages.inbound.bots import Bot, answer, ignore
from tests.support.engines import IDEMPOTENT, Clock, create_rejection, get_event_types
from tests.support.processes import KILLED, CrashAt, run_worker
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases

ACKED_FROM = {"immediate": 0, "after_record": 0, "after_durable_send": 1, "manual": 2, "after_dispatch": 3}
"""The first step at which the event is acked: 0 handler start, 1 reply, 2 `ack()` under `manual`, 3 handler end."""


def reply_then_ack(policy, on_step=None):
    async def handler(inbound):
        for step in (lambda: answer(inbound), inbound.ack if policy == "manual" else None, None):
            if on_step:
                await on_step(inbound)
            if step:
                await step()

    return handler


@pytest.mark.parametrize("policy", ACKED_FROM)
async def test_ack_policy_sets_when_platform_is_acked(start, policy):
    acked = []

    async def check_ack(inbound):
        acked.append((await bot.state.inbound(inbound.id)).acked)
        if acked[-1]:
            await wait_until(lambda: bot.platform.is_confirmed(update))
        else:
            # The second marker is fetched by a poll that would have acknowledged the update.
            for _ in range(2):
                event_count = len(await bot.list_events())
                bot.platform.say("marker", kind="hologram")
                await bot.wait_for_events(event_count + 1)
            assert not bot.platform.is_confirmed(update)

    bot = await start(reply_then_ack(policy, check_ack))
    update = bot.platform.say("ann", "hi", ack=policy)
    event, *_ = await bot.wait_until_finished(1)
    assert acked == [step >= ACKED_FROM[policy] for step in range(3)]
    await wait_until(lambda: bot.platform.is_confirmed(update))
    [ack] = [entry.event for entry in await bot.state.history(event.id) if entry.type == "acked"]
    assert (ack.policy, ack.reason) == (policy, "webhook_timeout" if policy == "immediate" else None)


def create_crashing_bot(database_url, path, policy, later=0):
    return Bot(database_url, reply_then_ack(policy), path=path, ack=policy, runtime=Clock(later), **IDEMPOTENT)


async def receive_until_crash(database_url, path, policy, step):
    """Crash before or after the commit of the ack, or the poll that sends it to the platform."""
    crash, append, poll = CrashAt(step), EventStore.append, QAPlatform.poll
    bot = create_crashing_bot(database_url, path, policy)

    def wrap(action, is_crash_point):
        def wrapper(*arguments):
            count_step = crash.step if is_crash_point(*arguments) else lambda: None
            count_step()
            outcome = action(*arguments)
            count_step()
            return outcome

        return wrapper

    def contains_ack(_, changes):
        return any(event.TOPIC == "inbound.acked" for change in changes for event in change.events)

    EventStore.append = wrap(append, contains_ack)
    QAPlatform.poll = wrap(poll, lambda platform, account, cursor: cursor > 0)
    async with bot:
        await asyncio.Event().wait()


@pytest.mark.parametrize("policy", ACKED_FROM)
@pytest.mark.parametrize("step", [1, 2, 4], ids=["before the ack", "after the ack", "after the platform is told"])
async def test_crash_around_ack_loses_and_duplicates_nothing(database_url, tmp_path, policy, step):
    path = tmp_path / "chats.jsonl"
    bot = create_crashing_bot(database_url, path, policy, later=60)
    update = bot.platform.say("ann", "hi")
    assert await run_worker(receive_until_crash, database_url, path, policy, step) == KILLED

    events = await bot.list_events()
    assert any(event.acked for event in events) == (step > 1)
    assert bot.platform.is_confirmed(update) == (step == 4)
    if policy in ("after_durable_send", "manual", "after_dispatch"):
        assert len(await bot.state.replies(events[0].id)) == 1
    if policy == "after_dispatch":
        assert (events[0].status == "handled") == (step > 1)

    async with bot:
        assert await bot.wait_for_outcomes(1) == ["handled"]
        await wait_until(lambda: bot.platform.is_confirmed(update))
    assert bot.platform.texts() == ["re: hi"]


async def test_no_ack_while_database_rejects_writes(start, monkeypatch):
    bot, rejections = await start(), count()

    def reject(*_):
        next(rejections)
        raise StoreError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(EventStore, "append", reject)
        update = bot.platform.say("ann", "hi")
        await wait_until(lambda: len(bot.platform.calls) > 4)
        assert next(rejections) > 0
        assert (bot.platform.is_confirmed(update), bot.received_texts) == (False, [])
    await bot.wait_until_finished(1)
    assert bot.platform.texts() == ["re: hi"]


async def test_cursor_stops_before_oldest_unfinished_event(start):
    proceed = asyncio.Event()

    async def handler(inbound):
        if inbound.text == "slow":
            await proceed.wait()

    bot = await start(handler, ack="after_dispatch")
    updates = [bot.platform.say(chat, chat) for chat in ("early", "slow", "late")]
    await wait_until(lambda: bot.platform.is_confirmed(updates[0]) and len(bot.received_texts) == 3)
    assert [bot.platform.is_confirmed(update) for update in updates] == [True, False, False]
    proceed.set()
    await wait_until(lambda: bot.platform.is_confirmed(updates[2]))
    assert len(bot.received_texts) == 3


async def test_ack_is_idempotent_and_nack_cannot_undo_it(start):
    async def handler(inbound):
        await inbound.ack()
        await inbound.ack()
        await inbound.nack("too late")

    bot = await start(handler, ack="manual")
    bot.platform.say("ann", "hi", ack="after_record")
    [event] = await bot.wait_until_finished(1)
    assert await get_event_types(bot, event.id) == ["received", "handler_started", "acked", "handled"]


async def test_manual_policy_needs_explicit_ack(start):
    bot = await start(ignore, ack="manual")
    update = bot.platform.say("ann", "hi")
    [event] = await bot.wait_until_finished(1)
    assert (event.status, event.acked, bot.platform.is_confirmed(update)) == ("handled", False, False)


async def post_webhook(bot, update, secret="hush-hush"):
    url = f"http://127.0.0.1:{bot.webhook_port}/webhooks/qa"
    async with aiohttp.request("POST", url, json=update.raw, headers={"X-QA-Secret": secret}) as response:
        return response.status


async def test_nack_requests_redelivery_and_fails_attempt(start):
    async def handler(inbound):
        await (inbound.nack("not yet") if inbound.attempt == 1 else answer(inbound))

    bot = await start(handler, ack="after_dispatch", webhook_secret="hush-hush")
    update = bot.platform.say("ann", "hi")
    assert [
        await post_webhook(bot, update, "wrong"),
        await post_webhook(bot, update),
        await post_webhook(bot, update),
    ] == [401, 503, 200]
    [event] = await bot.wait_until_finished(1)
    assert (event.counted_failures, bot.platform.texts()) == (1, ["re: hi"])


async def test_redelivery_during_handler_is_acked_and_deduplicated(start):
    proceed = asyncio.Event()

    async def handler(inbound):
        await proceed.wait()
        await answer(inbound)

    bot = await start(handler, webhook_secret="hush-hush")
    update = bot.platform.say("ann", "hi")
    assert [await post_webhook(bot, update), await post_webhook(bot, update)] == [200, 200]
    proceed.set()
    await bot.wait_until_finished(1)
    assert (bot.received_texts, bot.platform.texts()) == (["hi"], ["re: hi"])


@pytest.mark.usefixtures("idle_clock")
async def test_listener_health_has_last_poll_and_error(start):
    bot = await start(lease=0.8)
    await wait_until(lambda: bot.platform.calls)
    bot.platform.fail(create_rejection("conflict"), method="poll", times=float("inf"))
    bot.platform.say("ann", "hi")

    async def get_failing_health():
        return hearing if (hearing := await bot.state.hearing("qa")) and hearing.problem else None

    hearing = await wait_until(get_failing_health)
    assert "conflict" in hearing.problem
    assert hearing.last_good_at is not None
    bot.platform.clear_faults()
    assert await bot.wait_for_outcomes(1) == ["handled"]


def create_message(number, text="hi", cursor=None):
    return Incoming(str(number), "message", Target("direct", "ann"), Sender("ann"), Body(text), cursor=cursor)


async def test_cursor_passes_events_acked_out_of_order_without_polling_the_database(create_bot, monkeypatch):
    async def are_others_handled():
        return (await bot.state.counts()).get("handled") == 19

    async def finish_first_event_last(inbound):
        await wait_until(are_others_handled if inbound.event.event_id == "0" else lambda: inboxes)

    async def listen(inbox):
        await inbox.deliver([create_message(number, cursor=str(number + 1)) for number in range(20)])
        inboxes.append(inbox)
        await asyncio.Event().wait()

    monkeypatch.setattr(async_event_store, "POLL_SECONDS", 3600)
    monkeypatch.setattr(async_event_store, "BUSY_POLL_COUNT", 0)
    bot, inboxes = create_bot(finish_first_event_last, ack="after_dispatch", dispatch="concurrent"), []
    bot.channel.receiver.listen = listen
    async with bot:
        await wait_until(lambda: inboxes and inboxes[0].cursor() == "20")
    assert len(bot.received_texts) == 20


async def test_listener_without_a_cursor_frees_acked_events(create_bot):
    class TrackedText(str):
        __slots__ = ("__weakref__",)

    def create_tracked_message(number):
        references.append(weakref.ref(text := TrackedText("hi")))
        return create_message(number, text)

    async def listen(inbox):
        for number in range(2):
            await inbox.deliver([create_tracked_message(number)])
        await asyncio.Event().wait()

    def is_first_event_freed():
        gc.collect()
        return references[0]() is None

    bot, references = create_bot(ignore, ack="after_dispatch"), []
    bot.channel.receiver.listen = listen
    async with bot:
        assert await bot.wait_for_outcomes(2) == ["handled", "handled"]
        await wait_until(is_first_event_freed)
