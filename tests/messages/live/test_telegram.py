"""Live replies against the fake server, which rejects the markup that Telegram rejects."""

import signal

import pytest

from sendledger import Reply, mention
from tests.messages.live.streams import create_telegram_messages
from tests.support.engines import Clock
from tests.support.processes import KILLED, Worker, run_worker, signal_worker_when
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases


def list_methods(server):
    return [request.method for request in server.requests]


async def test_mention_is_posted_once_and_in_a_new_message(database_url, server):
    async with create_telegram_messages(database_url, server.url) as messages, messages.live("tg:5") as live:
        await live.append(f"Ask {mention(7, 'Ada')} now")
        await wait_until(lambda: server.texts(5) == ["Ask @\u200bAda now"])

    requests = [request for request in server.requests if "tg://user?id=7" in request.fields.get("text", "")]
    assert [request.method for request in requests] == ["sendMessage"]
    assert server.texts(5) == ["Ask Ada now"]


async def test_default_mode_edits_one_message_with_valid_markup(database_url, server):
    async with create_telegram_messages(database_url, server.url) as messages, messages.live("tg:5") as live:
        for chunk, shown in [("A **bo", "A bo"), ("ld** `a<", "A bold a<"), ("b` [li", "A bold a<b li")]:
            await live.append(chunk)
            await wait_until(lambda shown=shown: server.texts(5) == [shown])
        await live.append("nk](https://e.com)")
    assert [entity["type"] for entity in server.messages(5)[0]["entities"]] == ["bold", "code", "text_link"]
    assert list_methods(server) == ["sendMessage", *["editMessageText"] * 4]
    assert {request.status for request in server.requests} == {200}


async def test_stale_preview_is_replaced_by_fresh_final(database_url, server):
    async with (
        create_telegram_messages(database_url, server.url, stale_after=0.001) as messages,
        messages.live("tg:5") as live,
    ):
        await live.append("text")
        await wait_until(lambda: server.texts(5) == ["text"])
    assert (server.texts(5), list_methods(server)[-2:]) == (["text"], ["sendMessage", "deleteMessage"])


async def test_quoted_reply_has_no_preview(database_url, server):
    server.say(5, "some words")
    relation = Reply("1", quote="words")
    async with (
        create_telegram_messages(database_url, server.url) as messages,
        messages.live("tg:5", relation=relation) as live,
    ):
        await live.append("text")
        assert (await messages.state.get(live.id)).live.mode == "off"
    assert (list_methods(server), server.messages(5)[0]["quote"]["text"]) == (["sendMessage"], "words")


async def test_native_mode_streams_draft_in_private_chat(database_url, server):
    drafts = server.chats.get(5).drafts
    async with (
        create_telegram_messages(database_url, server.url, live="native") as messages,
        messages.live("tg:5/9") as live,
    ):
        for chunk, shown in [("**Hel", "Hel"), ("lo**\n\n", "Hello"), ("x" * 4080, "x" * 4080)]:
            await live.append(chunk)
            await wait_until(lambda shown=shown: list(drafts.values()) == [shown])
        assert server.texts(5) == []
    assert set(list_methods(server)) == {"sendMessageDraft", "sendMessage"}
    assert {request.fields["message_thread_id"] for request in server.requests} == {9}
    assert (server.texts(5), drafts) == (["Hello\n\n" + "x" * 4080], {})


@pytest.mark.parametrize("chat", [-1005, 5], ids=["a group", "draft rejected"])
async def test_native_mode_falls_back_to_edits(database_url, server, chat):
    server.fail(400, "Bad Request: TEXTDRAFT_PEER_INVALID", method="sendMessageDraft")
    async with (
        create_telegram_messages(database_url, server.url, live="native") as messages,
        messages.live(f"tg:{chat}") as live,
    ):
        await live.append("text")
        await wait_until(lambda: server.texts(chat) == ["text"])
    assert (server.texts(chat), len(server.calls("sendMessageDraft"))) == (["text"], chat > 0)


async def run_until_idle(database_url, url, run_index):
    """Each run starts after the late-arrival windows of the previous one."""
    clock = Clock(offset_seconds=60 * run_index)
    await create_telegram_messages(database_url, url, clock, concurrency=8).run(until_idle=True)


@pytest.mark.sqlite_only
async def test_anchored_sends_are_shown_once_across_ten_kills(database_url, server):
    server.latency = 0.01
    texts = {chat: [f"chat {chat} message {number}" for number in range(15)] for chat in range(1, 21)}
    messages = create_telegram_messages(database_url, server.url)
    await messages.enqueue_many([messages.draft(f"tg:{c}", text, anchored=True) for c in texts for text in texts[c]])
    interrupted_ids = set()
    for kill in range(10):
        request_count, method = len(server.requests), ("sendMessage", "editMessageText")[kill % 2]

        def is_call_in_flight(request_count=request_count, method=method):
            return any(
                request.status is None and request.method == method for request in server.requests[request_count + 20 :]
            )

        assert (
            await signal_worker_when(
                Worker(run_until_idle, database_url, server.url, kill), signal.SIGKILL, when=is_call_in_flight
            )
        )[0] == KILLED
        await wait_until(lambda: all(request.status for request in server.requests))
        interrupted_ids |= {summary.id for summary in await messages.state.list(status="sending")}
    assert await run_worker(run_until_idle, database_url, server.url, 10) == 0

    assert len(interrupted_ids) >= 10
    assert await messages.state.counts() == {"sent": 300}
    assert {chat: server.texts(chat) for chat in texts} == texts
