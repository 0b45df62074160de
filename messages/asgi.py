"""Webhooks, served media and the probes as an ASGI application."""

from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from typing import Any, Self
from urllib.parse import parse_qsl

from ..adapters import WebhookRequest, WebhookResponse
from ..domain.errors import NotRunning, SendledgerError, StoreError
from ..domain.limits import MAX_WEBHOOK_BYTES
from ..replay.inbound.endpoints import HEADERS, NOT_FOUND
from .construction import EngineCreated
from .engine import Engine
from .probes import NO_DATABASE, PROBE_PATHS, STOPPED, Probes

type Fields = MutableMapping[str, Any]
type Receive = Callable[[], Awaitable[Fields]]
type Send = Callable[[Fields], Awaitable[None]]
type Application = Callable[[Fields, Receive, Send], Awaitable[None]]
"""Any ASGI application."""


class AsgiApplication(EngineCreated):
    """The result of `Messages.asgi`.

    As the outermost application it also starts and stops the engine. A mounted one gets no lifespan events.
    """

    def _initialize(
        self,
        engine: Engine,
        probes: Probes,
        lifespan: AbstractAsyncContextManager[object],
        fallback: Application | None,
    ) -> Self:
        self._engine = engine
        self._probes = probes
        self._lifespan = lifespan
        self._fallback = fallback
        return self

    async def __call__(self, scope: Fields, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._run_lifespan(receive, send)
        elif scope["type"] == "http" and (response := await self._route_request(scope, receive)):
            await _send_response(send, response)
        elif self._fallback is not None:
            await self._fallback(scope, receive, send)
        elif scope["type"] == "http":
            await _send_response(send, NOT_FOUND)
        else:
            await send({"type": "websocket.close"})

    async def _run_lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._lifespan)
            except SendledgerError as error:
                # A server treats an exception as "lifespan is unsupported", and would start without the engine.
                await send({"type": "lifespan.startup.failed", "message": str(error)})
                return
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})

    async def _route_request(self, scope: Fields, receive: Receive) -> WebhookResponse | None:
        """Return None for any other path, such as the host application's own `/media/`."""
        engine, is_read = self._engine, scope["method"] in ("GET", "HEAD")
        try:
            match scope["path"].removeprefix(scope.get("root_path", "")).split("/")[1:]:
                case ["webhooks", channel] if channel in engine.adapters:
                    request = _parse_request_head(scope)
                    return await engine.running.serve_webhook(channel, request, partial(_read_body, receive))
                case ["media", channel, signed_token, name] if is_read and channel in engine.adapters:
                    return await engine.running.serve_media(channel, signed_token, name)
                case [name] if is_read and f"/{name}" in PROBE_PATHS:
                    return await self._probes.create_response(f"/{name}")
        except NotRunning:
            return STOPPED
        except StoreError:
            return NO_DATABASE
        return None


def _parse_request_head(scope: Fields) -> WebhookRequest:
    headers = {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in scope["headers"]}
    query = dict(parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True))
    return WebhookRequest(scope["method"], headers, query, b"")


async def _read_body(receive: Receive) -> bytes:
    body, has_more = bytearray(), True
    while has_more and len(body) <= MAX_WEBHOOK_BYTES:
        event = await receive()
        if event["type"] == "http.disconnect":
            raise ConnectionError
        body += event.get("body", b"")
        has_more = event.get("more_body", False)
    return bytes(body)


async def _send_response(send: Send, response: WebhookResponse) -> None:
    headers = HEADERS | {"content-type": response.content_type, "content-length": str(len(response.body))}
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": response.status, "headers": encoded})
    await send({"type": "http.response.body", "body": response.body})
