"""JSON-RPC 2.0 frames, and a client for a subprocess that exchanges one frame per line on its standard streams."""

import asyncio
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from subprocess import PIPE
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...domain.errors import InvalidConfig
from ...domain.failure import Failure
from ...domain.value import Json
from ..call import Call, PlatformError, create_setup_error
from ..http import MAX_DETAIL_LENGTH, MAX_RESPONSE_BYTES
from ..support.redaction import Secrets

INVALID_REQUEST_CODES = (-32700, -32600, -32601, -32602)
"""The standard error codes for a request that was never executed."""

_EXIT_TIMEOUT_SECONDS = 2.0


class RpcError(Struct):
    code: int
    message: str = ""
    data: Any = None


class _Response(Struct):
    result: Any = None
    error: RpcError | None = None


type Classify = Callable[[RpcError], Failure]


def build_request(id: int, method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def parse_result[T](frame: Json, into: type[T], classify: Classify, secrets: Secrets) -> T:
    """Return the result in `frame` as `into`. Raise its error as `PlatformError`, through `classify`, redacted."""
    try:
        response = msgspec.convert(frame, _Response)
        if response.error is None:
            return msgspec.convert(response.result, into)
        failure = classify(response.error)
    except msgspec.ValidationError:
        failure = Failure("unknown", f"JSON-RPC response does not match {getattr(into, '__name__', into)}")
    raise PlatformError(replace(failure, detail=secrets.redact(failure.detail)[:MAX_DETAIL_LENGTH]))


def parse_command_line(command: str | Sequence[str], setting: str) -> list[str]:
    """Return `command` as an argument list, which no shell parses. Raise `InvalidConfig` that names `setting`."""
    arguments = [command] if isinstance(command, str) else command
    is_sequence = isinstance(arguments, list | tuple)
    if not (is_sequence and arguments and all(isinstance(argument, str) and argument for argument in arguments)):
        raise InvalidConfig(f"{setting} must be a program's path, or a list of a program and its arguments")
    return list(arguments)


class _Connection:
    """One subprocess and its pending requests."""

    def __init__(self, process: asyncio.subprocess.Process, secrets: Secrets) -> None:
        self.process = process
        self.responses: dict[int, asyncio.Future[Json | None]] = {}
        self.notifications: asyncio.Queue[Json | None] = asyncio.Queue()
        self.handshake_result: object = None
        self.has_ended = False
        self.last_stderr_line = ""
        self._secrets = secrets
        self._readers = [asyncio.create_task(self._read_stderr()), asyncio.create_task(self._read_frames())]

    async def stop(self) -> None:
        """Close stdin, so that the subprocess finishes its accepted requests and exits. Kill it after a timeout."""
        assert self.process.stdin is not None
        self.has_ended = True
        self.process.stdin.close()
        try:
            await asyncio.wait(self._readers, timeout=_EXIT_TIMEOUT_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.process.wait(), _EXIT_TIMEOUT_SECONDS)
        finally:
            if self.process.returncode is None:
                with suppress(ProcessLookupError):
                    self.process.kill()
            for reader in self._readers:
                reader.cancel()

    async def _read_frames(self) -> None:
        assert self.process.stdout is not None
        try:
            with suppress(ValueError):  # A line over the limit, which may have been the response to any request.
                async for line in self.process.stdout:
                    self._route_frame(line)
                await asyncio.wait(self._readers[:1], timeout=_EXIT_TIMEOUT_SECONDS)
        finally:
            self.has_ended = True
            self.notifications.put_nowait(None)
            for response in self.responses.values():
                if not response.done():
                    response.set_result(None)

    def _route_frame(self, line: bytes) -> None:
        with suppress(ValueError, RecursionError):  # Libraries print banners to stdout.
            match frame := json.loads(line):
                case {"method": str(), "params": dict()}:
                    self.notifications.put_nowait(frame)
                case {"id": int(id)} if id in self.responses and not self.responses[id].done():
                    self.responses[id].set_result(frame)

    async def _read_stderr(self) -> None:
        assert self.process.stderr is not None
        with suppress(ValueError):
            async for line in self.process.stderr:
                text = self._secrets.redact(line.decode(errors="replace")).strip()
                self.last_stderr_line = text[:MAX_DETAIL_LENGTH] or self.last_stderr_line


class JsonRpcSubprocess:
    """Starts `command` on first use and after it exits. It never resends a request, and raises only `PlatformError`."""

    def __init__(
        self, command: Sequence[str], handshake: tuple[str, Json], classify: Classify, secrets: Secrets, timeout: float
    ) -> None:
        """`handshake` is a first request without side effects, so a broken subprocess fails before any send."""
        self._command, self._handshake = command, handshake
        self._classify, self._secrets, self._timeout = classify, secrets, timeout
        self._ids = count(1)
        self._connection: _Connection | None = None
        self._locks: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()

    async def get_handshake_result(self) -> object:
        """Return the result of the handshake request, starting the subprocess if necessary."""
        return (await self._get_connection()).handshake_result

    async def request[T](self, method: str, params: Json, into: type[T], call: Call | None = None) -> T:
        """Call `method` with `params`, and return its result as `into`. Pass `call` with any request that can post."""
        if call is not None:
            call.mark_not_written()
        return await self._request(await self._get_connection(), method, params, into, call)

    async def subscribe(self, method: str, params: Json) -> NotificationStream:
        """Call `method` with `params`, and return the notifications that follow, until this subprocess exits."""
        connection = await self._get_connection()
        await self._request(connection, method, params, object, None)
        return NotificationStream(connection.notifications, lambda: self._build_exit_failure(connection))

    async def close(self) -> None:
        """Stop the subprocess. The next request starts a new one."""
        connection, self._connection = self._connection, None
        if connection is not None:
            await connection.stop()

    async def _get_connection(self) -> _Connection:
        async with self._locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            if self._connection is None or self._connection.has_ended:
                await self.close()
                try:
                    self._connection = await self._start_process()
                except PlatformError as error:
                    raise create_setup_error(Failure(error.failure.kind, error.failure.detail)) from None
            return self._connection

    async def _start_process(self) -> _Connection:
        try:
            # A separate process session keeps Ctrl-C from interrupting the calls in flight.
            process = await asyncio.create_subprocess_exec(
                *self._command, stdin=PIPE, stdout=PIPE, stderr=PIPE, limit=MAX_RESPONSE_BYTES, start_new_session=True
            )
        except OSError as error:
            raise PlatformError(Failure("transient", f"cannot run {self._command[0]}: {error.strerror}")) from None
        connection = _Connection(process, self._secrets)
        try:
            connection.handshake_result = await self._request(connection, *self._handshake, object, None)
        except BaseException:
            await connection.stop()
            raise
        return connection

    async def _request[T](
        self, connection: _Connection, method: str, params: Json, into: type[T], call: Call | None
    ) -> T:
        assert connection.process.stdin is not None
        line = msgspec.json.encode(build_request(id := next(self._ids), method, params)) + b"\n"
        if connection.has_ended:
            raise PlatformError(replace(self._build_exit_failure(connection), not_posted=True))
        if call is not None:
            call.mark_written()
        response = connection.responses[id] = asyncio.get_running_loop().create_future()
        try:
            connection.process.stdin.write(line)
            frame = await asyncio.wait_for(response, None if call else self._timeout)
        except TimeoutError:
            connection.has_ended = True  # The next request starts a new subprocess.
            detail = f"{self._command[0]} did not respond within {self._timeout:g} s"
            raise PlatformError(Failure("transient", detail, outage=True)) from None
        finally:
            del connection.responses[id]
        if frame is None:
            raise PlatformError(self._build_exit_failure(connection))
        return parse_result(frame, into, self._classify, self._secrets)

    def _build_exit_failure(self, connection: _Connection) -> Failure:
        detail = f"{self._command[0]} ended: {connection.last_stderr_line}".removesuffix(": ")
        return Failure("transient", detail, outage=True)


class NotificationStream:
    def __init__(self, queue: asyncio.Queue[Json | None], build_exit_failure: Callable[[], Failure]) -> None:
        self._queue, self._build_exit_failure = queue, build_exit_failure

    async def poll(self, seconds: float) -> Json | None:
        """Return the next notification, or None after `seconds`. Raise `PlatformError` if the subprocess exits."""
        try:
            notification = await asyncio.wait_for(self._queue.get(), seconds)
        except TimeoutError:
            return None
        if notification is None:
            raise PlatformError(self._build_exit_failure())
        return notification
