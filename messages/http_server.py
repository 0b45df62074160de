"""Runs an aiohttp application on a configured address, for the probe server and the console."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from ..domain.errors import InvalidConfig
from ..replay.http_listener import create_runner, start_listening
from .config import parse_listen_address


@asynccontextmanager
async def serve_http(app: web.Application, address: str, *, shutdown_seconds: float) -> AsyncIterator[str]:
    """Yield the server's URL. On exit, the requests in progress have `shutdown_seconds` to finish."""
    host, port = parse_listen_address(address)
    runner = create_runner(app, shutdown_seconds)
    await runner.setup()
    try:
        try:
            await start_listening(runner, host, port)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise InvalidConfig(f"cannot listen on {address}: {reason}") from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
