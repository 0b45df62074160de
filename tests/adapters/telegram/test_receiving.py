"""A Telegram bot in one process, with polling and with a webhook, against the fake server."""

import asyncio
import json
from contextlib import AsyncExitStack

import aiohttp
import pytest

from sendledger import Button, InvalidConfig, StoreUnavailable
from sendledger.adapters.telegram import Telegram, receiver
from sendledger.domain.channel import CursorMoved
from sendledger.domain.inbound.state import Received
from sendledger.domain.limits import MAX_WEBHOOK_BYTES
from sendledger.messages.injection import MessagesWithRuntime
from sendledger.replay.inbound import handler_context
from sendledger.store.event_store import EventStore
from tests.support.engines import FAST_RETRY, Clock
from tests.support.telegram_server import TOKEN, TelegramServer
from tests.support.wait import wait_until

SECRET = "only-telegram-knows"
DAY = 86400


async def echo(inbound):
    await inbound.reply(inbound.text)


@pytest.fixture
def create_bot(idle_clock, database_url, server):
    def build(handler=echo, *, fake_server=server, runtime=None, **options):
        channel = Telegram(
            fake_server.token, fake_server.url, **FAST_RETRY | {"rate_limit": False, "grace": 0} | options
        )
        messages = MessagesWithRuntime(database_url, {"tg": channel}, webhooks="127.0.0.1:0", lease=2, runtime=runtime)
        messages.on_message(handler)
        messages.on_action(handler)
        return messages

    return build


async def wait_for_texts(server, chat, *texts):
    await wait_until(lambda: len(server.texts(chat)) >= len(texts))
    assert server.texts(chat) == list(texts)


async def wait_for_polls(server, times=2):
    initial_count = len(server.calls("getUpdates"))
    await wait_until(lambda: len(server.calls("getUpdates")) >= initial_count + times)


async def wait_for_listener_error(messages):
    async def get_error():
        hearing = await messages.state.hearing("tg")
        return hearing and hearing.problem

    return await wait_until(get_error)


# Polling


async def test_polling_overrides_previous_allowed_updates(create_bot, server):
    server.updates.allowed = ["poll"]
    async with create_bot():
        await wait_until(lambda: "message_reaction" in server.updates.allowed)
        server.say(5, "hello")
        await wait_for_texts(server, 5, "hello")


async def test_unsupported_updates_are_recorded_and_do_not_block(create_bot, server):
    server.inject({"hologram": {"depth": 3}})
    server.inject({"message": {"chat": 5}})
    server.say(5, "half an emoji: \ud83d")
    server.say(5, "hello")
    async with create_bot() as messages:
        await wait_for_texts(server, 5, "hello")
        await wait_until(lambda: not server.updates.pending)
        dropped = [await messages.state.inbound(item.id) for item in await messages.state.list(status="dropped")]
    assert [item.dropped for item in dropped] == ["unsupported"] * 3
    assert [item.envelope.incoming.raw for item in dropped] == [None] * 3


async def test_cursor_is_scoped_to_its_bot(create_bot, server):
    server.say(5, "first bot")
    async with create_bot():
        await wait_until(lambda: not server.updates.pending)
        await wait_for_texts(server, 5, "first bot")
    async with TelegramServer("777:another-bot") as other, AsyncExitStack() as stack:
        other.say(5, "second bot")  # With the same update id, chat and message id.
        await stack.enter_async_context(create_bot(fake_server=other))
        await wait_for_texts(other, 5, "second bot")


@pytest.mark.parametrize("ack", ["after_record", "manual"])
async def test_expired_offset_does_not_confirm_update_with_lower_id(create_bot, server, monkeypatch, ack):
    monkeypatch.setattr(receiver, "POLL_SECONDS", 1)
    clock, week_elapsed = Clock(), asyncio.Event()

    async def reply_then_ack(inbound):
        await inbound.reply(inbound.text)
        await week_elapsed.wait()
        await inbound.ack()

    async with create_bot(reply_then_ack, runtime=clock, ack=ack) as messages:
        server.say(5, "before")
        await wait_for_texts(server, 5, "before")
        server.fail(502, method="getUpdates", times=10**6)
        server.updates.pending.clear()  # Telegram keeps an update for a day.
        await wait_for_listener_error(messages)
        clock.advance(8 * DAY)
        week_elapsed.set()
        await messages.until_idle()
        await wait_for_polls(server)
        server.updates.next_id = 20
        server.say(5, "after")
        server.faults.clear()
        await wait_for_texts(server, 5, "before", "after")


async def test_update_is_confirmed_after_its_cursor_expires(create_bot, server):
    server.say(5, "hello")
    server.fail(502, method="getUpdates", skip=1, times=10**6)
    async with create_bot() as messages:
        await wait_for_texts(server, 5, "hello")
        await wait_for_listener_error(messages)
    server.faults.clear()
    async with create_bot(runtime=Clock(DAY / 2)):
        await wait_until(lambda: not server.updates.pending)
    assert server.texts(5) == ["hello"]


@pytest.mark.parametrize("ack", ["after_dispatch", "after_durable_send", "manual"])
async def test_deferred_ack_holds_cursor_before_oldest_unfinished_event(create_bot, server, ack):
    proceed = asyncio.Event()

    async def block_one_chat(inbound):
        if inbound.text == "slow":
            await proceed.wait()
        await inbound.reply(inbound.text)
        if ack == "manual":
            await inbound.ack()

    ids = [server.say(chat, text)["update_id"] for chat, text in [(1, "quick"), (2, "slow"), (3, "quick")]]
    async with create_bot(block_one_chat, ack=ack):
        await wait_for_texts(server, 3, "quick")
        await wait_until(lambda: ids[0] not in server.updates.pending)
        await wait_for_polls(server, 1)
        assert list(server.updates.pending) == ids[1:]
        proceed.set()
        await wait_until(lambda: not server.updates.pending)
        await wait_for_texts(server, 2, "slow")
    assert server.texts(1) == server.texts(3) == ["quick"]


def fail_appends(monkeypatch, kind):
    append = EventStore.append

    def append_or_fail(store, changes):
        if any(isinstance(event, kind) for change in changes for event in change.events):
            raise StoreUnavailable("the disk is full")
        return append(store, changes)

    monkeypatch.setattr(EventStore, "append", append_or_fail)


@pytest.mark.parametrize("kind", [Received, CursorMoved])
async def test_no_update_is_confirmed_while_database_fails(create_bot, server, monkeypatch, kind):
    fail_appends(monkeypatch, kind)
    server.say(5, "hello")
    async with create_bot() as messages:
        assert "the disk is full" in await wait_for_listener_error(messages)
        await wait_for_polls(server)
        assert len(server.updates.pending) == 1
        assert (await messages.state.hearing("tg")).last_good_at is None
        monkeypatch.undo()
        await wait_until(lambda: not server.updates.pending)
        await wait_for_texts(server, 5, "hello")


async def test_concurrent_poller_is_reported_in_health(create_bot, server):
    async def poll_concurrently(session):
        while True:
            async with session.post(f"{server.url}/bot{TOKEN}/getUpdates", json={"timeout": 5}):
                pass

    async with aiohttp.ClientSession() as session, create_bot() as messages:
        polling = asyncio.create_task(poll_concurrently(session))
        error = await wait_for_listener_error(messages)
        polling.cancel()
    assert "409" in error and "other getUpdates request" in error
    assert server.concurrent_poll_count


async def test_existing_webhook_is_preserved_and_reported_in_health(create_bot, server):
    server.updates.set_webhook({"url": "https://elsewhere.invalid/hook"})
    async with create_bot() as messages:
        assert "webhook is active" in await wait_for_listener_error(messages)
    assert server.updates.webhook["url"] == "https://elsewhere.invalid/hook"


# Webhooks


@pytest.fixture
async def post():
    async with aiohttp.ClientSession() as session:

        async def post(messages, body, secret=SECRET):
            headers = {} if secret is None else {"X-Telegram-Bot-Api-Secret-Token": secret}
            url = f"http://127.0.0.1:{messages.webhook_port}/webhooks/tg"
            async with session.post(url, data=body, headers=headers) as response:
                return response.status

        yield post


@pytest.mark.parametrize(
    "settings",
    [
        {"webhook_url": "https://bot.invalid/webhooks/tg"},
        {"webhook_secret": ""},
        {"webhook_secret": "has spaces"},
        {"webhook_url": "bot.invalid", "webhook_secret": SECRET},
    ],
)
def test_invalid_webhook_settings_are_rejected(create_bot, settings):
    with pytest.raises(InvalidConfig, match="webhook_"):
        create_bot(**settings)


async def test_rejected_registration_is_retried_without_logging_secret(create_bot, server, caplog):
    server.fail(400, f"Bad Request: {SECRET}", method="setWebhook")
    async with create_bot(webhook_url="https://bot.invalid/webhooks/tg", webhook_secret=SECRET):
        assert (await wait_until(lambda: server.updates.webhook))["secret_token"] == SECRET
    assert "cannot register" in caplog.text and SECRET not in caplog.text


async def test_forged_oversized_and_malformed_webhooks_are_rejected(create_bot, server, post):
    async def generate_chunked_body():
        for _ in range(5):
            yield b" " * (MAX_WEBHOOK_BYTES // 4)

    update = json.dumps(server.say(5, "hello"))
    async with create_bot(webhook_secret=SECRET) as messages:
        for secret in (None, "", "wrong", SECRET[:-1], "é"):
            assert await post(messages, update, secret) == 401
        assert server.requests == []
        assert await post(messages, update + " " * MAX_WEBHOOK_BYTES) == 413
        assert await post(messages, generate_chunked_body()) == 413
        for body in (b"", b"{", b"\xff", b"[]", b"{}", b'{"update_id": "1"}', b"[" * 100_000):
            assert await post(messages, body) == 400
        assert await messages.state.list() == []


async def test_webhook_deduplicates_and_secret_alone_neither_registers_nor_polls(create_bot, server, post):
    update = json.dumps(server.say(5, "hello"))
    for _ in range(2):
        async with create_bot(webhook_secret=SECRET) as messages:
            assert await asyncio.gather(post(messages, update), post(messages, update)) == [200, 200]
            await messages.until_idle()
    assert server.texts(5) == ["hello"]
    assert {request.method for request in server.requests} == {"getMe", "sendMessage"}


async def test_webhook_returns_503_if_event_cannot_be_stored(create_bot, server, post, monkeypatch):
    fail_appends(monkeypatch, Received)
    async with create_bot(webhook_secret=SECRET) as messages:
        assert await post(messages, json.dumps(server.say(5, "hello"))) == 503


# Handlers


async def test_long_button_value_round_trips_and_query_is_answered(create_bot, server):
    value = "order-" + "9" * 300

    async def reply_with_value(inbound):
        await inbound.reply(inbound.value)

    async with create_bot(reply_with_value) as messages:
        await messages.send("tg:5", "Pick", buttons=[Button("This", value)])
        (posted,) = server.messages(5)
        server.press(5, posted["message_id"], posted["reply_markup"]["inline_keyboard"][0][0]["callback_data"])
        await wait_for_texts(server, 5, "Pick", value)
        await wait_until(lambda: not server.updates.presses)


async def test_typing_and_reply_to_file_stay_in_topic(create_bot, server):
    async def reply_with_file_content(inbound):
        await inbound.typing()
        await inbound.reply((await inbound.attachments[0].read()).decode())

    server.say(-1005, document=server.add_file("a.txt", b"contents"), message_thread_id=9, is_topic_message=True)
    async with create_bot(reply_with_file_content):
        await wait_for_texts(server, -1005, "contents")
    assert server.calls("sendChatAction")[0]["message_thread_id"] == server.messages(-1005)[0]["message_thread_id"] == 9


async def test_revoked_token_stops_typing_and_pauses_channel(create_bot, server, monkeypatch):
    monkeypatch.setattr(handler_context, "TYPING_AFTER_SECONDS", 0.01)
    monkeypatch.setattr(receiver.TelegramReceiver, "typing_duration_seconds", 0.02)
    is_paused = asyncio.Event()

    async def type_after_pause(inbound):
        await is_paused.wait()
        await inbound.typing()

    async def get_pause():
        return (await messages.state.channel("tg")).pause

    server.say(5, "hello")
    async with create_bot(type_after_pause) as messages:
        await wait_until(lambda: len(server.calls("sendChatAction")) > 1)
        server.revoke()
        assert (await wait_until(get_pause)).reason == "auth"
        is_paused.set()
        await wait_until(lambda: messages.state.list(status="handled"))
    assert [item.status for item in server.requests if item.method == "sendChatAction"].count(401) == 1


async def test_silent_fallback_batch_is_fully_delivered(create_bot, server):
    server.fail(429, method="sendMessage", skip=1)
    server.say(5, "NO_REPLY")

    async def reply_silently(inbound):
        await inbound.reply("NO_REPLY")

    async with create_bot(reply_silently, silent_fallback=["One", "Two", "Three"]):
        await wait_for_texts(server, 5, "One", "Two", "Three")
