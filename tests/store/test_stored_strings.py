"""Strings that are stored data. The expected values are those that format 1 ledgers and chats already contain.

A message id is a hash of its key, so a changed key or id sends the same message again after an upgrade.
"""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest
from aiogram import Bot, Dispatcher
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import TelegramAPIServer
from aiogram.exceptions import TelegramAPIError

from sendledger import Button, Messages
from sendledger.adapters import Incoming, Sender, Target
from sendledger.adapters.qa import QA
from sendledger.messages.aiogram import run_polling
from sendledger.ops.cli import main
from tests.store.helpers import run_sql
from tests.support.engines import FAST_RETRY
from tests.support.telegram_server import TOKEN, TelegramServer
from tests.support.wait import wait_until

EVENT = Incoming("1", "message", Target("direct", "ann"), Sender("ann"))
INBOUND_ID = "e3414339a3d33d713e24d33f"
ORDER_ID = "ad1ea375828c0190dda22cae"
"""The id of the message to `qa:ann` with the key `order-42`."""
THREAD_ORDER_ID = "322f38089646f5c9d2d1da42"


def create_messages(database_url, **settings):
    channel = QA(**FAST_RETRY | {"preview_interval": 0.01} | settings)
    return Messages(database_url, {"qa": channel}), channel.platform


async def get_ids_by_key(messages):
    return {summary.key: summary.id for summary in await messages.state.list(direction="outbound")}


async def handle_event(messages, handler):
    messages.on_message(handler)
    async with messages:
        await messages.receive("qa", EVENT)
        await messages.until_idle()


@pytest.mark.parametrize(
    ("address", "key", "expected_id"),
    [
        ("qa:ann", "order-42", ORDER_ID),
        ("qa:#room/7", "commandé", THREAD_ORDER_ID),
    ],
)
async def test_message_id_is_derived_from_address_and_key(database_url, address, key, expected_id):
    messages, _ = create_messages(database_url)
    assert (await messages.enqueue(address, "text", key=key)).id == expected_id


async def test_idempotency_keys_of_parts_and_previews(database_url):
    messages, platform = create_messages(database_url, text_limit=40)
    async with messages:
        await messages.send("qa:ann", "\n\n".join(["a paragraph that fills one message"] * 2), key="order-42")
        async with messages.live("qa:#room/7", key="commandé") as live:
            await live.append("preview")
            await wait_until(lambda: platform.shown("#room"))
    assert [post.key for post in platform.shown()] == [f"{ORDER_ID}-0", f"{ORDER_ID}-1", f"{THREAD_ORDER_ID}--1"]


async def test_reply_keys(database_url):
    async def reply(inbound):
        await inbound.reply("first")
        await inbound.reply("named", name="summary")
        await inbound.reply("scheduled", send_at=timedelta(days=1), timeout=0)
        await inbound.reply("second")

    messages, _ = create_messages(database_url)
    await handle_event(messages, reply)
    assert await get_ids_by_key(messages) == {
        f"{INBOUND_ID}:1": "2846d663052b04baab0797b8",
        f"{INBOUND_ID}:named:summary": "a129057105748da187589e92",
        f"{INBOUND_ID}:named:scheduled:1": "e6775437f7f139316b063885",
        f"{INBOUND_ID}:2": "812cc91ccef905a16dff2d0f",
    }


async def test_failure_notice_key(database_url):
    async def fail(inbound):
        raise ValueError

    messages, _ = create_messages(database_url, handler_attempts=1)
    await handle_event(messages, fail)
    assert await get_ids_by_key(messages) == {f"{INBOUND_ID}:notice": "24b779273f409226844c4eba"}


@pytest.mark.parametrize(("name", "code"), [(None, "66e9bb"), ("deploy", "82bcc3")])
async def test_approval_key_tag_and_button_values(database_url, name, code):
    messages, platform = create_messages(database_url, grace=0)

    @messages.on_message
    async def ask(inbound):
        await inbound.ask("Proceed?", name=name)

    async with messages:
        await messages.receive("qa", EVENT)
        [shown] = await wait_until(platform.shown)
    assert [summary.key for summary in await messages.state.list(tag=f"approval:{code}")] == [
        f"{INBOUND_ID}:ask:{code}"
    ]
    assert [button.value for button in shown.buttons[0]] == [f"yes {code}", f"no {code}"]


async def test_bridge_context_key_and_failure_text(database_url):
    async def fail_in_context(turn):
        async with turn.send_context("text"):
            raise ValueError

    messages, _ = create_messages(database_url)
    bridge = messages.bridge("qa", fail_in_context)
    async with messages:
        with pytest.raises(ValueError):
            await bridge.run_inbound(EVENT)
    reply = await messages.state.get(f"{INBOUND_ID}:context:1")
    assert (reply.id, reply.failure.detail) == ("a34efbab24be86ef0a2dbdbb", "its send context raised ValueError")


async def test_block_keys(database_url):
    messages, _ = create_messages(database_url, block_size=5)
    async with messages, messages.live("qa:ann", key="order-42", mode="block") as live:
        await live.append("first block\n\n")
        await live.append("second block\n\nend")
    assert await get_ids_by_key(messages) == {
        "order-42": ORDER_ID,
        f"{ORDER_ID}:block:0:5f8565654ecf5d042d84b459": "59a6444b6e344e3875ba9aa7",
        f"{ORDER_ID}:block:1:a655eeaf5da7e3be71207f28": "6e3ffe442d3bebfd4a344d38",
    }


async def test_broadcast_key_and_stream_name(database_url):
    messages, _ = create_messages(database_url)
    await messages.broadcast(["qa:ann"], "text", key="news")
    assert await get_ids_by_key(messages) == {"broadcast:news": "32da3ffa07889cd9ab1c361a"}
    feed = messages.state.feed(follow=False)
    assert {entry.stream async for entry in feed if entry.topic.startswith("broadcast.")} == {"broadcast:news"}


@pytest.mark.parametrize(("options", "prefix"), [([], ""), (["--key", "may"], "may:")])
def test_message_file_row_keys(tmp_path, monkeypatch, options, prefix):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sendledger.toml").write_text('database = "sqlite:///ledger.db"\nchannels.qa.type = "qa"')
    (tmp_path / "rows.csv").write_text("to,text\nqa:ann,Ping\nqa:ann,Ping\n")
    with pytest.raises(SystemExit, check=lambda error: error.code == 0):
        main(["send", "--file", "rows.csv", *options])
    keys = asyncio.run(get_ids_by_key(Messages("sqlite:///ledger.db")))
    assert list(keys) == [f"{prefix}row-2479833f175d608022af-1", f"{prefix}row-2479833f175d608022af-2"]


async def test_long_button_value_is_sent_as_a_reference_and_restored(database_url):
    messages, platform = create_messages(database_url)
    long_value, clicked_values = "x" * 100, []

    @messages.on_action
    async def record_click(inbound):
        clicked_values.append(inbound.value)

    async with messages:
        await messages.send("qa:ann", "text", key="order-42", buttons=[["Short"], [Button("Long", long_value)]])
        [shown] = platform.shown()
        assert shown.buttons[1][0].value == f"sl:{ORDER_ID}:1"
        platform.press(shown, "Long")
        assert await wait_until(lambda: clicked_values) == [long_value]


@pytest.mark.both_databases
async def test_lease_and_channel_stream_names(database_url):
    messages, platform = create_messages(database_url)

    @messages.on_message
    async def reply(inbound):
        await inbound.reply("text")

    async with messages:
        update = platform.say("ann", "hello")
        await wait_until(lambda: platform.shown() and platform.is_confirmed(update))
    expected = {"send:qa", "receive:qa"}
    if database_url.startswith("postgresql"):
        expected = {f"{queue}:{shard}" for queue in expected for shard in range(48)}
    assert {name for (name,) in run_sql(database_url, "SELECT name FROM sendledger_leases")} == {"listen:qa", *expected}
    feed = messages.state.feed(follow=False)
    assert {entry.stream async for entry in feed if entry.topic.startswith("channel.")} == {"channel:qa"}


async def test_interrupted_preview_marker(database_url):
    messages, platform = create_messages(database_url)
    async with messages:
        with suppress(ValueError):
            async with messages.live("qa:ann") as live:
                await live.append("partial")
                await wait_until(platform.shown)
                raise ValueError
        await messages.until_idle()
    assert platform.texts() == ["partial\n(interrupted)"]


async def test_anchored_placeholder_text(database_url):
    messages, _ = create_messages(database_url, reconcile=False)
    async with messages:
        result = await messages.send("qa:ann", "text", anchored=True)
    assert [unit.text for unit in (await messages.state.get(result.id)).batch.units] == ["…", "text"]


@pytest.mark.parametrize(
    ("text", "repeated_texts"),
    [("text", ["(may be a repeat)\ntext"]), ("x" * 40, ["x" * 40, "(the message above may be a repeat)"])],
)
@pytest.mark.usefixtures("idle_clock")
async def test_repeat_labels(database_url, text, repeated_texts):
    messages, platform = create_messages(database_url, reconcile=False, on_unknown="resend", text_limit=40, timeout=1)
    platform.lose_answer()
    async with messages:
        await messages.send("qa:ann", text)
    assert platform.texts() == [text, *repeated_texts]


async def test_aiogram_keys_tags_native_key_and_http_failure_text(database_url):
    dispatcher, handled = Dispatcher(), asyncio.Event()

    @dispatcher.message()
    async def handle(message, bot):
        reply = await message.answer("reply")
        with suppress(TelegramAPIError):
            await reply.edit_text("reply")
        with suppress(TelegramAPIError):
            await bot.send_message(9, "other chat")
        handled.set()

    async with TelegramServer() as server, asyncio.TaskGroup() as tasks:
        server.configure(9, blocked=True)
        server.say(7, "hello")
        bot = Bot(TOKEN, AiohttpSession(api=TelegramAPIServer.from_base(server.url)))
        polling = tasks.create_task(run_polling(dispatcher, bot, database_url, handle_signals=False, rate_limit=False))
        await handled.wait()
        polling.cancel()

    state, inbound_id = Messages(database_url).state, "3984f6a6939320a74e2a0c64"
    reply = await state.get(f"{inbound_id}:named:sendMessage:1")
    assert reply.intent.body.native == {"bot_api_call": ["sendMessage", {"chat_id": 7, "text": "reply"}]}
    rejected = await state.get(f"{inbound_id}:elsewhere:sendMessage:1")
    assert rejected.intent.tags == (f"refused:{inbound_id}:1",)
    assert rejected.failure.detail == "HTTP 403 Forbidden: bot was blocked by the user"
