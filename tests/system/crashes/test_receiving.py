"""A Telegram bot in processes that are killed or replaced. Replies are counted at the fake server."""

import asyncio
import os
import signal
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from sendledger import Messages
from sendledger.adapters.telegram import Telegram
from sendledger.domain.options import ChannelOptions
from tests.support.engines import FAST_RETRY
from tests.support.ports import allocate_port
from tests.support.processes import KILLED, Worker, kill_current_process, signal_worker_when
from tests.support.telegram_server import TOKEN, TelegramServer
from tests.support.wait import wait_until


@pytest.fixture
async def server():
    async with TelegramServer() as server:
        yield server


def create_bot(database, url, webhooks=None, **options):
    channel = Telegram(TOKEN, url, **FAST_RETRY | {"rate_limit": False} | options)
    return Messages(database, {"tg": channel}, webhooks=webhooks)


async def run_echo_bot(database, url, handler_seconds=0.0, marker_directory=None, **options):
    messages = create_bot(database, url, **options)
    messages.retire_hook("before_send:block_forever")

    @messages.on_message
    async def handle_message(inbound):
        if inbound.text == "poison":
            kill_current_process()
        await asyncio.sleep(handler_seconds)
        await inbound.reply(inbound.text)
        if marker_directory:
            Path(marker_directory, f"answered-{os.getpid()}").touch()

    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with messages:
        if marker_directory:
            Path(marker_directory, f"started-{os.getpid()}").touch()
        await stop.wait()


async def block_before_send(database, url, marker_path, is_recorded):
    messages = create_bot(database, url)

    async def block_forever(_):
        marker_path.touch()
        await asyncio.Event().wait()

    messages.before_send(block_forever)

    @messages.on_message
    async def handle_message(inbound):
        await (inbound.reply("the first answer") if is_recorded else block_forever(inbound))

    await messages.run()


def count_replies(server, chats):
    return sum(len(server.messages(chat)) for chat in chats)


async def wait_for_counts(database, **expected_counts):
    state = Messages(database).state

    async def get_matching_counts():
        counts = await state.counts()
        return all(counts.get(status) == count for status, count in expected_counts.items()) and counts

    return await wait_until(get_matching_counts)


@pytest.mark.parametrize("is_recorded", [False, True])
async def test_reply_is_sent_once_after_crash_before_send(database_url, server, tmp_path, is_recorded):
    server.say(5, "question")
    marker_path = tmp_path / "produced"
    worker = Worker(block_before_send, database_url, server.url, marker_path, is_recorded)
    exit_code, _ = await signal_worker_when(
        worker, signal.SIGKILL, when=lambda: marker_path.exists() and not server.updates.pending
    )
    assert (exit_code, server.calls("sendMessage")) == (KILLED, [])

    with Worker(run_echo_bot, database_url, server.url):
        await wait_for_counts(database_url, handled=1, sent=1 + is_recorded)
    # The recorded reply is sent, and then edited into that of the rerun.
    assert (server.texts(5), len(server.calls("sendMessage"))) == (["question"], 1)


async def test_sigkill_leaves_each_update_answered_once_in_order_or_unknown(database_url, server):
    chats, random = range(1, 51), Random(0)
    user_texts = {chat: [f"{chat} says {index}" for index in range(20)] for chat in chats}
    updates = [(chat, user_texts[chat][index]) for index in range(20) for chat in chats]

    async def send_updates():
        for index, (chat, text) in enumerate(updates):
            # Limit the backlog of updates, so that some kills occur during polls.
            await wait_until(lambda index=index: index < len(server.calls("sendMessage")) + 300)
            server.say(chat, text)

    # Every one of the ten kills can hit the same handler, which must not become a dead letter.
    options = {"timeout": 2, "handler_attempts": 11}
    update_task = asyncio.create_task(send_updates())
    for _ in range(10):
        target_count = count_replies(server, chats) + random.randrange(1, 50)
        with Worker(run_echo_bot, database_url, server.url, 0.2, **options) as worker:
            await wait_until(lambda target_count=target_count: count_replies(server, chats) >= target_count)
            await asyncio.sleep(random.uniform(0, 0.2))  # Randomizes the step at which the worker is killed.
            worker.signal(signal.SIGKILL)
            assert await worker.wait_for_exit() == KILLED
    assert count_replies(server, chats) < 1000

    state = Messages(database_url).state

    async def has_finished_reconciling():
        summaries = await state.list(status="unknown_after_send", limit=1000)
        return all([(await state.get(summary.id)).is_held for summary in summaries])

    with Worker(run_echo_bot, database_url, server.url, 0.2, **options):
        await update_task
        await wait_for_counts(database_url, handled=1000)
        await wait_until(has_finished_reconciling)
        await wait_for_counts(database_url, pending=None, sending=None, committing=None)
    summaries = await state.list(status="unknown_after_send", limit=1000)
    unknown_texts = {(await state.get(summary.id)).intent.body.text for summary in summaries}
    assert len(unknown_texts) <= 10 * len(chats)
    for chat in chats:
        texts = server.texts(chat)
        assert texts == [text for text in user_texts[chat] if text in texts or text not in unknown_texts]


@pytest.mark.parametrize("transport", ["polling", "webhook"])
async def test_rolling_restart_has_no_loss_duplicates_or_unknown_outcomes(database_url, server, tmp_path, transport):
    options = {"handler_seconds": 0.05, "marker_directory": tmp_path}
    if transport == "webhook":
        address = f"127.0.0.1:{allocate_port()}"
        options |= {"webhooks": address, "webhook_url": f"http://{address}/webhooks/tg", "webhook_secret": "secret"}
    chats, user_texts, stop_updates = range(1, 11), [], asyncio.Event()

    async def send_updates():
        while not stop_updates.is_set():
            user_texts.append(str(len(user_texts)))
            for chat in chats:
                server.say(chat, user_texts[-1])
            await asyncio.sleep(0.1)

    async def wait_for_markers(count, prefix):
        await wait_until(lambda: len(list(tmp_path.glob(f"{prefix}-*"))) == count)

    with Worker(run_echo_bot, database_url, server.url, **options) as old_worker:
        update_task = asyncio.create_task(send_updates())
        await wait_for_markers(1, "answered")
        with Worker(run_echo_bot, database_url, server.url, **options):
            await wait_for_markers(2, "started")
            overlap_end_count = len(user_texts) + 5
            await wait_until(lambda: len(user_texts) >= overlap_end_count)
            old_worker.signal(signal.SIGTERM)
            assert await old_worker.wait_for_exit() == 0
            await wait_for_markers(2, "answered")
            stop_updates.set()
            await update_task
            total = len(user_texts) * len(chats)
            counts = await wait_for_counts(database_url, handled=total, sent=total)
    assert {status for status, count in counts.items() if count} == {"handled", "sent"}
    assert [server.texts(chat) for chat in chats] == [user_texts] * len(chats)
    assert server.concurrent_poll_count == 0
    assert bool(server.calls("getUpdates")) == (transport == "polling")


async def test_poison_message_is_dead_lettered_and_others_are_answered(database_url, server):
    for chat, text in [(1, "poison"), (1, "behind"), (2, "beside"), (3, "also beside")]:
        server.say(chat, text)
    attempts, exit_codes = ChannelOptions().handler_attempts, Counter()
    options = {"handler_seconds": 0.05, "on_unknown": "resend", "label_repeats": False, "timeout": 2}
    for _ in range(attempts):
        with Worker(run_echo_bot, database_url, server.url, **options) as worker:
            exit_codes[await worker.wait_for_exit()] += 1
    with Worker(run_echo_bot, database_url, server.url, **options):
        await wait_for_counts(database_url, handled=3, dead_letter=1, sent=4)
    assert exit_codes == {KILLED: attempts}
    assert server.texts(1) == [ChannelOptions().failure_notice, "behind"]
    assert (set(server.texts(2)), set(server.texts(3))) == ({"beside"}, {"also beside"})
