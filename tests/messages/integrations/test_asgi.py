import asyncio

import httpx
from fastapi import FastAPI

from sendledger import File, Messages
from sendledger.adapters import Capabilities
from sendledger.adapters.callback import Callback
from sendledger.adapters.telegram import Telegram
from sendledger.domain.limits import MAX_WEBHOOK_BYTES
from tests.support.telegram_server import TOKEN, TelegramServer
from tests.support.wait import wait_until

SIGNED = {"X-Telegram-Bot-Api-Secret-Token": "secret"}


def create_client(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1", trust_env=False)


async def test_mounted_webhooks_are_registered_verified_and_size_limited(sqlite_url):
    async def generate_endless_body():
        while True:
            yield bytes(MAX_WEBHOOK_BYTES // 4)

    async with TelegramServer() as server:
        channel = Telegram(TOKEN, server.url, webhook_url="https://bot.invalid/chat", webhook_secret="secret")
        messages, app = Messages(sqlite_url, {"tg": channel}, webhooks=None), FastAPI()
        app.mount("/chat", messages.asgi())

        @messages.on_message
        async def echo(inbound):
            await inbound.reply(inbound.text)

        update, path = server.say(7, "hello"), "/chat/webhooks/tg"
        async with create_client(app) as http:
            assert (await http.get("/chat/readyz")).status_code == 503
            assert (await http.get("/chat/livez")).status_code == 200
            assert (await http.post(path, json=update, headers=SIGNED)).status_code == 503
            async with messages.lifespan(app):
                responses = [
                    await http.get("/chat/readyz"),
                    await http.post(path, json=update),
                    await http.post(path, content=b"{", headers=SIGNED),
                    await http.post(path, content=generate_endless_body(), headers=SIGNED),
                    await http.post("/chat/webhooks/other", json=update, headers=SIGNED),
                    await http.post(path, json=update, headers=SIGNED),
                ]
                assert [response.status_code for response in responses] == [200, 401, 400, 413, 404, 200]
                assert await wait_until(lambda: server.texts(7)) == ["hello"]
                await wait_until(lambda: server.calls("setWebhook"))
                assert messages.webhook_port is None


async def test_outer_application_runs_engine_serves_media_and_delegates(sqlite_url):
    urls, events, responses = [], asyncio.Queue(), asyncio.Queue()

    async def deliver(call):
        urls.append(call.url(call.unit.attachment))

    capabilities = Capabilities(text_limit=100, upload=True, served_media=True)
    messages = Messages(
        sqlite_url, {"own": Callback(deliver, capabilities=capabilities, public_url="http://127.0.0.1")}, webhooks=None
    )
    host = FastAPI()
    host.get("/media/{path:path}")(lambda path: f"the host's {path}")
    app = messages.asgi(host)
    events.put_nowait({"type": "lifespan.startup"})
    lifespan_task = asyncio.create_task(app({"type": "lifespan"}, events.get, responses.put))
    assert await responses.get() == {"type": "lifespan.startup.complete"}
    await messages.send("own:ann", attachments=[File(b"bytes", "a b.html")])
    async with create_client(app) as http:
        file = await http.get(urls[0])
        assert (file.content, file.headers["content-type"]) == (b"bytes", "application/octet-stream")
        assert (await http.get(urls[0] + "x")).status_code == 404
        assert (await http.get("/media/a/b/c")).json() == "the host's a/b/c"
        events.put_nowait({"type": "lifespan.shutdown"})
        await lifespan_task
        assert (await http.get("/readyz")).status_code == 503


async def test_engine_start_failure_fails_lifespan(tmp_path):
    (tmp_path / "junk.db").write_text("no database" * 100)
    events, responses = asyncio.Queue(), asyncio.Queue()
    events.put_nowait({"type": "lifespan.startup"})
    await Messages(f"sqlite:///{tmp_path}/junk.db").asgi()({"type": "lifespan"}, events.get, responses.put)
    assert responses.get_nowait()["type"] == "lifespan.startup.failed"
