"""A reverse proxy that injects faults in front of Synapse."""

import asyncio

import aiohttp
from aiohttp import web
from yarl import URL

from tests.support.ports import allocate_port
from tests.support.server_shutdown import close_runner


class FaultProxy:
    def __init__(self, upstream):
        self._upstream, self._port = upstream, 0
        self.polling = asyncio.Event()
        """Set once the client has completed its initial sync."""
        self.next_fault = None
        """The response to the next send, or "lose" to forward the request and drop its response."""
        self.throttles_paging, self.page_tokens = False, []
        """Whether every second request for a page of history gets a 429, and the `from` of each such request."""

    @property
    def url(self):
        return f"http://127.0.0.1:{self._port}"

    async def __aenter__(self):
        self._session = aiohttp.ClientSession()
        self._runner = web.ServerRunner(web.Server(self._forward, handler_cancellation=True), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port or allocate_port()).start()
        self._port = self._runner.addresses[0][1]
        return self

    async def __aexit__(self, *error):
        await close_runner(self._runner)
        await self._session.close()

    async def _forward(self, request):
        fault = None
        if "/send/" in request.path:
            fault, self.next_fault = self.next_fault, None
        if isinstance(fault, web.Response):
            return fault
        if request.path.endswith("/messages") and self.throttles_paging:
            self.page_tokens.append(request.query["from"])
            if len(self.page_tokens) % 2 == 0:
                return web.json_response({"errcode": "M_LIMIT_EXCEEDED", "retry_after_ms": 10}, status=429)
        if "since" in request.query:
            self.polling.set()
        url = URL(self._upstream + request.raw_path, encoded=True)
        headers = {name: request.headers[name] for name in ("Authorization", "Content-Type") if name in request.headers}
        async with self._session.request(request.method, url, headers=headers, data=await request.read()) as response:
            body = await response.read()
        if fault == "lose":
            request.transport.abort()
        return web.Response(status=response.status, body=body)
