"""Closes a test's server together with the connections that it is still accepting.

asyncio creates a connection's transport some loop iterations after the accept. If the server closes in between, the
socket stays open, and the transport's finalizer raises during a later test.

This module does not import sendledger's own version, because the benchmarks' baselines import the fake servers.
"""

import asyncio
from contextlib import asynccontextmanager, suppress

ACCEPT_ITERATION_COUNT = 4
"""The loop iterations from an accept until the connection's handler task has started."""


class RestartableServer:
    """A base for a server that is an async context manager."""

    @asynccontextmanager
    async def down(self):
        """Stop listening for the duration of the block, then listen again on the same port."""
        await self.__aexit__()
        try:
            yield
        finally:
            await self.__aenter__()


async def close_server(server):
    await _finish_accepting(server)
    server.close()
    server.close_clients()


async def close_runner(runner):
    for site in runner.sites:
        await _finish_accepting(site._server)
    await runner.cleanup()


def is_disconnected(client):
    """Return whether the peer has closed `client`, a non-blocking socket."""
    with suppress(BlockingIOError):
        with suppress(ConnectionResetError):
            return not client.recv(1)
        return True
    return False


async def _finish_accepting(server):
    for listener in server.sockets:
        asyncio.get_running_loop().remove_reader(listener.fileno())
    for _ in range(ACCEPT_ITERATION_COUNT):
        await asyncio.sleep(0)
