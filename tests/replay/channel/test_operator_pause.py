"""An operator's pause stops every worker's calls, and only `resume` ends it."""

import asyncio

import pytest

from sendledger import InvalidInput, Messages
from sendledger.domain.channel import SNAPSHOT_INTERVAL, ChannelState, CooldownStarted, PausedByOperator
from tests.support.engines import create_qa, create_rejection
from tests.support.wait import wait_for_status, wait_until

pytestmark = pytest.mark.both_databases


async def test_pause_queues_sends_in_order_until_resume(start):
    messages = await start(channel := create_qa())
    assert [await messages.state.pause("qa", by=actor) for actor in ("ann", "bob")] == [True, False]
    results = [await messages.send("qa:ann", text) for text in ("one", "two")]
    await messages.until_idle()
    assert {(result.status, result.failure.detail) for result in results} == {
        ("queued", "the channel was paused by ann")
    }
    assert channel.platform.calls == []
    assert await messages.state.resume("qa")
    assert (await messages.send("qa:ann", "three")).status == "sent"
    assert channel.platform.texts() == ["one", "two", "three"]


async def test_pause_from_another_process_survives_a_restart_with_new_credentials(database_url, start, caplog):
    operator = Messages(database_url).state
    async with Messages(database_url, {"qa": create_qa()}) as messages:
        await operator.pause("qa")
        await wait_until(lambda: "qa: paused by operator" in caplog.text)
        queued = await messages.send("qa:ann", "hello")
    messages = await start(channel := create_qa(account="another"))
    await messages.until_idle()
    assert ((await messages.wait(queued.id)).status, channel.platform.calls) == ("queued", [])
    await operator.resume("qa")
    await wait_for_status(messages, queued.id, "sent")


async def test_successful_probe_ends_only_the_auth_pause(start):
    channel = create_qa()
    channel.platform.fail(create_rejection("auth"))
    channel.platform.fail(create_rejection("auth"), method="probe", times=float("inf"))
    messages = await start(channel)
    queued = await messages.send("qa:ann", "hello")
    await messages.state.pause("qa")
    channel.platform.clear_faults()

    async def has_auth_pause_ended():
        return (await messages.state.channel("qa")).pause is None

    await wait_until(has_auth_pause_ended)
    assert (await messages.wait(queued.id)).failure.detail == "the channel was paused by operator"
    assert (await messages.state.list_paused_channels(), channel.platform.texts()) == (["qa"], [])


async def test_pause_ends_the_wait_of_a_send_that_is_backing_off(start):
    channel = create_qa(backoff=600, max_backoff=600)
    channel.platform.fail(create_rejection("transient"))
    messages = await start(channel)
    sending = asyncio.create_task(messages.send("qa:ann", "hello", timeout=600))
    await wait_until(lambda: channel.platform.calls)
    await messages.state.pause("qa")
    assert (await sending).status == "queued"


async def test_direct_send_fails_at_once(start):
    messages = await start(channel := create_qa())
    await messages.state.pause("qa")
    result = await messages.send("qa:ann", "hello", durability="disabled")
    assert (result.status, channel.platform.calls) == ("failed", [])


async def test_paused_channel_receives_and_queues_replies(database_url):
    messages, statuses = Messages(database_url, {"qa": (channel := create_qa())}), []

    @messages.on_message
    async def echo(inbound):
        statuses.append((await inbound.reply(inbound.text)).status)

    await messages.state.pause("qa")
    async with messages:
        channel.platform.say("ann", "hello")
        assert await wait_until(lambda: statuses) == ["queued"]
        await messages.state.resume("qa")
        assert await wait_until(channel.platform.texts) == ["hello"]


async def test_unknown_channel_is_rejected(database_url, start):
    await start(create_qa())
    with pytest.raises(InvalidInput, match="did you mean 'qa'"):
        await Messages(database_url).state.pause("qaa")


def test_snapshot_keeps_the_pause():
    state = ChannelState("channel:qa", SNAPSHOT_INTERVAL, operator_pause=(pause := PausedByOperator(1.0, "ann")))
    snapshot, _ = state.record(CooldownStarted(2.0, 1.0))
    assert snapshot.create_state(state.id, 1).operator_pause == pause
