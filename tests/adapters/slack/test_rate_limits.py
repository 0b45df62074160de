"""Backfill and reconciliation under Slack's limits on reading history."""

import asyncio
import time
from itertools import cycle

import pytest

from sendledger.adapters.slack import socket_mode
from tests.adapters.slack.fake_server import APP_TOKEN, CHANNEL_ID, DIRECT
from tests.adapters.slack.test_receiving import create_bot
from tests.adapters.slack.test_sending import send_with_lost_response, start_thread
from tests.support.fake_server import ErrorResponse
from tests.support.wait import wait_for_status, wait_until


def reject_history_calls(server, pattern, retry_after):
    """Respond with 429 to the history calls for which the repeated `pattern` is true."""
    rejections = cycle(pattern)

    async def apply_limit():
        if next(rejections):
            raise ErrorResponse(429, {"ok": False, "error": "ratelimited"}, {"Retry-After": str(retry_after)})

    server.before_history_page = apply_limit


@pytest.mark.parametrize("blocker", ["no response", "rate limit"])
async def test_command_is_acked_while_the_backfill_of_300_chats_is_blocked(create_engine, server, blocker):
    server.chats |= {f"C{number}": {} for number in range(298)}
    server.before_history_page = asyncio.Event().wait
    if blocker == "rate limit":
        reject_history_calls(server, [True], 600)
    received = []
    async with create_bot(create_engine, received):
        await wait_until(lambda: server.calls("conversations.history"))
        await server.run_command("C297", "/deploy", "")
        await wait_until(lambda: server.acks and received)
        assert len(server.calls("conversations.history")) == 1


@pytest.mark.usefixtures("idle_clock")
async def test_health_shows_a_rate_limited_backfill_until_it_ends(create_engine, server):
    reject_history_calls(server, [True], 0.01)
    messages = create_bot(create_engine, [], app_token=APP_TOKEN, lease=2)

    async def get_problem():
        return (health := await messages.state.hearing("slack")) and health.problem

    async def is_healthy():
        return not await get_problem()

    async with messages:
        assert "delayed (rate_limit); chats remaining: 2" in await wait_until(get_problem)
        server.before_history_page = None
        await wait_until(is_healthy)


async def test_backfill_continues_at_the_rate_limited_page(create_engine, server):
    received, missed = [], [f"missed {number}" for number in range(50)]
    async with create_bot(create_engine, received):
        await wait_until(lambda: server.sockets)
    for text in missed:
        await server.say(DIRECT, text)
    reject_history_calls(server, [True, False], 0.01)
    async with create_bot(create_engine, received):
        await wait_until(lambda: len(received) == len(missed))
    assert [event.body.text for event in received] == missed


@pytest.mark.parametrize("posted", [True, False])
async def test_reconciliation_continues_for_more_pages_than_max_checks(create_engine, server, posted):
    async def fill_history():
        for _ in range(15 * 12):
            await server.say(CHANNEL_ID, "later")
        reject_history_calls(server, [True, False], 0.01)

    await send_with_lost_response(
        create_engine, server, CHANNEL_ID, "once", posted=posted, before_recovery=fill_history
    )
    assert len(server.shown(CHANNEL_ID)) == 1


@pytest.mark.usefixtures("idle_clock")
async def test_health_shows_the_cooldown_of_a_reconciliation(create_engine, server):
    reject_history_calls(server, [True], 600)
    server.fail(drop=True, posted=True)
    async with create_engine(lease=2) as messages:
        await messages.enqueue(f"slack:{CHANNEL_ID}", "once")

        async def has_cooldown():
            return (await messages.state.get_health())["slack"].cooldown_seconds > 500

        await wait_until(has_cooldown)


async def test_announced_reconnect_needs_no_backfill(create_engine, server, monkeypatch):
    monkeypatch.setattr(socket_mode, "OVERLAP_SECONDS", 0.01)
    received = []
    async with create_bot(create_engine, received):
        await wait_until(lambda: len(server.calls("conversations.history")) == 2)
        (first,) = server.sockets
        await first.send_json({"type": "disconnect", "reason": "warning"})
        await wait_until(lambda: server.sockets and first not in server.sockets)
        await server.say(DIRECT, "after")
        await wait_until(lambda: received)
        assert len(server.calls("users.conversations")) == 1
        await server.close_sockets(1011)
        await wait_until(lambda: len(server.calls("users.conversations")) == 2)


@pytest.mark.usefixtures("idle_clock")
async def test_backfill_yields_to_a_rate_limited_reconciliation(create_engine, server):
    call_times, retry_after = [], 0.5

    async def reject_first_call():
        call_times.append(time.monotonic())
        if len(call_times) == 1:
            raise ErrorResponse(429, {"ok": False, "error": "ratelimited"}, {"Retry-After": str(retry_after)})

    async with create_bot(create_engine, [], app_token=APP_TOKEN, timeout=1, settle=0.1) as messages:
        await wait_until(lambda: len(server.calls("conversations.history")) == 2)
        server.before_history_page = reject_first_call
        server.fail_with_code("fatal_error", posted=True)
        id = (await messages.enqueue(f"slack:{CHANNEL_ID}", "once")).id
        await wait_until(lambda: server.calls("conversations.history")[-1].status == 429)
        await server.close_sockets(1011)
        await wait_for_status(messages, id, "sent")
        await wait_until(lambda: len(call_times) >= 4)
    assert call_times[1] - call_times[0] >= retry_after


async def test_backfill_reads_a_thread_whose_root_has_no_latest_reply(create_engine, server):
    received, root = [], await start_thread(server)
    async with create_bot(create_engine, received):
        await wait_until(lambda: server.sockets)
    await server.say(CHANNEL_ID, "missed", thread_ts=root)
    del server.chats[CHANNEL_ID][root]["latest_reply"]
    server.chats[CHANNEL_ID][root]["reply_count"] = 1
    async with create_bot(create_engine, received):
        await wait_until(lambda: received)
    assert [event.body.text for event in received] == ["missed"]
