"""What the webhook server shares with the probe server and the console."""

import asyncio
import socket

import aiohttp
import pytest
from aiohttp import web

from sendledger import Messages
from sendledger.messages.http_server import serve_http
from sendledger.messages.probes import Probes
from sendledger.replay.inbound.endpoints import Endpoints
from sendledger.replay.inbound.webhook_server import WebhookServer
from tests.support.engines import create_qa
from tests.support.server_shutdown import is_disconnected
from tests.support.wait import wait_until

SECRET = "webhook-Kq7vX2pL"


async def connect_and_yield(client, port, iteration_count):
    client.connect(("127.0.0.1", port))
    for _ in range(iteration_count):
        await asyncio.sleep(0)


async def connect_during_webhook_server_stop(client, iteration_count):
    server = WebhookServer(None, "127.0.0.1", 0)
    await server.start(None)
    await connect_and_yield(client, server.port, iteration_count)
    await server.stop()


async def connect_during_serve_http_exit(client, iteration_count):
    async with serve_http(web.Application(), "127.0.0.1:0", shutdown_seconds=0.1) as url:
        await connect_and_yield(client, int(url.rpartition(":")[2]), iteration_count)


@pytest.mark.parametrize("connect", [connect_during_webhook_server_stop, connect_during_serve_http_exit])
async def test_stop_closes_connection_at_any_stage_of_its_accept(connect):
    for iteration_count in range(8):
        with socket.socket() as client:
            await connect(client, iteration_count)
            client.setblocking(False)
            await wait_until(lambda client=client: is_disconnected(client), 10)


@pytest.fixture
async def port(sqlite_url):
    channel = create_qa(webhook_secret=SECRET, delivery_reports=True)
    async with Messages(sqlite_url, {"qa": channel}, webhooks="127.0.0.1:0") as messages:
        yield messages.webhook_port


async def test_malformed_webhook_request_is_not_logged(port, caplog):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"POST /webhooks/qa?token={SECRET}&text=a b HTTP/1.1\r\nHost: bot\r\n\r\n".encode())
    status_line = await reader.readline()
    writer.close()
    assert (status_line.split()[1], caplog.text) == (b"400", "")


@pytest.mark.parametrize(("method", "path"), [("serve_webhook", "webhooks/qa"), ("serve_media", "media/qa/token/name")])
async def test_unexpected_exception_is_logged_without_secret(port, caplog, monkeypatch, method, path):
    async def raise_error(*arguments, **keywords):
        raise RuntimeError(f"cannot use {SECRET}")

    monkeypatch.setattr(Endpoints, method, raise_error)
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/{path}") as response:
        assert response.status == 500
    assert ("RuntimeError: cannot use [redacted]" in caplog.text, SECRET in caplog.text) == (True, False)


async def test_probe_server_logs_unexpected_exception(sqlite_url, caplog, monkeypatch):
    async def raise_error(*arguments):
        raise RuntimeError("no response")

    monkeypatch.setattr(Probes, "create_response", raise_error)
    messages = Messages(sqlite_url, {"qa": create_qa()})
    async with messages.serve_probes("127.0.0.1:0") as url, aiohttp.request("GET", f"{url}/readyz") as response:
        assert response.status == 500
    assert "RuntimeError: no response" in caplog.text
