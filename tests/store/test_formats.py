"""A ledger of each released format stays readable, and a worker finishes its work without duplicates.

The release of a format writes the files in `formats/`; they are never regenerated with later code.

- `format-1.sqlite`: each event type with each nested field set (channel `archive`), and the unfinished work of
  killed workers. A chat's name, which is also its message's key, says which state the message is in.
- `format-1-platform.jsonl`: the QA platform's state when those workers were killed.
- `format-1-defaults.json`: the value of each field that is omitted from the stored JSON.
"""

import asyncio
import json
import shutil
import sqlite3
from contextlib import closing

import msgspec
import pytest
from aiogram import Bot, Dispatcher
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import TelegramAPIServer
from aiogram.exceptions import TelegramForbiddenError

from sendledger import Failure, Messages
from sendledger.adapters.qa import QA, QAPlatform
from sendledger.domain.event_registry import EVENT_TYPES
from sendledger.messages.aiogram import run_polling
from sendledger.projections import READ_MODELS
from sendledger.store.schema import FORMAT_VERSION
from tests.store.helpers import FORMATS, copy_ledger, run_sql
from tests.support.engines import FAST_RETRY, revoke_credentials
from tests.support.telegram_server import TOKEN, TelegramServer
from tests.support.wait import wait_until

RELEASED_EVENT_TYPE_COUNTS = {1: 71}
"""By format version. `topics.txt` pins the current format, which may be unreleased."""
CENTURY_SECONDS = 100 * 365 * 86400


def upcast_hooked(intent):
    return {name: value for name, value in intent.items() if name != "hooked"} | {"required_hooks": ["*"]}


def upcast_failure(fields):
    """Adds the code or the status that format 1 expressed in a failure's text."""
    detail = fields["failure"]["detail"]
    added = {
        "the worker stopped before it recorded the outcome": {"code": "worker_crashed"},
        "its send context raised": {"code": "context_raised"},
        "HTTP 400 ": {"http_status": 400},
        "HTTP 403 ": {"http_status": 403},
    }
    return fields | {
        "failure": fields["failure"] | next((added[start] for start in added if detail.startswith(start)), {})
    }


UPCASTS = {"hooked": upcast_hooked, "failure": upcast_failure}
"""Intended changes to format 1. Maps a stored field name to a function that takes a JSON object with that field and
returns the object that the current code must decode it to."""

FINAL_TEXTS = {
    "approval": ["re: ask", "Proceed?", "approved: True"],
    "broadcast-1": ["news"],
    "broadcast-2": ["news"],
    "committing": ["committing"],
    "crashed": ["posted before a crash"],
    "dead-letter": ["Sorry, something went wrong and I could", "not answer that."],
    "edit": ["edited"],
    "handling": ["re: first", "re: second"],
    "held": ["held"],
    "hooked": ["hooked"],
    "live-mark": ["partial\n(interrupted)"],
    "live-open": ["partial\n(interrupted)"],
    "live-seek": ["final"],
    "live-settle": ["final"],
    "multi-part": [f"part {number} of a three-part message" for number in (1, 2, 3)],
    "pending": ["pending"],
    "rate": ["used the rate limit"],
    "reserved": ["reserved"],
    "scheduled": ["due"],
    "sending-blind": ["sending-blind"],
    "sending-posted": ["sending-posted", "next in order"],
    "sending-unposted": ["sending-unposted"],
    "sent": ["Shipped"],
    "staged": ["staged"],
    "unknown": ["unknown"],
    "unpolled": ["re: new"],
}


@pytest.fixture
def ledger_url(tmp_path):
    return copy_ledger(1, tmp_path)


@pytest.fixture
def platform(tmp_path):
    return QAPlatform(shutil.copyfile(FORMATS / "format-1-platform.jsonl", tmp_path / "platform.jsonl"))


def create_channel(platform, **settings):
    return QA(platform=platform, **FAST_RETRY | {"text_limit": 40, "caption_limit": 40} | settings)


def apply_upcasts(fields):
    for name, upcast in UPCASTS.items():
        if name in fields:
            fields = upcast(fields)
    return fields


def iterate_defaults(type_info, path):
    """Yields the path and the default of each optional field in `type_info`, including nested ones."""
    match type_info:
        case msgspec.inspect.UnionType():
            for member in type_info.types:
                yield from iterate_defaults(member, path)
        case msgspec.inspect.VarTupleType():
            yield from iterate_defaults(type_info.item_type, path)
        case msgspec.inspect.StructType():
            prefix = f"{path}[{type_info.tag}]" if type_info.tag else path
            for field in type_info.fields:
                if field.default is not msgspec.NODEFAULT:
                    yield f"{prefix}/{field.encode_name}", json.loads(msgspec.json.encode(field.default))
                yield from iterate_defaults(field.type, f"{prefix}/{field.encode_name}")


async def read_events(ledger_url):
    return [entry async for entry in Messages(ledger_url).state.feed(follow=False)]


async def test_format_1_verifies_and_keeps_every_status(ledger_url):
    state = Messages(ledger_url).state
    verification = await state.verify()
    assert (verification.problems, verification.events) == ([], 423)
    assert await state.counts() == {
        "pending": 12,
        "sending": 5,
        "unknown_after_send": 3,
        "committing": 1,
        "sent": 10,
        "failed": 4,
        "cancelled": 16,
        "received": 2,
        "handling": 2,
        "waiting": 1,
        "handled": 3,
        "dropped": 11,
        "dead_letter": 1,
        "erased": 2,
        "pruned": 1,
    }
    shipped = await state.get("order-42")
    assert (shipped.status, shipped.intent.body.text, shipped.receipt.primary_id) == ("sent", "**Shipped**", "2")


async def test_upgrade_drops_the_projection_tables_of_format_1(ledger_url):
    def list_tables():
        return {name for (name,) in run_sql(ledger_url, "SELECT name FROM sqlite_master WHERE type = 'table'")}

    old_tables = list_tables()
    await Messages(ledger_url).state.counts()
    assert old_tables - list_tables() == READ_MODELS.obsolete_tables


async def test_format_1_events_decode_to_their_stored_json(ledger_url):
    with closing(sqlite3.connect(ledger_url.removeprefix("sqlite:///"))) as connection:
        rows = connection.execute("SELECT topic, state FROM sendledger_events ORDER BY position").fetchall()
    for (topic, payload), entry in zip(rows, await read_events(ledger_url), strict=True):
        expected = json.loads(payload, object_hook=apply_upcasts)
        assert (entry.topic, json.loads(msgspec.json.encode(entry.event))) == (topic, expected)


async def test_format_1_omitted_fields_keep_their_defaults(ledger_url):
    event_types = {entry.topic: type(entry.event) for entry in await read_events(ledger_url)}
    defaults = {}
    for topic, event_type in event_types.items():
        defaults.update(iterate_defaults(msgspec.inspect.type_info(event_type), topic))
    stored = json.loads((FORMATS / "format-1-defaults.json").read_text())
    expected = {path: value for path, value in stored.items() if path.rpartition("/")[2] not in UPCASTS}
    assert {path: defaults.get(path, "<no default>") for path in expected} == expected


async def test_format_1_unfinished_work_completes_without_duplicates(ledger_url, platform):
    channels = {"qa": create_channel(platform), "blind": create_channel(platform, account="blind", reconcile=False)}
    messages, hook_texts, handled_texts = Messages(ledger_url, channels), [], []
    messages.before_send(lambda message: hook_texts.append(message.body.text))

    @messages.on_message
    async def handle(inbound):
        handled_texts.append(inbound.text)
        await inbound.reply(f"re: {inbound.text}")
        if inbound.text == "ask":
            await inbound.reply(f"approved: {await inbound.ask('Proceed?', timeout=CENTURY_SECONDS)}")

    platform.press(platform.shown("approval")[-1], "Yes", to="bot")
    async with messages:
        await wait_until(lambda: len(platform.texts("approval")) >= 3 and platform.texts("unpolled"))
        await messages.wait("scheduled-due")
        await messages.until_idle()

    assert {post.chat: platform.texts(post.chat) for post in platform.shown()} == FINAL_TEXTS
    assert [platform.shown(chat)[0].data for chat in ("pending", "staged")] == [b"1,2\n", b"3,4\n"]
    assert ("edit", "live-settle") in platform.calls
    assert sorted(handled_texts) == ["ask", "first", "new", "second"]
    assert "hooked" in hook_texts
    not_sent = {
        summary.to: summary.status
        for summary in await messages.state.list(limit=1000)
        if summary.to.partition(":")[0] in channels and summary.status not in ("sent", "handled")
    }
    assert not_sent == {
        "blind:held": "unknown_after_send",
        "blind:sending-blind": "unknown_after_send",
        "qa:context-raised": "failed",
        "qa:dead-letter": "dead_letter",
        "qa:failed": "failed",
        "qa:live-mark": "cancelled",
        "qa:live-open": "cancelled",
        "qa:live-remove": "cancelled",
        "qa:scheduled": "pending",
    }
    assert (await messages.state.verify()).problems == []


async def test_format_1_failed_message_and_dead_letter_can_be_retried(ledger_url, platform):
    messages = Messages(ledger_url, {"qa": create_channel(platform)})

    @messages.on_message
    async def handle(inbound):
        if inbound.text == "fail":
            await inbound.reply("retried")

    [dead_letter] = await messages.state.list(status="dead_letter")
    async with messages:
        await messages.state.retry(dead_letter.id)
        await messages.state.retry("failed")
        await wait_until(lambda: platform.texts("failed") and "retried" in platform.texts("dead-letter"))
    assert platform.texts("failed") == ["failed"]
    assert platform.texts("dead-letter") == [*FINAL_TEXTS["dead-letter"], "retried"]


async def test_format_1_paused_channel_sends_its_backlog_once_resumed(ledger_url, platform):
    messages = Messages(ledger_url, {"paused": create_channel(platform, account="paused")})
    pause = (await messages.state.channel("paused")).pause
    assert (pause.reason, pause.failure.detail) == ("auth", "the token was revoked")
    assert await messages.state.resume("paused")
    async with messages:
        await messages.until_idle()
    assert platform.texts("paused") == ["paused"]


async def test_format_1_paused_channel_keeps_its_backlog_while_credentials_are_rejected(ledger_url, platform):
    revoke_credentials(platform, Failure("auth", "the token was revoked", not_posted=True))
    async with Messages(ledger_url, {"paused": create_channel(platform, account="paused")}) as messages:
        await messages.until_idle()
    assert (await messages.state.channel("paused")).pause.reason == "auth"
    assert (await messages.state.get("paused")).status == "pending"


async def test_format_1_lease_state_restores_rate_limits_and_listener_health(ledger_url, platform):
    channel = create_channel(platform, account="limited", chat_rate=1 / CENTURY_SECONDS)
    messages = Messages(ledger_url, {"limited": channel})
    health = await messages.state.hearing("limited")
    assert list(msgspec.to_builtins(health).values()) == [1735689608.048, "transient: polling failed"]
    await messages.enqueue("limited:rate", "over the rate limit")
    async with messages:
        assert (await messages.send("limited:other", "within the rate limit")).status == "sent"
    assert [chat for method, chat in platform.calls if method == "send"] == ["other"]


async def test_format_1_worker_crash_does_not_count_as_a_failed_attempt(ledger_url, platform):
    channel = create_channel(platform, reconcile=False, idempotency_window=float("inf"), max_attempts=1)
    async with Messages(ledger_url, {"qa": channel}) as messages:
        await messages.until_idle()
        statuses = [(await messages.state.get(key)).status for key in ("crashed", "unknown")]
    assert statuses == ["sent", "unknown_after_send"]
    assert platform.texts("crashed") == ["posted before a crash"]


async def test_format_1_bridge_retries_reply_whose_send_context_raised(ledger_url, platform):
    async def handle(turn):
        async with turn.send_context("bridged reply"):
            pass

    messages = Messages(ledger_url, {"bridge": create_channel(platform, account="bridge")})
    messages.bridge("bridge", handle, durable=True)
    async with messages:
        await messages.until_idle()
    assert platform.texts("bridge") == ["bridged reply"]


async def test_format_1_aiogram_rerun_raises_the_stored_http_error(ledger_url):
    dispatcher, errors = Dispatcher(), []

    @dispatcher.message()
    async def handle(message):
        try:
            await message.answer("refused")
        except TelegramForbiddenError as error:
            errors.append(error.message)

    async with TelegramServer() as server:
        bot = Bot(TOKEN, AiohttpSession(api=TelegramAPIServer.from_base(server.url)))
        async with asyncio.TaskGroup() as tasks:
            polling = tasks.create_task(run_polling(dispatcher, bot, ledger_url, handle_signals=False))
            await wait_until(lambda: errors)
            polling.cancel()
    assert (errors, server.calls("sendMessage")) == (["Forbidden: bot was blocked by the user"], [])


@pytest.mark.parametrize("version", RELEASED_EVENT_TYPE_COUNTS)
async def test_released_format_has_a_ledger_with_each_of_its_event_types(version, tmp_path):
    topics = {entry.topic for entry in await read_events(copy_ledger(version, tmp_path))}
    assert topics <= set(EVENT_TYPES)
    assert len(topics) == RELEASED_EVENT_TYPE_COUNTS[version]


def test_every_format_before_the_current_one_is_released():
    assert set(range(1, FORMAT_VERSION)) <= set(RELEASED_EVENT_TYPE_COUNTS)
