"""The child process that runs the bot."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from ...domain.errors import NotRunning
from ...testkit.sandbox import worker

_READ_BYTES = 1 << 16


class BotProcess:
    def __init__(
        self, process: asyncio.subprocess.Process, connection: socket.socket, on_log_line: Callable[[str], None]
    ) -> None:
        self._process, self._connection = process, connection
        self._request_lock = asyncio.Lock()
        self._log_task = asyncio.create_task(self._forward_log(on_log_line))

    @classmethod
    async def start(cls, target: str, directory: Path, on_log_line: Callable[[str], None]) -> Self:
        """Start the application `target`. `on_log_line` gets each line of its stdout and stderr."""
        connection, child_connection = socket.socketpair()
        connection.setblocking(False)
        with child_connection:
            descriptor = child_connection.fileno()
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-uPm", worker.__name__, target, directory, str(descriptor)),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                pass_fds=[descriptor],
                start_new_session=True,
            )
        return cls(process, connection, on_log_line)

    @property
    def pid(self) -> int:
        return self._process.pid

    async def wait_until_idle(self) -> None:
        """Return once the bot has handled every event and sent its replies. Raises `NotRunning` if it has exited."""
        loop = asyncio.get_running_loop()
        async with self._request_lock:
            with suppress(ConnectionError):
                await loop.sock_sendall(self._connection, b"\n")
                if await loop.sock_recv(self._connection, 1):
                    return
        await asyncio.shield(self._log_task)
        raise NotRunning(f"the bot's process exited with status {await self._process.wait()}")

    def kill(self) -> None:
        """Send SIGKILL to the process, and to those that it started."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    async def wait_for_exit(self) -> None:
        await self._process.wait()
        await self._log_task
        self._connection.close()

    async def _forward_log(self, on_log_line: Callable[[str], None]) -> None:
        assert self._process.stdout is not None
        partial_line = b""
        while chunk := await self._process.stdout.read(_READ_BYTES):
            *lines, partial_line = (partial_line + chunk).split(b"\n")
            for line in lines:
                on_log_line(line.decode(errors="replace"))
        if partial_line:
            on_log_line(partial_line.decode(errors="replace"))
