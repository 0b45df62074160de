"""A reply to an ephemeral command is never visible to the whole group."""

import time
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from sendledger import Messages
from sendledger.adapters import Poll
from sendledger.adapters.telegram import Telegram
from tests.support.engines import FAST_RETRY

GROUP = {"id": -1005, "type": "supergroup"}
RESTRICTION = {"receiver_user_id": 7}


@pytest.fixture
async def bot(sqlite_url):
    requests = []

    async def handle_request(request):
        method, fields = request.path.rpartition("/")[2], await request.json()
        if method == "getMe":
            return web.json_response({"ok": True, "result": {"id": 1, "username": "bot"}})
        if method != "answerCallbackQuery":
            requests.append((method, fields))
        # Telegram can reuse the id of an expired ephemeral message.
        return web.json_response({"ok": True, "result": {"message_id": 0, "ephemeral_message_id": 90, "chat": GROUP}})

    async def reply_to(update, *arguments, **options):
        results = []

        async def reply(inbound):
            results.append(await inbound.reply(*arguments, **options))

        async with messages.receive_context("tg", {"update_id": len(requests), **update}) as context:
            await context.dispatch(reply)
        return results[0]

    async with RawTestServer(handle_request) as server:
        settings = FAST_RETRY | {"rate_limit": False, "typing": False}
        adapter = Telegram("1:token", str(server.make_url("")), webhook_secret="secret", **settings)
        async with Messages(sqlite_url, {"tg": adapter}, webhooks=None) as messages:
            yield SimpleNamespace(messages=messages, requests=requests, reply_to=reply_to)


def build_command(age_seconds=0):
    message = {"message_id": 0, "ephemeral_message_id": 4, "chat": GROUP, "from": {"id": 7}, "text": "/pin"}
    return message | {
        "date": time.time() - age_seconds,
        "entities": [{"type": "bot_command", "offset": 0, "length": 4}],
    }


@pytest.mark.parametrize(("age_seconds", "reference"), [(0, {"ephemeral_message_id": 4}), (60, None)])
async def test_every_reply_part_is_ephemeral(bot, age_seconds, reference):
    result = await bot.reply_to({"message": build_command(age_seconds)}, "word " * 1000)
    assert result.status == "sent"
    sent = [(fields["ephemeral_message_parameters"], fields.get("reply_parameters")) for _, fields in bot.requests]
    assert sent == [(RESTRICTION, reference)] * 2


async def test_reply_to_button_under_ephemeral_message_is_ephemeral(bot):
    await bot.reply_to(
        {"callback_query": {"id": "q", "from": {"id": 7}, "data": "a", "message": build_command()}}, "hi"
    )
    assert bot.requests[0][1]["ephemeral_message_parameters"] == RESTRICTION | {"callback_query_id": "q"}


async def test_poll_reply_is_not_sent(bot):
    result = await bot.reply_to({"message": build_command()}, poll=Poll("Which?", ("a", "b")))
    assert (result.status, bot.requests) == ("failed", [])


async def test_reply_is_edited_and_deleted_as_ephemeral(bot):
    result = await bot.reply_to({"message": build_command()}, "first")
    await bot.messages.edit(result.id, "second")
    await bot.messages.delete(result.id)
    changes = [(name, fields["receiver_user_id"], fields["ephemeral_message_id"]) for name, fields in bot.requests[1:]]
    assert changes == [("editEphemeralMessageText", 7, 90), ("deleteEphemeralMessage", 7, 90)]
