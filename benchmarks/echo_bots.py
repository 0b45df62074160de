"""Four variants of one aiogram echo bot. As a process, it forks the bot whenever that is killed, and prints its pid."""

import asyncio
import os
import sqlite3
import sys
from collections.abc import Callable
from contextlib import closing
from importlib import import_module

from aiogram import Dispatcher

from examples.aiogram_before import dispatcher, make_bot


async def run_aiogram() -> None:
    await dispatcher.start_polling(make_bot())


async def run_sendledger() -> None:
    from sendledger.messages.aiogram import run_polling

    # A reply that is not found is sent again after `timeout` + `settle` seconds, by default more than a minute.
    await run_polling(dispatcher, make_bot(), rate_limit=False, timeout=5, settle=1)


async def run_huey() -> None:
    """It takes a task off the queue before running it."""
    from huey import SqliteHuey

    queue = SqliteHuey(filename="huey.db", fsync=True, results=False)
    answer = queue.task(retries=3, name="answer")(_create_blocking_sender())
    consumer = queue.create_consumer(workers=4, periodic=False, initial_delay=0.01, max_delay=0.05)
    for _, worker in consumer.worker_threads:
        worker.start()
    await _poll_into_queue(lambda _, chat, text: answer(chat, text))


async def run_dbos() -> None:
    """A workflow for each update id, so a redelivery starts none. A step that is interrupted runs again."""
    from dbos import DBOS, SetWorkflowID

    with closing(sqlite3.connect("dbos.db")) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
    url = "sqlite:///dbos.db"
    DBOS(config={"name": "echo", "system_database_url": url, "enable_otlp": False, "log_level": "ERROR"})
    step = DBOS.step()(_create_blocking_sender())

    @DBOS.workflow()
    def answer(chat: int, text: str) -> None:
        step(chat, text)

    def start(update: int, chat: int, text: str) -> None:
        with SetWorkflowID(str(update)):
            DBOS.start_workflow(answer, chat, text)

    await asyncio.to_thread(DBOS.launch)
    await _poll_into_queue(start)


def _create_blocking_sender() -> Callable[[int, str], None]:
    bot, loop = make_bot(), asyncio.get_running_loop()

    def send(chat: int, text: str) -> None:
        asyncio.run_coroutine_threadsafe(bot.send_message(chat, text), loop).result()

    return send


async def _poll_into_queue(enqueue: Callable[[int, int, str], object]) -> None:
    """A queue needs the handler rewritten. Without tasks, an update is confirmed only once it is enqueued."""
    rewritten = Dispatcher()

    @rewritten.message()
    async def echo(message, event_update):
        await asyncio.to_thread(enqueue, event_update.update_id, message.chat.id, message.text)

    await rewritten.start_polling(make_bot(), handle_as_tasks=False)


def _restart_forever(variant: str) -> None:
    # Imported once, so that a restart takes no seconds of imports.
    import_module("sendledger.messages.aiogram" if variant == "sendledger" else variant)
    while child := os.fork():
        print(child, flush=True)
        if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
            sys.exit("the bot exited without being killed")
    asyncio.run(globals()[f"run_{variant}"]())


if __name__ == "__main__":
    _restart_forever(sys.argv[1])
