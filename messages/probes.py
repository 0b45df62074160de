"""The liveness and readiness probes, for the probe server, the ASGI application and the console.

A response is a fixed text, so it needs no authentication. No channel affects it: a restart repairs neither a platform
nor a token, and a worker that is out of service would fail its other channels too.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

lazy from aiohttp import web

from ..adapters import WebhookResponse
from ..domain.errors import NotRunning, StoreError
from ..replay.inbound.endpoints import HEADERS
from ..replay.redacted_logging import log
from ..store.async_event_store import AsyncEventStore
from .engine import Engine
lazy from ..replay.http_listener import log_exceptions
lazy from .http_server import serve_http

PROBE_PATHS = ("/livez", "/readyz")
DATABASE_TIMEOUT_SECONDS = 2.0
SHUTDOWN_SECONDS = 0.1

ALIVE = WebhookResponse(200, b"alive")
READY = WebhookResponse(200, b"ready")
STARTING = WebhookResponse(503, b"the engine is starting")
STOPPING = WebhookResponse(503, b"the engine is stopping")
STOPPED = WebhookResponse(503, b"the engine is not running")
NO_DATABASE = WebhookResponse(503, b"the database is unavailable")


class Probes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._query: asyncio.Task[bool] | None = None
        """Shared by concurrent requests, so that they occupy at most one of the store's threads."""
        self._url: str | None = None

    async def create_response(self, path: str) -> WebhookResponse:
        """`path` is one of `PROBE_PATHS`. Any response to `/livez` shows that the event loop is not blocked."""
        return ALIVE if path == "/livez" else await self._check_readiness()

    async def handle_request(self, request: web.Request) -> web.Response:
        response = await self.create_response(request.path)
        headers = HEADERS | {"content-type": response.content_type}
        return web.Response(status=response.status, body=response.body, headers=headers)

    @asynccontextmanager
    async def serve(self, address: str | None) -> AsyncIterator[str | None]:
        """Serve only the probes on `address`, unless it is None or they are served already. Yields the server's URL."""
        if address is None or self._url is not None:
            yield self._url
            return
        app = web.Application(middlewares=[log_exceptions])
        app.add_routes([web.get(path, self.handle_request) for path in PROBE_PATHS])
        try:
            async with serve_http(app, address, shutdown_seconds=SHUTDOWN_SECONDS) as self._url:
                log.info("serving /livez and /readyz on %s", self._url)
                yield self._url
        finally:
            self._url = None

    async def _check_readiness(self) -> WebhookResponse:
        engine = self._engine
        if engine.replayer is not None and engine.replayer.shutdown.has_begun:
            return STOPPING
        if engine.is_in_transition:
            return STARTING
        try:
            store = engine.shared_store or engine.store
        except NotRunning:
            return STOPPED
        if self._query is None or self._query.done():
            self._query = asyncio.create_task(_is_database_available(store))
        done, _ = await asyncio.wait([query := self._query], timeout=DATABASE_TIMEOUT_SECONDS)
        return READY if done and query.result() else NO_DATABASE


async def _is_database_available(store: AsyncEventStore) -> bool:
    try:
        await store.read(lambda session: session.run_text("SELECT 1"))
    except StoreError, NotRunning:
        return False
    return True
