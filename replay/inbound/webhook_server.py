"""The one HTTP server that all channels share: `/webhooks/<channel>`, and `/media/` for stored attachments."""

import asyncio
from collections.abc import Awaitable, Callable
from errno import EADDRINUSE

from aiohttp import web

from ...adapters import WebhookRequest, WebhookResponse
from ...domain.errors import InvalidConfig
from ...domain.limits import MAX_WEBHOOK_BYTES
from ..http_listener import create_runner, log_exceptions, start_listening
from .endpoints import HEADERS, Endpoints

SHUTDOWN_SECONDS = 1.0
"""An aborted request is not acked, so the platform delivers it again."""


class WebhookServer:
    def __init__(self, endpoints: Endpoints, host: str, port: int) -> None:
        self.port = port
        self._host = host
        self._endpoints = endpoints
        app = web.Application(middlewares=[log_exceptions], client_max_size=MAX_WEBHOOK_BYTES + 1)
        app.router.add_route("*", "/webhooks/{channel}", self._serve_webhook)
        app.router.add_get("/media/{channel}/{signed_token}/{name}", self._serve_media)
        self._runner = create_runner(app, SHUTDOWN_SECONDS, auto_decompress=False)

    async def start(self, has_other_workers: Callable[[], Awaitable[bool]]) -> None:
        await self._runner.setup()
        try:
            # SO_REUSEPORT lets a new worker start before the old one exits. It would also split the requests with
            # an unrelated bot on the same port, so a port in use is accepted only if this ledger has another worker.
            if self.port and await self._is_port_in_use() and not await has_other_workers():
                raise OSError(EADDRINUSE, "it is in use, and not by a worker of this ledger")
            await start_listening(self._runner, self._host, self.port, reuse_port=self.port != 0)
        except OSError as error:
            raise InvalidConfig(f"cannot serve webhooks on {self._host}:{self.port}: {error.strerror}") from None
        self.port = self._runner.addresses[0][1]

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def _is_port_in_use(self) -> bool:
        loop = asyncio.get_running_loop()
        try:
            (await loop.create_server(asyncio.Protocol, self._host, self.port, start_serving=False)).close()
        except OSError as error:
            return error.errno == EADDRINUSE
        return False

    async def _serve_media(self, request: web.Request) -> web.Response:
        return _convert_response(await self._endpoints.serve_media(**request.match_info))

    async def _serve_webhook(self, request: web.Request) -> web.Response:
        headers = {name.lower(): value for name, value in request.headers.items()}
        head = WebhookRequest(request.method, headers, dict(request.query), b"")
        return _convert_response(await self._endpoints.serve_webhook(request.match_info["channel"], head, request.read))


def _convert_response(response: WebhookResponse) -> web.Response:
    return web.Response(status=response.status, body=response.body, content_type=response.content_type, headers=HEADERS)
