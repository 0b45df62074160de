"""1,000 messages to 50 chats, sent by workers that are killed repeatedly."""

import signal
from functools import partial

import pytest

from sendledger import Messages
from sendledger.adapters.qa import QAPlatform
from sendledger.adapters.telegram import Telegram
from sendledger.messages.injection import MessagesWithRuntime
from tests.support.engines import IDEMPOTENT, Clock, create_qa
from tests.support.processes import KILLED, CrashAt, Worker, run_worker, signal_worker_when
from tests.support.telegram_server import TOKEN, TelegramServer
from tests.support.wait import wait_until

CHATS = range(1, 51)
MESSAGES_PER_CHAT = 20
KILL_COUNT = 10
CONCURRENCY = 8


def list_texts(chat):
    return [f"chat {chat} message {index}" for index in range(MESSAGES_PER_CHAT)]


async def enqueue_backlog(messages):
    interleaved = [(chat, list_texts(chat)[index]) for index in range(MESSAGES_PER_CHAT) for chat in CHATS]
    await messages.enqueue_many([messages.draft(f"out:{chat}", text, key=text) for chat, text in interleaved])


async def get_keys(messages, status):
    return {summary.key for summary in await messages.state.list(status=status, limit=1000)}


def create_telegram_engine(database_url, api_url):
    channel = Telegram(TOKEN, api_url, rate_limit=False, concurrency=CONCURRENCY, reconcile=False)
    return Messages(database_url, {"out": channel})


async def run_telegram_worker(database_url, api_url):
    await create_telegram_engine(database_url, api_url).run(until_idle=True)


async def interrupt_mid_call(database_url, server, signal_number):
    """Signal a worker during a call. The server shares this event loop, so unanswered requests are still in flight."""
    previous_count = len(server.requests)

    def get_unanswered_texts():
        new_requests = server.requests[previous_count:]
        return len(new_requests) >= 50 and {
            request.fields["text"] for request in new_requests if request.status is None
        }

    result = await signal_worker_when(
        Worker(run_telegram_worker, database_url, server.url), signal_number, when=get_unanswered_texts
    )
    await wait_until(lambda: all(request.status for request in server.requests))
    return result


@pytest.fixture
async def server():
    async with TelegramServer(latency=0.01) as server:
        yield server


async def test_sigkill_causes_no_duplicates_and_lists_missing_messages(database_url, server):
    messages = create_telegram_engine(database_url, server.url)
    await enqueue_backlog(messages)
    interrupted_keys, unanswered_keys = set(), set()
    for _ in range(KILL_COUNT):
        exit_code, unanswered = await interrupt_mid_call(database_url, server, signal.SIGKILL)
        in_flight = await get_keys(messages, "sending")
        assert exit_code == KILLED
        assert unanswered <= in_flight
        assert 0 < len(in_flight) <= CONCURRENCY
        interrupted_keys |= in_flight
        unanswered_keys |= unanswered
    assert await run_worker(run_telegram_worker, database_url, server.url) == 0

    held_keys = await get_keys(messages, "unknown_after_send")
    assert unanswered_keys <= held_keys <= interrupted_keys
    assert await messages.state.counts() == {"sent": 1000 - len(held_keys), "unknown_after_send": len(held_keys)}
    for chat in CHATS:
        posted_texts = server.texts(chat)
        assert posted_texts == [text for text in list_texts(chat) if text in posted_texts or text not in held_keys]


async def test_sigterm_leaves_no_unknown_outcomes(database_url, server):
    messages = create_telegram_engine(database_url, server.url)
    await enqueue_backlog(messages)
    for _ in range(KILL_COUNT):
        exit_code, unanswered = await interrupt_mid_call(database_url, server, signal.SIGTERM)
        assert exit_code == 0
        assert unanswered <= await get_keys(messages, "sent")
        assert (await messages.state.counts()).keys() == {"sent", "pending"}
    assert await run_worker(run_telegram_worker, database_url, server.url) == 0

    assert await messages.state.counts() == {"sent": 1000}
    assert [server.texts(chat) for chat in CHATS] == [list_texts(chat) for chat in CHATS]


async def run_qa_worker(database_url, path, settings, run_index, step):
    CrashAt(step).watch_calls("send")
    channel = create_qa(path, latency=0.002, concurrency=CONCURRENCY, **settings)
    # The clock offset starts each run after the late-arrival window of the previous one.
    await MessagesWithRuntime(database_url, {"out": channel}, runtime=Clock(offset_seconds=60 * run_index)).run(
        until_idle=True
    )


@pytest.mark.parametrize("settings", [IDEMPOTENT, {"reconcile": True}], ids=["idempotency key", "reconciling"])
async def test_sigkill_delivers_exactly_once_with_idempotency_or_reconciliation(database_url, tmp_path, settings):
    path = tmp_path / "chats.jsonl"
    messages = Messages(database_url, {"out": create_qa()})
    run_until_crash = partial(run_worker, run_qa_worker, database_url, path, settings)
    await enqueue_backlog(messages)
    for run_index in range(KILL_COUNT):
        assert await run_until_crash(run_index, step=140 + run_index) == KILLED
        assert await get_keys(messages, "sending")
    assert await run_until_crash(KILL_COUNT, step=None) == 0

    platform = QAPlatform(path)
    assert [platform.texts(str(chat)) for chat in CHATS] == [list_texts(chat) for chat in CHATS]
    assert await messages.state.counts() == {"sent": 1000}
