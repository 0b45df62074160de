"""Runs an application in real time on simulated channels: `python -m MODULE TARGET DIRECTORY DESCRIPTOR`.

`DESCRIPTOR` is a socket to the parent process. The worker answers each byte once it is idle, and exits at EOF.
"""

import asyncio
import logging
import os
import socket
import sys
from pathlib import Path
from threading import Thread

from msgspec.structs import replace
from sqlalchemy import URL

from ...adapters import Adapter
from ...messages import Messages
from ...store.runtime import Runtime
from .binding import Binding
from .loader import load_bot
from .platform import SimulatedPlatform

PLATFORM_FILE = "platform.jsonl"
_POLL_SECONDS = 0.02
_MAX_BACKOFF_SECONDS = 0.2


class _InteractiveBinding(Binding):
    """Shortens the backoff, because a failing handler would otherwise block its chat for minutes."""

    def _create_adapter(self, channel: str, real: Adapter) -> Adapter:
        adapter = super()._create_adapter(channel, real)
        adapter.options = replace(real.options, max_backoff=min(real.options.max_backoff, _MAX_BACKOFF_SECONDS))
        return adapter


async def _wait_until_idle(messages: Messages, platform: SimulatedPlatform) -> None:
    while platform.has_unrecorded_update:
        await asyncio.sleep(_POLL_SECONDS)
    await messages.until_idle()


def _answer_requests(
    connection: socket.socket, loop: asyncio.AbstractEventLoop, messages: Messages, platform: SimulatedPlatform
) -> None:
    """Runs in a thread, so that the process ends with its parent even if a handler blocks the event loop."""
    try:
        while connection.recv(1):
            future = asyncio.run_coroutine_threadsafe(_wait_until_idle(messages, platform), loop)
            future.add_done_callback(lambda _: connection.send(b"\n"))
    finally:
        os._exit(0)


async def _serve(messages: Messages, platform: SimulatedPlatform, connection: socket.socket) -> None:
    async with messages:
        arguments = (connection, asyncio.get_running_loop(), messages, platform)
        Thread(target=_answer_requests, args=arguments, daemon=True).start()
        await asyncio.Event().wait()


def main(target: str, directory: str, descriptor: str) -> None:
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    messages, platform = load_bot(target), SimulatedPlatform(Path(directory, PLATFORM_FILE))
    logging.basicConfig(format="%(levelname)s %(message)s")
    database = URL.create("sqlite", database=str(Path(directory, "ledger.db"))).render_as_string()
    # Never restored, so that nothing reaches the real database or a real platform at exit.
    _InteractiveBinding(messages, platform).bind(database, Runtime())
    asyncio.run(_serve(messages, platform, connection))


if __name__ == "__main__":
    main(*sys.argv[1:])
