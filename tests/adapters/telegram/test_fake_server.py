"""Other tests rely on the fake server to reject what Telegram rejects."""

import asyncio
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.support.telegram_server import TOKEN
from tests.support.wait import wait_until

SUPERGROUP = -1001
OWN = "400 Bad Request: there is no live location in the message to edit"
NOT_EDITABLE = "400 Bad Request: message can't be edited"
NOT_FOUND = "400 Bad Request: message to edit not found"
BAD_GATEWAY = "502 Bad Gateway"
POLL = {"question": "q", "options": ["a", "b"]}


@pytest.fixture
async def session():
    async with aiohttp.ClientSession() as session:
        yield session


@pytest.fixture
def api(server, session):
    async def invoke(method, **fields):
        async with session.post(f"{server.url}/bot{server.token}/{method}", json=fields) as response:
            body = await response.json()
            return body["result"] if body["ok"] else f"{response.status} {body['description']}"

    return invoke


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"text": " "}, "non-empty"),
        ({"text": "<b></b>"}, "non-empty"),
        ({"text": "x" * 4097}, "too long"),
        ({"text": "<b>x</b>" * 4096 + " "}, "text is too long"),
        ({"text": "a < b"}, "can't parse entities"),
        ({"text": "<p>x</p>"}, "can't parse entities"),
        ({"text": "<b>x"}, "can't parse entities"),
        ({"text": "<b><i>x</b></i>"}, "can't parse entities"),
        ({"reply_markup": {"inline_keyboard": [[{"text": "a", "callback_data": "é" * 33}]]}}, "BUTTON_DATA"),
        ({"reply_parameters": {"message_id": 9}}, "replied not found"),
    ],
)
async def test_invalid_message_is_rejected(api, server, fields, expected_error):
    assert expected_error in await api("sendMessage", **{"chat_id": 5, "text": "x", "parse_mode": "HTML", **fields})
    assert server.texts(5) == []


@pytest.fixture
def probe(api):
    async def probe_message(chat, message, latitude=0):
        fields = {"chat_id": chat, "message_id": message["message_id"], "latitude": latitude, "longitude": 0}
        return await api("editMessageLiveLocation", **fields)

    return probe_message


async def test_private_chats_and_basic_groups_share_one_id_sequence(api, probe):
    messages = [await api("sendMessage", chat_id=chat, text="a") for chat in (5, 6, -7, SUPERGROUP, -1002, 5)]
    assert [message["message_id"] for message in messages] == [1, 2, 3, 1, 1, 4]
    assert await probe(5, messages[1]) == NOT_FOUND


async def test_ids_start_at_next_id_and_have_gaps(api, server):
    server.configure_ids(5, next_id=10**6, max_gap=3)
    ids = [(await api("sendMessage", chat_id=6, text="a"))["message_id"] for _ in range(30)]
    assert 10**6 <= ids[0] <= 10**6 + 3
    assert {second - first for first, second in pairwise(ids)} == {1, 2, 3, 4}


@pytest.mark.parametrize(
    ("method", "fields", "expected_response"),
    [
        ("sendMessage", {"text": "a"}, OWN),
        ("sendMessage", {"text": "a", "reply_markup": {"inline_keyboard": [[{"text": "a", "url": "tg://a"}]]}}, OWN),
        ("sendMessage", {"text": "a", "reply_markup": {"keyboard": [["a"]]}}, NOT_EDITABLE),
        ("sendMessage", {"text": "a", "reply_markup": {"force_reply": True}}, NOT_EDITABLE),
        ("sendMessage", {"text": "a", "reply_markup": {"remove_keyboard": True}}, NOT_EDITABLE),
        ("sendDocument", {"document": "file1"}, OWN),
        ("sendPoll", POLL, OWN),
        ("sendPoll", POLL | {"is_closed": True}, NOT_EDITABLE),
        ("sendSticker", {"sticker": "file1"}, NOT_EDITABLE),
        ("sendDice", {}, NOT_EDITABLE),
        ("sendLocation", {"latitude": 1, "longitude": 2}, NOT_EDITABLE),
        ("forwardMessage", {"from_chat_id": 6, "message_id": 1}, NOT_EDITABLE),
    ],
)
async def test_probe_response_for_own_message_depends_on_its_content(server, probe, method, fields, expected_response):
    server.add_file("a", b"bytes")
    server.say(6, "a")
    message = server.call_as_other_program(method, chat_id=5, **fields)
    assert await probe(5, message) == expected_response
    assert server.messages(5) == [message]


async def test_probe_distinguishes_foreign_inline_and_deleted_messages(api, server, probe):
    assert await probe(5, server.say(5, "a", via_bot=server.me)["message"]) == OWN
    message = server.say(5, "a")["message"]
    assert await probe(5, message) == NOT_EDITABLE
    await api("deleteMessage", chat_id=5, message_id=message["message_id"])
    assert await probe(5, message) == NOT_FOUND


async def test_probe_reports_foreign_channel_post_as_own_with_edit_right(api, server, probe):
    server.configure(SUPERGROUP, type="channel")
    foreign, own = server.say(SUPERGROUP, "a")["channel_post"], await api("sendMessage", chat_id=SUPERGROUP, text="a")
    assert "from" not in own
    assert [await probe(SUPERGROUP, own), await probe(SUPERGROUP, foreign)] == [OWN, NOT_EDITABLE]
    server.configure(SUPERGROUP, can_edit_messages=True)
    assert await probe(SUPERGROUP, foreign) == OWN


async def test_probe_moves_active_live_location_unless_latitude_is_invalid(api, server, probe):
    message = await api("sendLocation", chat_id=5, latitude=1, longitude=2, live_period=60)
    assert await probe(5, message, latitude=91) == "400 Bad Request: invalid live location specified"
    assert server.messages(5) == [message]
    assert (await probe(5, message))["location"] == {"latitude": 0, "longitude": 0, "live_period": 60}
    server.messages(5)[0]["date"] -= 60
    assert await probe(5, message, latitude=91) == NOT_EDITABLE


async def test_reply_contains_its_parent_only_within_the_same_topic(api, server):
    server.configure_ids(SUPERGROUP, next_id=100)
    send = partial(api, "sendMessage", chat_id=SUPERGROUP, text="a")
    parent = await send(message_thread_id=7)
    assert "forum_topic_created" in parent.pop("reply_to_message")
    reply = await send(reply_parameters={"message_id": 100})
    assert (reply["message_thread_id"], reply["reply_to_message"]) == (7, parent)
    reply = await send(reply_parameters={"message_id": 100}, message_thread_id=8)
    assert (reply["reply_to_message"]["message_id"], reply["external_reply"]["message_id"]) == (8, 100)


async def test_text_is_normalized_and_entities_are_moved(api):
    message = await api("sendMessage", chat_id=5, text="\n a\r\n<b>b\tc\u202e \n</b>", parse_mode="HTML")
    assert (message["text"], message["entities"]) == ("a\nb c", [{"type": "bold", "offset": 2, "length": 3}])


async def test_random_faults_are_seeded_and_occur_before_and_after_the_effect(api, server):
    results = []
    for _ in range(2):
        await server.reset()
        server.fail_randomly(0.5, seed=1, methods=["sendMessage"])
        failed = {text for text in map(str, range(40)) if await api("sendMessage", chat_id=5, text=text) == BAD_GATEWAY}
        assert set() < failed & set(server.texts(5)) < failed
        assert [await api("sendChatAction", chat_id=5, action="typing") for _ in range(10)] == [True] * 10
        results.append((failed, server.texts(5)))
    assert results[0] == results[1]


async def test_offset_confirms_updates_permanently(api, server):
    first, second = server.say(5, "a"), server.say(5, "b")
    assert await api("getUpdates") == [first, second]
    assert await api("getUpdates", offset=second["update_id"]) == [second]
    assert await api("getUpdates", offset=first["update_id"]) == [second]


async def test_second_poll_terminates_first_and_gets_next_update(api, server):
    polls = [asyncio.create_task(api("getUpdates", timeout=30)) for _ in range(2)]
    [ended], [waiting] = await asyncio.wait(polls, return_when=asyncio.FIRST_COMPLETED)
    assert ended.result().startswith("409")
    update = server.say(5, "a")
    assert await waiting == [update]


async def test_webhook_disables_polling_and_is_retried_until_accepted(api, server):
    secrets = asyncio.Queue()
    statuses = [200, 500]

    async def handle_webhook(request):
        secrets.put_nowait(request.headers["X-Telegram-Bot-Api-Secret-Token"])
        return web.Response(status=statuses.pop())

    async with RawTestServer(handle_webhook) as receiver:
        await api("setWebhook", url=str(receiver.make_url("/")), secret_token="abc")
        assert (await api("getUpdates")).startswith("409")
        server.say(5, "a")
        assert [await secrets.get(), await secrets.get()] == ["abc", "abc"]
        await wait_until(lambda: not server.updates.pending)
        assert (await api("getWebhookInfo"))["pending_update_count"] == 0
    await api("deleteWebhook")
    assert await api("getUpdates") == []


async def test_drafts_require_private_chat_and_callback_query_is_answered_once(api, server):
    assert await api("sendMessageDraft", chat_id=5, draft_id=1, text="a") is True
    assert (await api("sendMessageDraft", chat_id=-5, draft_id=1, text="a")).startswith("400")
    await api("sendMessage", chat_id=5, text="a")
    query_id = server.press(5, 1, "yes")["callback_query"]["id"]
    assert await api("answerCallbackQuery", callback_query_id=query_id) is True
    assert "too old" in await api("answerCallbackQuery", callback_query_id=query_id)


async def test_file_download_requires_token(api, server, session):
    path = (await api("getFile", file_id=server.add_file("a", b"bytes")["file_id"]))["file_path"]
    assert await (await session.get(f"{server.url}/file/bot{TOKEN}/{path}")).read() == b"bytes"
    assert (await session.get(f"{server.url}/file/bot1:wrong/{path}")).status == 401


async def test_subprocess_accepts_forms_and_control_requests(session):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "tests.support.telegram_server", cwd=Path(__file__).parents[3], stdout=-1
    )
    try:
        url = (await process.stdout.readline()).decode().strip()
        await session.post(f"{url}/control/say", json={"chat": 5, "text": "hello"})
        await session.post(f"{url}/bot{TOKEN}/sendMessage", data={"chat_id": "5", "text": "a&b"})
        state = await (await session.get(f"{url}/control/state")).json()
        assert (state["chats"]["5"][0]["text"], state["pending"][0]["message"]["text"]) == ("a&b", "hello")
        await session.post(f"{url}/control/reset")
        assert await (await session.get(f"{url}/control/counts")).json() == {"requests": 0, "messages": 0}
    finally:
        process.terminate()
        await process.wait()
