"""Each example runs as documented, in an empty directory, against a fake server."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager, suppress

import httpx
import pytest

from sendledger import Messages
from tests.adapters.slack import fake_server as slack
from tests.support.ports import allocate_port
from tests.support.telegram_server import TelegramServer
from tests.support.wait import wait_until
from tests.system.docs.pages import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
async def telegram(monkeypatch):
    async with TelegramServer() as server:
        monkeypatch.setenv("TELEGRAM_TOKEN", server.token)
        monkeypatch.setenv("TELEGRAM_API_URL", server.url)
        yield server


@pytest.fixture
def port():
    return allocate_port()


@pytest.fixture
async def http(port):
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as client:
        yield client


@asynccontextmanager
async def run_example(directory, *arguments, **settings):
    process = await asyncio.create_subprocess_exec(sys.executable, *arguments, cwd=directory, env=os.environ | settings)
    try:
        yield
    finally:
        process.terminate()
        await process.wait()


async def wait_for_response(http, path):
    async def try_request():
        with suppress(httpx.ConnectError):
            return await http.get(path)

    return await wait_until(try_request)


async def read_counts(directory):
    return await Messages(f"sqlite:///{directory}/sendledger.db").state.counts()


@pytest.mark.parametrize(("name", "recorded"), [("aiogram_before.py", None), ("aiogram_after.py", 1)])
async def test_aiogram_bot_replies_identically_before_and_after(telegram, tmp_path, name, recorded):
    async with run_example(tmp_path, EXAMPLES / name):
        telegram.say(7, "2 * 3 <b>")
        assert await wait_until(lambda: telegram.texts(7)) == ["2 * 3 <b>"]
    assert (await read_counts(tmp_path)).get("sent") == recorded


async def test_bolt_bot_sends_reply_durably_and_status_directly(tmp_path, http, port):
    async with slack.FakeSlack() as server:
        settings = {"SLACK_BOT_TOKEN": slack.TOKEN, "SLACK_SIGNING_SECRET": slack.SECRET, "SLACK_API_URL": server.url}
        async with run_example(tmp_path, EXAMPLES / "bolt_bridge.py", PORT=str(port), no_proxy="*", **settings):
            await wait_for_response(http, "/")
            event = slack.sign_request(await server.say(slack.DIRECT, "hello"))
            for _ in range(2):
                assert (await http.post("/slack/events", content=event.body, headers=event.headers)).is_success
            await wait_until(lambda: server.count() >= 2)
        assert [post["text"] for post in server.shown(slack.DIRECT)] == ["Thinking", "You said: hello"]
    assert (await read_counts(tmp_path))["sent"] == 1
