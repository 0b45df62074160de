"""The base class of a fake JSON-RPC subprocess. The subprocess only relays its pipes, so the state outlives it."""

import asyncio
import json
import sys
from contextlib import suppress

from tests.support.ports import allocate_port
from tests.support.server_shutdown import RestartableServer, close_server

RELAY = """
import _socket, os, select, sys
peer = _socket.socket()
if peer.connect_ex(("127.0.0.1", int(sys.argv[1]))):
    sys.exit("the platform is out of reach")
peer.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
while True:
    for source in select.select([0, peer], [], [])[0]:
        data = os.read(0, 65536) if source == 0 else peer.recv(65536)
        if not data:
            os._exit(0)
        peer.sendall(data) if source == 0 else os.write(1, data)
"""


class RpcErrorResponse(Exception):
    def __init__(self, code, message="refused", data=None):
        self.error = {"code": code, "message": message, "data": data}


class FakeRpcSubprocess(RestartableServer):
    """`methods` maps each name to a function of the connection and params, whose signature rejects unknown keys."""

    methods = {}

    def __init__(self):
        self.port, self.started = 0, 0
        self.calls, self.faults, self.connections, self.watchers = [], [], set(), set()

    @property
    def command(self):
        return [sys.executable, "-ISc", RELAY, str(self.port)]

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self.port or allocate_port(), limit=1 << 26)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *error):
        await close_server(self._server)
        self.close_connections()

    def close_connections(self):
        self.watchers.clear()
        for connection in self.connections:
            connection.close()

    def fail(self, error=None, *, on="send", posted=False):
        """Fail the next call of `on` with `error`, or else exit. With `posted`, the call takes effect first."""
        self.faults.append((on, error, posted))

    def notify(self, method, params):
        for watcher in self.watchers:
            write_frame(watcher, {"method": method, "params": params})

    async def _serve(self, reader, connection):
        self.started += 1
        self.connections.add(connection)
        with suppress(ConnectionError):
            async for line in reader:
                request = json.loads(line)
                try:
                    write_frame(connection, {"id": request["id"], "result": self._dispatch(connection, request)})
                except RpcErrorResponse as error:
                    write_frame(connection, {"id": request["id"], "error": error.error})
        self.connections.discard(connection)
        self.watchers.discard(connection)
        connection.close()

    def _dispatch(self, connection, request):
        name = request["method"]
        self.calls.append((name, request["params"]))
        if request["jsonrpc"] != "2.0" or name not in self.methods:
            raise RpcErrorResponse(-32601)
        fault = next((item for item in self.faults if item[0] == name), None)
        try:
            result = self.methods[name](self, connection, **request["params"]) if not fault or fault[2] else None
        except TypeError as error:
            raise RpcErrorResponse(-32602, str(error)) from None
        if fault:
            self.faults.remove(fault)
            raise fault[1] or ConnectionError
        return result


def write_frame(connection, frame):
    connection.write(json.dumps({"jsonrpc": "2.0", **frame}).encode() + b"\n")
