import traceback

import pytest
from aiohttp import web

from sendledger.adapters import PlatformError
from sendledger.adapters.http import Http
from sendledger.adapters.support.redaction import Secrets
from sendledger.adapters.transport.websocket import Closed, connect
from tests.support.fake_server import FakeServer

SECRET = "hush-hush"


class EchoServer(FakeServer):
    """Receives a list of raw frames, and sends each one back."""

    posting = "echo_frames"
    close_code = None
    answers_pings = True

    def routes(self):
        return [web.get("/", self.echo_frames)]

    async def echo_frames(self, request):
        async with self.websocket(request, autoping=self.answers_pings) as socket:
            async for message in socket:
                for frame in message.json() if message.type is web.WSMsgType.TEXT else ():
                    await socket.send_str(frame)
            self.close_code = socket.close_code
        return socket


@pytest.fixture
async def server():
    async with EchoServer() as server:
        yield server


@pytest.fixture
async def open_socket(server):
    http = Http(Secrets([SECRET]))
    yield lambda **options: connect(http, f"ws://127.0.0.1:{server.port}/?token={SECRET}", **options)
    await http.close()


async def test_non_object_frames_are_skipped_and_close_code_is_sent(server, open_socket):
    async with open_socket(close_code=4000) as socket:
        await socket.send(["not json", "[]", '{"text": "\\ud800"}'])
        assert await socket.receive() == {"text": "\ud800"}
    assert server.close_code == 4000


async def test_poll_timeout_returns_none_and_idle_timeout_raises(open_socket):
    async with open_socket() as socket:
        assert await socket.poll(0.01) is None
        await socket.send(["{}"])
        assert await socket.receive() == {}
        socket.idle = 0.02
        with pytest.raises(PlatformError, match="silent"):
            await socket.receive()


async def test_frame_over_limit_raises(open_socket):
    async with open_socket(limit=100) as socket:
        await socket.send(["x" * 200])
        with pytest.raises(PlatformError, match="exceeds limit"):
            await socket.receive()


async def test_peer_close_code_is_reported(server, open_socket):
    async with open_socket() as socket:
        await server.close_sockets(4004)
        with pytest.raises(Closed) as closed:
            await socket.receive()
    assert closed.value.code == 4004


@pytest.mark.parametrize(("status", "kind"), [(401, "auth"), (503, "transient"), (307, "transient")])
async def test_rejected_handshake_is_classified_without_retry_or_credential(server, open_socket, status, kind):
    server.fail(status, headers={"Location": "/"})
    with pytest.raises(PlatformError) as raised:
        async with open_socket():
            pass
    assert (raised.value.failure.kind, len(server.requests)) == (kind, 1)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


async def test_connection_fails_without_a_pong(server, open_socket):
    server.answers_pings = False
    async with open_socket(ping_interval=0.02) as socket:
        with pytest.raises(PlatformError, match=r"PONG|disconnected"):
            await socket.receive()
