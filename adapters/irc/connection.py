"""One registered IRC connection.

IRC does not acknowledge commands, but a server processes them in order. `execute` therefore writes a PING after its
commands: an error for them arrives before the PONG. A connection never reconnects; the next call opens a new one.
"""

import asyncio
import ssl
from base64 import b64encode
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from secrets import token_hex

from ...domain.failure import Failure
from ..call import Call, PlatformError, refused
from .lines import Line, decode_line, encode_lines, fold_case, parse_line

PING_INTERVAL_SECONDS = 60.0  # After this idle time a PING is sent. After twice this time the connection is closed.

_TAG_CAPABILITIES = {"message-tags", "account-tag"}
_SASL_CHUNK_BYTES = 400
_ALTERNATE_NICK_COUNT = 3
_NUMERICS_WITHOUT_TARGET = ("263", "411", "412", "417", "451", "461")


@dataclass(frozen=True, slots=True)
class Login:
    host: str
    port: int
    tls: ssl.SSLContext | None
    nick: str
    password: str | None = field(repr=False)
    sasl: tuple[str, str] | None = field(repr=False)


def create_outage_error(detail: str, *, not_posted: bool = True) -> PlatformError:
    return PlatformError(Failure("transient", detail, not_posted=not_posted, outage=True))


class Connection:
    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter
    read_task: asyncio.Task[str]  # Finishes when the connection closes, and returns the reason.

    def __init__(self, login: Login, on_line: Callable[[Line], None]) -> None:
        self.nick = login.nick
        self._login, self._on_line = login, on_line
        self._casemapping = "rfc1459"
        self._joined: set[str] = set()
        self._command_lock = asyncio.Lock()
        self._responses: asyncio.Queue[Line | None] | None = None

    async def open(self, timeout: float) -> None:
        login = self._login
        try:
            async with asyncio.timeout(timeout):
                self._reader, self._writer = await asyncio.open_connection(login.host, login.port, ssl=login.tls)
                try:
                    await self._register()
                except BaseException:
                    self._writer.transport.abort()
                    raise
        except (OSError, ValueError) as error:
            raise create_outage_error(f"cannot connect: {error!r}") from None
        self.read_task = asyncio.create_task(self._read_until_closed())

    async def close(self) -> None:
        """Send QUIT and wait up to 1 second for the server to disconnect, which frees the nick."""
        if not self.read_task.done():
            self._write("QUIT")
            with suppress(TimeoutError):
                await asyncio.wait_for(self.read_task, 1.0)

    def is_same_name(self, name: str, other: str) -> bool:
        return fold_case(name, self._casemapping) == fold_case(other, self._casemapping)

    async def join(self, channel: str) -> None:
        if fold_case(channel, self._casemapping) not in self._joined:
            await self.execute(f"JOIN {channel}", target=channel)

    async def execute(self, *lines: str, target: str = "", call: Call | None = None) -> None:
        """Write `lines` and wait for the PONG. Raise `PlatformError` for an error about them or `target`."""
        async with self._command_lock:
            if self.read_task.done():
                raise create_outage_error("the connection is closed")
            if call is not None:
                call.mark_written()
            responses = self._responses = asyncio.Queue[Line | None]()
            token, rejection = token_hex(8), None
            try:
                self._write(*lines, f"PING :{token}")
                while (line := await responses.get()) and (line.command, line.params[-1:]) != ("PONG", [token]):
                    if line.failure_kind and self._is_response(line, lines, target):
                        rejection = rejection or refused(line.failure_kind, str(line))
            except asyncio.CancelledError:
                # A late error would be attributed to the next command.
                self._writer.transport.abort()
                raise
            finally:
                self._responses = None
        if rejection:
            raise rejection
        if line is None:
            raise create_outage_error("the connection closed before the PONG", not_posted=call is None)

    def _is_response(self, error: Line, lines: Sequence[str], target: str) -> bool:
        """Return whether `error` names `target` or the command of one of `lines`, or never names either."""
        subject = "".join(error.params[:1] if error.command == "FAIL" else error.params[1:2])
        is_for_command = any(line.startswith(f"{subject.upper()} ") for line in lines)
        return is_for_command or self.is_same_name(subject, target) or error.command in _NUMERICS_WITHOUT_TARGET

    async def _register(self) -> None:
        login = self._login
        offered: set[str] = set()
        alternate_nicks = [f"{login.nick[:29]}{number}" for number in range(1, _ALTERNATE_NICK_COUNT + 1)]
        password = [f"PASS :{login.password}"] if login.password else []
        self._write("CAP LS 302", *password, f"NICK {self.nick}", "USER sendledger 0 * :sendledger")
        is_authenticated = login.sasl is None
        while (line := await self._read_line()).command != "001":
            match line.command, line.params:
                case "CAP", [_, "LS", *more, names]:
                    offered |= {name.partition("=")[0] for name in names.split()}
                    if not more:
                        requested = offered & (_TAG_CAPABILITIES | {"sasl"} if login.sasl else _TAG_CAPABILITIES)
                        self._write(f"CAP REQ :{' '.join(sorted(requested))}" if requested else "CAP END")
                case "CAP", [_, "ACK" | "NAK" as subcommand, names]:
                    self._write("AUTHENTICATE PLAIN" if subcommand == "ACK" and "sasl" in names.split() else "CAP END")
                case "AUTHENTICATE", _ if login.sasl:
                    self._write(*_build_sasl_lines(*login.sasl))
                case "903", _:
                    is_authenticated = True
                    self._write("CAP END")
                case "433" | "437", _:
                    if not alternate_nicks:
                        raise create_outage_error(f"the nick {login.nick} and its alternates are in use")
                    self._write(f"NICK {alternate_nicks.pop(0)}")
                case "432" | "464" | "465" | "902" | "904" | "905", _:
                    raise refused("auth", str(line))
                case "FAIL", [_, "ACCOUNT_REQUIRED", *_]:
                    raise refused("auth", str(line))
                case "ERROR", [reason] if "password" in reason.lower():  # ngIRCd sends no numeric for this.
                    raise refused("auth", str(line))
                case "ERROR", _:
                    raise create_outage_error(str(line))
        if not is_authenticated:
            raise refused("auth", "the server does not offer SASL")
        self.nick = line.params[0]

    async def _read_until_closed(self) -> str:
        try:
            while (line := await self._read_line()).command != "ERROR":
                self._update_state(line)
                self._on_line(line)
                if self._responses is not None:
                    self._responses.put_nowait(line)
            return str(line)
        except (OSError, ValueError) as error:
            return repr(error)
        finally:
            self._writer.transport.abort()
            if self._responses is not None:
                self._responses.put_nowait(None)

    def _update_state(self, line: Line) -> None:
        is_own = self.is_same_name(line.nick, self.nick)
        match line.command, line.params:
            case "005", tokens:
                features = dict(token.partition("=")[::2] for token in tokens)
                self._casemapping = features.get("CASEMAPPING", self._casemapping)
            case "NICK", [nick] if is_own:
                self.nick = nick
            case "JOIN", [channel, *_] if is_own:
                self._joined.add(fold_case(channel, self._casemapping))
            case "PART", [channel, *_] if is_own:
                self._joined.discard(fold_case(channel, self._casemapping))
            case "KICK", [channel, nick, *_] if self.is_same_name(nick, self.nick):
                self._joined.discard(fold_case(channel, self._casemapping))

    async def _read_line(self) -> Line:
        try:
            async with asyncio.timeout(PING_INTERVAL_SECONDS):
                data = await self._reader.readline()
        except TimeoutError:
            self._write("PING :keepalive")
            async with asyncio.timeout(PING_INTERVAL_SECONDS):
                data = await self._reader.readline()
        if not data.endswith(b"\n"):
            raise ConnectionError("the server closed the connection")
        line = parse_line(decode_line(data).rstrip("\r\n"))
        if line.command == "PING":
            self._write(f"PONG :{''.join(line.params[-1:])}")
        return line

    def _write(self, *lines: str) -> None:
        self._writer.write(encode_lines(*lines))


def _build_sasl_lines(account: str, password: str) -> list[str]:
    """Return the AUTHENTICATE lines for SASL PLAIN. A full last chunk is followed by an empty one, written as `+`."""
    encoded = b64encode(f"\0{account}\0{password}".encode()).decode()
    chunks = (encoded[offset : offset + _SASL_CHUNK_BYTES] for offset in range(0, len(encoded) + 1, _SASL_CHUNK_BYTES))
    return [f"AUTHENTICATE {chunk or '+'}" for chunk in chunks]
