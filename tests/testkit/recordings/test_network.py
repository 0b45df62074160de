"""Handlers that connect to a server on loopback."""

import asyncio
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import aiohttp
import pytest
from openai import AsyncOpenAI

from sendledger import StepError
from sendledger.testkit import replay
from tests.testkit.recordings.bots import assert_same, create_bot, echo, list_changes, say_all


class ModelHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.request_count += 1
        time.sleep(self.server.delay)
        body = b'{"choices": [{"message": {"content": "Hello"}}]}'
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), ModelHandler) as server:
        server.request_count, server.delay, server.url = 0, 0.02, f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


async def call_model(url):
    async with aiohttp.ClientSession() as session, session.post(url, json={}) as response:
        return (await response.json())["choices"][0]["message"]["content"]


def test_new_step_calls_its_model_and_the_engine(record, server):
    client = AsyncOpenAI(base_url=server.url, api_key="unused", max_retries=0)

    async def handler(inbound, _):
        async def complete():
            await inbound.reply("Thinking")
            return (await client.chat.completions.create(model="any", messages=[])).choices[0].message.content

        await inbound.reply(await inbound.run_step("model", complete, idempotent=True, attempts=1))

    def scenario(sandbox):
        sandbox.say("tg:1", "a")
        sandbox.advance(3600)
        sandbox.say("tg:1", "b")

    path = record(create_bot(echo), scenario)
    for _ in range(2):  # The client's pooled connection belongs to the first replay's event loop.
        result = replay(create_bot(handler), path, run_steps=True)
        assert list_changes(result) == [("tg:1", [text], ["Thinking", "Hello"]) for text in "ab"]
    assert server.request_count == 4


def test_recorded_answer_waits_for_a_slow_step(record, server):
    async def handler(inbound, _, url=None):
        if url:
            await inbound.run_step("model", call_model, url, idempotent=True)
        await inbound.reply(await inbound.ask_text("Name?"))

    path, server.delay = record(create_bot(handler), say_all("go", "Ada")), 1.6
    assert_same(create_bot(lambda *args: handler(*args, server.url)), path, 2, run_steps=True)
    assert server.request_count == 1


def test_step_connects_again_after_each_crash(record, server):
    async def handler(inbound, _):
        await inbound.run_step("model", call_model, server.url, idempotent=True)
        await inbound.reply(inbound.text)

    path = record(create_bot(echo), say_all("a"))
    result = assert_same(create_bot(handler), path, 1, run_steps=True, crash=True)
    assert server.request_count > result.crash_count > 10


def test_step_timeout_uses_real_time(record, server):
    async def handler(inbound, _):
        try:
            await inbound.run_step("model", call_model, server.url, idempotent=True, timeout=0.1, attempts=1)
        except StepError as error:
            await inbound.reply(str(error), plain=True)

    server.delay = 30
    [difference] = replay(create_bot(handler), record(create_bot(echo), say_all("a")), run_steps=True).differences
    assert "no result in 0.1 s" in difference.replayed[0]


def test_step_is_woken_by_a_thread_and_waits_for_no_answer_in_real_time(record):
    async def handler(inbound, _):
        async def confirm():
            loop, is_done = asyncio.get_running_loop(), asyncio.Event()
            Thread(target=lambda: (time.sleep(0.05), loop.call_soon_threadsafe(is_done.set))).start()
            await is_done.wait()
            return bool(await inbound.ask("Sure?", timeout=3000))

        await inbound.run_step("confirm", confirm, idempotent=True, timeout=4000)

    [difference] = replay(create_bot(handler), record(create_bot(echo), say_all("a")), run_steps=True).differences
    assert (difference.replayed, difference.notes) == (["Sure? [Yes] [No]"], [])


@pytest.mark.parametrize("run_steps", [False, True])
def test_connection_outside_a_step_is_not_opened(record, server, run_steps):
    async def handler(inbound, _):
        await inbound.reply(await call_model(server.url) if inbound.text == "a" else inbound.text)

    path = record(create_bot(echo), say_all("a", "b"))
    result = replay(create_bot(handler), path, run_steps=run_steps, allow_skipped=True)
    assert (result.differences, result.skipped) == ([], {"the handler opens a connection outside a step": 1})
    assert server.request_count == 0
