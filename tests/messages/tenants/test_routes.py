"""The webhook and media routes of channels that change."""

import asyncio
import json
import socket

import aiohttp

from sendledger import File, InvalidConfig, Messages
from sendledger.adapters import WebhookRequest
from sendledger.adapters.qa.receiver import SECRET_HEADER
from tests.messages.tenants.bots import create_echo_bot, start_task
from tests.support.engines import BlockingAdapter, create_qa
from tests.support.webhook_client import PUBLIC_URL, ignore, push


def build_webhook(secret, id="1"):
    body = json.dumps({"id": id, "chat": "ann", "sender": "ann", "text": "hi", "at": 1.0})
    return WebhookRequest("POST", {SECRET_HEADER: secret}, {}, body.encode())


async def test_webhook_route_follows_the_channel(database_url):
    async with create_echo_bot(database_url) as messages:
        assert messages.webhook_port is None
        await messages.add_channel("bot", create_qa(webhook_secret="old"))
        assert (await push(messages, build_webhook("old")))[0] == 200
        await messages.add_channel("bot", create_qa(webhook_secret="new"), replace=True)
        assert [(await push(messages, build_webhook(secret, "2")))[0] for secret in ("old", "new")] == [401, 200]
        await messages.remove_channel("bot")
        assert (await push(messages, build_webhook("new", "3")))[0] == 404


async def test_webhook_is_retryable_while_its_channel_stops(database_url):
    messages = Messages(
        database_url, {"bot": (qa := BlockingAdapter("hi", webhook_secret="s"))}, webhooks="127.0.0.1:0"
    )
    messages.on_message(ignore)
    async with messages:
        await messages.enqueue("bot:ann", "hi")
        await qa.blocked.wait()
        replacement = await start_task(messages.add_channel("bot", create_qa(webhook_secret="s"), replace=True))
        assert (await push(messages, build_webhook("s")))[0] == 503
        qa.proceed.set()
        await replacement
        assert (await push(messages, build_webhook("s")))[0] == 200


async def test_media_route_follows_the_channel(database_url):
    adapter, urls = create_qa(public_url=PUBLIC_URL), []
    send = adapter.send

    async def record_url(call):
        urls.append(call.url(call.unit.attachment))
        return await send(call)

    async def get_media():
        url = urls[0].replace(PUBLIC_URL, f"http://127.0.0.1:{messages.webhook_port}")
        async with aiohttp.request("GET", url) as response:
            return response.status, await response.read()

    adapter.send = record_url
    async with Messages(database_url, webhooks="127.0.0.1:0") as messages:
        await messages.add_channel("a", adapter)
        await messages.send("a:ann", attachments=[File(b"content", name="a.txt")])
        assert await get_media() == (200, b"content")
        await messages.remove_channel("a")
        assert (await get_media())[0] == 404


async def test_busy_webhook_port_rejects_only_the_channel_that_needs_it(database_url):
    with socket.create_server(("127.0.0.1", 0)) as server:
        async with create_echo_bot(database_url, webhooks=f"127.0.0.1:{server.getsockname()[1]}") as messages:
            error, _ = await asyncio.gather(
                messages.add_channel("a", create_qa(webhook_secret="s")),
                messages.add_channel("b", create_qa()),
                return_exceptions=True,
            )
            assert (type(error), list(messages.channels)) == (InvalidConfig, ["b"])
