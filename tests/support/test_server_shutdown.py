import asyncio
import socket

import pytest

from tests.support.fake_server import FakeServer
from tests.support.rpc_child import FakeRpcSubprocess
from tests.support.server_shutdown import is_disconnected
from tests.support.tcp_proxy import TcpProxy
from tests.support.telegram_server import TelegramServer
from tests.support.wait import wait_until


class EmptyServer(FakeServer):
    def routes(self):
        return []


@pytest.mark.parametrize("server_class", [FakeRpcSubprocess, TcpProxy, EmptyServer, TelegramServer])
async def test_exit_closes_connection_at_any_stage_of_its_accept(server_class):
    with socket.create_server(("127.0.0.1", 0)) as upstream:
        arguments = [upstream.getsockname()[1]] if server_class is TcpProxy else []
        for iteration_count in range(8):
            with socket.socket() as client:
                async with server_class(*arguments) as server:
                    client.connect(("127.0.0.1", server.port))
                    for _ in range(iteration_count):
                        await asyncio.sleep(0)
                client.setblocking(False)
                await wait_until(lambda client=client: is_disconnected(client))
