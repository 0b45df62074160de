"""Sets up aiohttp's server for the webhook server, the probe server and the console."""

import asyncio
import logging
from typing import override

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from .redacted_logging import format_redacted_traceback, log
from .tracing import get_tracer

BACKLOG = 1024
ACCEPT_ITERATION_COUNT = 4
"""The loop iterations from an accept until the connection's handler task has started."""

_DISABLED_LOGGER = logging.getLogger(f"{__name__}.protocol")
_DISABLED_LOGGER.disabled = True


def create_runner(app: web.Application, shutdown_seconds: float, *, auto_decompress: bool = True) -> web.AppRunner:
    """Return a runner that logs nothing, so `app` must log its own exceptions, as `log_exceptions` does.

    aiohttp's access log and its record for a malformed request quote the request, which can contain a credential.
    """
    return web.AppRunner(
        app,
        access_log=None,
        logger=_DISABLED_LOGGER,
        shutdown_timeout=shutdown_seconds,
        auto_decompress=auto_decompress,
    )


@web.middleware
async def log_exceptions(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Log an unexpected exception of `handler` with its secrets redacted, and respond with 500."""
    try:
        return await handler(request)
    except web.HTTPException:
        raise
    except web.RequestPayloadError, HttpProcessingError:
        # These errors quote the malformed body.
        raise web.HTTPBadRequest from None
    except Exception as error:
        log.error("the HTTP server failed to handle a request\n%s", format_redacted_traceback(error))
        raise web.HTTPInternalServerError from None


async def start_listening(runner: web.AppRunner, host: str, port: int, *, reuse_port: bool = False) -> None:
    """Accept connections until `runner.cleanup()`. Raises `OSError` if the address cannot be bound."""
    with get_tracer().clear_context():
        await _Site(runner, host, port, reuse_port=reuse_port, backlog=BACKLOG).start()


class _Site(web.TCPSite):
    @override
    async def stop(self) -> None:
        """Finish the accepts in progress first. asyncio leaves their sockets open if the server closes before that."""
        if isinstance(self._server, asyncio.Server):
            for listener in self._server.sockets:
                asyncio.get_running_loop().remove_reader(listener.fileno())
            for _ in range(ACCEPT_ITERATION_COUNT):
                await asyncio.sleep(0)
        await super().stop()
