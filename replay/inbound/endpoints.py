"""The webhook and media endpoints, independent of the HTTP server that serves them."""

import asyncio
from collections.abc import Awaitable, Callable

from ...adapters import WebhookRequest, WebhookResponse
from ...domain.limits import MAX_WEBHOOK_BYTES
from ...store.async_event_store import AsyncEventStore
from ..channel.media import NO_SUCH_FILE, serve_media
from .ingress import OVERSIZED, SERVICE_UNAVAILABLE
lazy from ..channel_worker import ChannelWorker

BODY_TIMEOUT_SECONDS = 30.0
HEADERS = {"x-content-type-options": "nosniff"}
NOT_FOUND = WebhookResponse(404, b"no webhook is configured at this path")
REQUEST_TIMEOUT = WebhookResponse(408, b"timed out reading the request body")


class Endpoints:
    def __init__(self, store: AsyncEventStore, find_worker: Callable[[str], ChannelWorker | None]) -> None:
        self._store = store
        self._find_worker = find_worker

    async def serve_media(self, channel: str, signed_token: str, name: str) -> WebhookResponse:
        if (worker := self._find_worker(channel)) is None or not worker.serves_media:
            return NO_SUCH_FILE
        return await serve_media(self._store, worker.channel.adapter, signed_token, name)

    async def serve_webhook(
        self, channel: str, head: WebhookRequest, read_body: Callable[[], Awaitable[bytes]]
    ) -> WebhookResponse:
        """Handle the request `head`, which has no body yet. `read_body` may stop once it exceeds the size limit."""
        if (worker := self._find_worker(channel)) is None or worker.inbound is None or not worker.serves_webhook:
            return NOT_FOUND
        if int(head.headers.get("content-length", 0)) > MAX_WEBHOOK_BYTES:
            return OVERSIZED
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                body = await read_body()
        except TimeoutError, ConnectionError:
            return REQUEST_TIMEOUT
        if worker.inbound.is_stopping:
            return SERVICE_UNAVAILABLE
        return await worker.inbound.ingress.handle_webhook(head._replace(body=body))
