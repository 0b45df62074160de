"""Serves the console and the HTTP API on one port."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from ...messages import Messages
from ...messages.admin.health import log_unexpected_error
from ...messages.config import Config, parse_listen_address
from ...messages.http_server import serve_http
from ...messages.probes import PROBE_PATHS
from ...messages.tracing import get_tracer
from . import actions, api, event_api, export, integrity, login, message_api, middleware, pages, send_form
from .auth import Authenticator
from .event_api import EVENT_STREAMS, EventStreams
from .metrics import Metrics
from .service import SERVICE, ConsoleService, open_console_service
from .templating import render
from .verifier import VERIFIER, Verifier

SHUTDOWN_SECONDS = 2.0

_HOSTS: web.AppKey[Collection[str]] = web.AppKey("hosts")
_STATIC_FILES = {f"/static/{path.name}": path for path in Path(__file__).with_name("static").iterdir()}


@asynccontextmanager
async def run_server(
    source: Config | Messages,
    authenticator: Authenticator,
    listen: str,
    *,
    hosts: Collection[str] = (),
) -> AsyncIterator[str]:
    """Yield the server's URL. If `source` is a `Messages` object, this process also runs it."""
    host, _ = parse_listen_address(listen)
    async with open_console_service(source) as service:
        app = _create_application(service, authenticator, {name.lower() for name in (host, *hosts)})
        async with serve_http(app, listen, shutdown_seconds=SHUTDOWN_SECONDS) as url:
            yield url


def _create_application(
    service: ConsoleService, authenticator: Authenticator, hosts: Collection[str]
) -> web.Application:
    app = web.Application(middlewares=[_handle_request], client_max_size=middleware.MAX_BODY_BYTES)
    app[SERVICE], app[api.METRICS] = service, Metrics(service)
    app[login.AUTHENTICATOR], app[_HOSTS] = authenticator, hosts
    app[VERIFIER] = Verifier(service.state)
    app[EVENT_STREAMS] = streams = EventStreams(service.event_feed)
    authenticator.revocation_listeners.append(streams.end_streams)
    app.on_shutdown.extend([streams.close, app[VERIFIER].close])
    app.on_response_prepare.append(middleware.add_headers)
    for module in (login, pages, actions, send_form, integrity, export, api, message_api, event_api):
        app.add_routes(module.routes)
    return app


@web.middleware
async def _handle_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Authenticate every route by bearer token or by session, so that a new route is protected by default."""
    if request.path in PROBE_PATHS and request.method in ("GET", "HEAD"):
        return await request.app[SERVICE].probes.handle_request(request)
    try:
        middleware.check_host(request, request.app[_HOSTS])
        if request.path in _STATIC_FILES:
            return web.FileResponse(_STATIC_FILES[request.path], headers={"Cache-Control": "no-cache"})
        with get_tracer().continue_request(request.headers):
            return await (api.authenticate if api.is_api_request(request) else login.authenticate)(request, handler)
    except middleware.EXPECTED_ERRORS as error:
        http_error = middleware.to_http_error(error)
    except ConnectionError:
        http_error = middleware.HttpError(400, "the request was interrupted")
    except Exception as error:
        log_unexpected_error(f"{request.method} {request.path!a}", error)
        http_error = middleware.HttpError(500, "internal error: see the server's log")
    if api.is_api_request(request):
        return api.create_error_response(http_error)
    return render(request, "error", http_error.status, error=http_error)
