"""The base class of the fake platform servers. It listens on loopback, records requests and injects faults."""

import asyncio
from collections.abc import Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

from tests.support.ports import allocate_port
from tests.support.server_shutdown import RestartableServer, close_runner


@dataclass(slots=True)
class RecordedRequest:
    operation: str
    """The name of the handler."""
    method: str
    path: str
    query: Mapping[str, str]
    headers: Mapping[str, str]
    fields: object = None
    """The parsed body, if the handler passed it to `record_fields`."""
    status: int | None = None
    """None until the response is sent, and 0 if the connection was dropped."""


@dataclass(slots=True)
class Fault:
    operation: str
    status: int
    body: object
    headers: Mapping[str, str] | None
    posted: bool
    drop: bool


class ErrorResponse(Exception):
    """Raise it in a handler to respond with `status` and the JSON `body`."""

    def __init__(self, status, body=None, headers=None):
        self.status, self.body, self.headers = status, body, headers


class FakeServer(RestartableServer):
    """Subclass it with `routes`. It runs inside `async with`, at `url`."""

    posting = "post"
    """The operation that a fault applies to, unless it names another."""
    max_request_bytes = 64 << 20

    def __init__(self, *, record=True):
        self.requests, self.faults, self.sockets = [], [], set()
        self.port = 0
        self.record, self._records_by_request = record, {}

    def routes(self):
        """Return aiohttp route definitions, such as `web.post("/messages", self.post)`."""
        raise NotImplementedError

    def count(self):
        """Return the number of messages that bots have posted. Benchmarks read it at `/control/counts`."""
        raise NotImplementedError

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    async def __aenter__(self):
        app = web.Application(middlewares=[self._serve], client_max_size=self.max_request_bytes)
        app.add_routes([*self.routes(), web.get("/control/counts", self._get_counts)])
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port or allocate_port(), backlog=1024).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def __aexit__(self, *error):
        await self.close_sockets(1001)
        await close_runner(self._runner)

    def fail(self, status=500, body=None, *, headers=None, on=None, posted=False, drop=False, times=1):
        """Give the next call this response, or none if `drop`. With `posted`, the call takes effect first."""
        self.faults += [Fault(on or self.posting, status, body, headers, posted, drop)] * times

    def calls(self, operation):
        return [item for item in self.requests if item.operation == operation]

    def record_fields(self, request, fields):
        """Add the parsed body `fields` to the record of `request`, and return it."""
        self._records_by_request[id(request)].fields = fields
        return fields

    @asynccontextmanager
    async def websocket(self, request, **options):
        """Accept a WebSocket. The handler must return it after the block."""
        socket = web.WebSocketResponse(timeout=0.1, **options)
        await socket.prepare(request)
        self.sockets.add(socket)
        try:
            yield socket
        finally:
            self.sockets.discard(socket)

    async def close_sockets(self, code):
        await asyncio.gather(*(socket.close(code=code) for socket in self.sockets))

    @web.middleware
    async def _serve(self, request, handler):
        operation = request.match_info.handler.__name__
        recorded = RecordedRequest(operation, request.method, request.path, request.query, request.headers)
        if self.record:
            self.requests.append(recorded)
        if fault := next((item for item in self.faults if item.operation == operation), None):
            self.faults.remove(fault)
        self._records_by_request[id(request)] = recorded
        try:
            response = await handler(request) if fault is None or fault.posted else None
        except ErrorResponse as error:
            response = web.json_response(error.body, status=error.status, headers=error.headers)
        except ConnectionError:  # The client was killed in the middle of its request.
            recorded.status = 0
            return web.Response(status=400)
        finally:
            del self._records_by_request[id(request)]
        if fault is not None:
            response = web.json_response(fault.body, status=fault.status, headers=fault.headers)
            if fault.drop and request.transport:
                request.transport.abort()
        recorded.status = 0 if fault and fault.drop else response.status
        return response

    async def _get_counts(self, request):
        return web.json_response({"messages": self.count()})
