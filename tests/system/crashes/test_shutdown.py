"""With default options, SIGTERM ends the process within Docker's 10 s, and costs no attempt."""

import asyncio
import os
import signal
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import uvicorn
lazy from aiogram import Bot, Dispatcher
lazy from aiogram.client.session.aiohttp import AiohttpSession
lazy from aiogram.client.telegram import TelegramAPIServer

from sendledger import Messages
from sendledger.adapters.qa import QA, QAPlatform
from sendledger.adapters.telegram import Telegram
from sendledger.ops.cli import main
from sendledger.replay.shutdown import Phase, Shutdown
from tests.support.engines import BlockingAdapter
from tests.support.ports import allocate_port
from tests.support.processes import Worker, run_worker
from tests.support.telegram_server import TOKEN, TelegramServer
from tests.support.wait import wait_until
lazy from sendledger.messages.aiogram import run_polling

DOCKER_TIMEOUT_SECONDS = 10
HANDLERS = ["sleep", "ignore_cancellation", "block_thread", "hang_preview", "hang_send", "hang_hook"]


async def ignore_cancellation():
    while True:
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(60)


def create_program(directory):
    """Each handler blocks in the way that its text names, and then creates a file with that name."""

    class HangingAdapter(QA):
        async def send(self, call):
            if call.unit.text.startswith("hang_") and call.unit.text != "hang_hook":
                (directory / call.unit.text.split()[0]).touch()
                await asyncio.Event().wait()
            return await super().send(call)

        async def close(self):
            await asyncio.Event().wait()

    messages = Messages(get_database_url(directory), {"qa": HangingAdapter(directory / "chats.jsonl")}, webhooks=None)

    @messages.after_commit
    async def hang_hook(message, result):
        (directory / "hang_hook").touch()
        await ignore_cancellation()

    @messages.on_message
    async def handle_message(inbound):
        if inbound.text == "hang_preview":
            async with inbound.live() as live:
                await live.append("hang_preview of an answer")
                await asyncio.sleep(60)
        elif inbound.text in ("hang_send", "hang_hook"):
            await inbound.reply(inbound.text)
        (directory / inbound.text).touch()
        if inbound.text == "ignore_cancellation":
            await ignore_cancellation()
        elif inbound.text == "block_thread":
            await asyncio.to_thread(time.sleep, 60)
        elif inbound.text == "block_own_executor":
            await asyncio.wrap_future(ThreadPoolExecutor().submit(time.sleep, 60))
        elif inbound.text == "block_loop":
            time.sleep(60)
        await asyncio.sleep(60)

    return messages


def get_database_url(directory):
    return f"sqlite:///{directory / 'ledger.db'}"


def create_directory(parent, name, texts):
    (directory := parent / name).mkdir()
    platform = QAPlatform(directory / "chats.jsonl")
    for text in texts:
        platform.say(text, text)
    return directory


async def terminate(worker, directory, texts):
    """Send SIGTERM once a file exists for each of `texts`, and return the exit code."""
    with worker:
        await wait_until(lambda: all((directory / text).exists() for text in texts))
        worker.signal(signal.SIGTERM)
        exit_code = await asyncio.wait_for(worker.wait_for_exit(), DOCKER_TIMEOUT_SECONDS)
    state = Messages(get_database_url(directory)).state
    events = [await state.inbound(summary.id) for summary in await state.list(direction="inbound")]
    assert [(event.status, event.counted_failures) for event in events] == [("received", 0)] * len(texts)
    for summary in await state.list(direction="outbound"):
        message = await state.get(summary.id)
        assert (message.status != "sending", message.counted_failures, message.crashes) == (True, 0, 0)
    return exit_code


async def run_program(directory):
    await create_program(directory).run()


def run_command(directory):
    sys.modules[__name__].program = create_program(directory)
    main(["run", f"{__name__}:program"])


def run_server(directory):
    # uvicorn raises SIGTERM again after its shutdown, and a container's first process ignores that.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    uvicorn.run(create_program(directory).asgi(), host="127.0.0.1", port=0, log_level="error")
    sys.exit()


async def run_aiogram(directory, url):
    dispatcher = Dispatcher()

    @dispatcher.message()
    async def block_thread(message):
        (directory / message.text).touch()
        await asyncio.to_thread(time.sleep, 60)

    bot = Bot(TOKEN, AiohttpSession(api=TelegramAPIServer.from_base(url)))
    await run_polling(dispatcher, bot, get_database_url(directory))


async def test_every_interface_exits_with_blocked_handlers_calls_and_hooks(tmp_path):
    """The interfaces run concurrently, because each waits for the real deadlines."""
    directories = {
        run: create_directory(tmp_path, run.__name__, HANDLERS) for run in (run_program, run_command, run_server)
    }
    async with TelegramServer() as server:
        server.say(1, "question")
        exit_codes = await asyncio.gather(
            terminate(Worker(run_aiogram, tmp_path, server.url), tmp_path, ["question"]),
            *(terminate(Worker(run, directory), directory, HANDLERS) for run, directory in directories.items()),
        )
    assert exit_codes == [0, 0, 0, 0]


def run_webhook_server(directory, url, port):
    options = {"webhook_url": f"http://127.0.0.1:{port}/webhooks/tg", "webhook_secret": "secret", "ack": "manual"}
    messages = Messages(get_database_url(directory), {"tg": Telegram(TOKEN, url, **options)}, webhooks=None)

    @messages.on_message
    async def handle_message(inbound):
        (directory / inbound.text).touch()
        await asyncio.sleep(60)

    uvicorn.run(messages.asgi(), host="127.0.0.1", port=port, log_level="error")


async def continue_after_stop(directory):
    """The program's own cleanup outlasts the watchdog's deadline."""
    messages = Messages(get_database_url(directory), {"qa": QA()})
    asyncio.get_running_loop().call_later(0.5, os.kill, os.getpid(), signal.SIGTERM)
    await messages.run()
    await asyncio.sleep(DOCKER_TIMEOUT_SECONDS)
    sys.exit(3)


async def test_only_a_blocked_process_is_ended(tmp_path):
    texts = {"loop": ["block_loop"], "executor": ["block_own_executor"], "webhook": [], "cleanup": []}
    loop, executor, webhook, cleanup = (create_directory(tmp_path, *item) for item in texts.items())

    async def terminate_during_webhook(server):
        worker = Worker(run_webhook_server, webhook, server.url, allocate_port())
        termination = asyncio.create_task(terminate(worker, webhook, ["question"]))
        await wait_until(lambda: server.calls("setWebhook"))
        server.say(1, "question")
        return await termination

    async with TelegramServer() as server:
        exit_codes = await asyncio.gather(
            terminate(Worker(run_program, loop), loop, texts["loop"]),
            terminate(Worker(run_program, executor), executor, texts["executor"]),
            terminate_during_webhook(server),
            run_worker(continue_after_stop, cleanup),
        )
    assert exit_codes == [1, 0, -signal.SIGTERM, 3]


async def test_stop_returns_while_the_database_is_locked(sqlite_url, monkeypatch):
    monkeypatch.setattr(Shutdown, "get_timeout", lambda _, phase: phase.value / 10)
    with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as connection:
        async with asyncio.timeout(20), Messages(f"{sqlite_url}?timeout=25", {"qa": QA()}) as messages:
            connection.execute("BEGIN IMMEDIATE")
        connection.rollback()
    async with messages:
        assert (await messages.send("qa:ann", "Hello")).status == "sent"


@pytest.mark.parametrize("is_posted", [False, True])
@pytest.mark.usefixtures("idle_clock")
async def test_call_cancelled_by_a_shutdown_costs_no_attempt(database_url, monkeypatch, is_posted):
    monkeypatch.setattr(Shutdown, "get_timeout", lambda _, phase: 0 if phase is Phase.CALLS_AND_HOOKS else 20)
    channel = BlockingAdapter("Hello", posted=is_posted, max_attempts=1, timeout=1)
    async with Messages(database_url, {"qa": channel}) as messages:
        await messages.enqueue("qa:ann", "Hello", key="hello")
        await channel.blocked.wait()
    state = await messages.state.get("hello")
    assert (state.failure.kind, state.failure.is_ambiguous, state.counted_failures, state.crashes) == (
        "cancelled",
        True,
        0,
        0,
    )
    channel.proceed.set()
    await messages.run(until_idle=True)
    assert ((await messages.state.get("hello")).status, channel.platform.texts()) == ("sent", ["Hello"])


async def test_request_cancelled_by_a_shutdown_is_recorded_as_unknown(database_url, monkeypatch):
    monkeypatch.setattr(Shutdown, "get_timeout", lambda _, phase: 0 if phase is Phase.CALLS_AND_HOOKS else 20)
    async with (
        TelegramServer(latency=20) as server,
        Messages(database_url, {"tg": Telegram(TOKEN, server.url)}) as messages,
    ):
        await messages.enqueue("tg:1", "Hello", key="hello")
        await wait_until(lambda: server.calls("sendMessage"))
    state = await messages.state.get("hello")
    assert (state.status, state.counted_failures, state.crashes) == ("unknown_after_send", 0, 0)
