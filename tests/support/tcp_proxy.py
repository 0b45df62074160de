"""A TCP proxy in front of a real server on loopback, with which a test can drop connections."""

import asyncio
from contextlib import suppress

from tests.support.ports import allocate_port
from tests.support.server_shutdown import RestartableServer, close_server


class TcpProxy(RestartableServer):
    def __init__(self, upstream_port):
        self.upstream_port, self.port, self.written = upstream_port, 0, bytearray()
        self.drop_response_containing = None
        """The next response that contains these bytes closes the connection instead."""
        self._writers = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self.port or allocate_port())
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *error):
        await close_server(self._server)
        self.close_connections()

    def close_connections(self):
        for writer in self._writers:
            writer.close()

    async def _serve(self, client_reader, client):
        server_reader, server = await asyncio.open_connection("127.0.0.1", self.upstream_port)
        self._writers |= {client, server}
        await asyncio.gather(self._copy(client_reader, server, False), self._copy(server_reader, client, True))
        self._writers -= {client, server}

    async def _copy(self, reader, writer, is_response):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                if not is_response:
                    self.written += data
                elif self.drop_response_containing and self.drop_response_containing in data:
                    self.drop_response_containing = None
                    break
                writer.write(data)
        writer.close()
