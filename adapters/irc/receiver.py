"""The IRC receiver. It owns the connection, which sending shares because a nick can have only one."""

import asyncio
import logging
import re
from collections import deque
from collections.abc import Sequence
from uuid import uuid4

import msgspec

from ...domain.content import Body
from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.target import Target
from ...domain.value import Json
from ..call import PlatformError, suppress_failures
from ..receiver import Inbox, StaticAccountReceiver, build_unsupported
from ..support.ctcp import decode_action
from ..support.inbound_events import parse_command
from .connection import PING_INTERVAL_SECONDS, Connection, Login, create_outage_error
from .lines import ACCOUNT_PREFIX, CHANNEL, FORMATTING, Line, fold_case, parse_line

MAX_BUFFERED_LINES = 10_000  # Lines buffered while the database is unavailable. IRC does not redeliver.

log = logging.getLogger("sendledger")


class _ReceivedLine(msgspec.Struct):
    line: str
    id: str  # Generated on arrival, for servers without the `msgid` tag.
    nick: str  # The bot's nick on arrival.


class IrcReceiver(StaticAccountReceiver):
    listens = True

    def __init__(self, login: Login, channels: Sequence[str], timeout: float) -> None:
        self.account_id, self.channels = f"{fold_case(login.nick)}@{login.host}", channels
        self._login, self._timeout = login, timeout
        self._connection: Connection | None = None
        self._connect_lock = asyncio.Lock()
        self._buffer: deque[Json] = deque()
        self._wakeup: asyncio.Event | None = None  # None in a process that only sends.

    async def get_connection(self) -> Connection:
        async with self._connect_lock:
            if self._connection is None or self._connection.read_task.done():
                connection = Connection(self._login, lambda line: self._on_line(line, connection.nick))
                await connection.open(self._timeout)
                connection.read_task.add_done_callback(lambda _: self._wakeup.set() if self._wakeup else None)
                self._connection = connection
            return self._connection

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        self._connect_lock, self._wakeup = asyncio.Lock(), None
        if connection is not None:
            await connection.close()

    async def listen(self, inbox: Inbox) -> None:
        self._wakeup = wakeup = asyncio.Event()
        if self._buffer:
            await self._deliver(inbox)
        connection = await self.get_connection()
        while not connection.read_task.done():
            await self._restore_nick_and_channels(connection, inbox)
            rejoin_at = asyncio.get_running_loop().time() + PING_INTERVAL_SECONDS
            while True:
                wakeup.clear()
                await self._deliver(inbox)
                if connection.read_task.done():
                    break
                try:
                    async with asyncio.timeout_at(rejoin_at):
                        await wakeup.wait()
                except TimeoutError:
                    break
        raise create_outage_error("closed" if connection.read_task.cancelled() else connection.read_task.result())

    def translate(self, raw: Json) -> Sequence[Incoming]:
        received = msgspec.convert(raw, _ReceivedLine)
        line = parse_line(received.line)
        id = line.tags.get("msgid") or received.id
        if line.command != "PRIVMSG" or len(line.params) != 2 or not line.nick:
            return [build_unsupported(id, _find_target(line), raw)]
        recipient, text = line.params
        # The channel name can have a STATUSMSG prefix, as in `@#ops`.
        channel = CHANNEL.search(recipient)
        account = line.tags.get("account")
        text = FORMATTING.sub("", decode_action(text, line.nick))
        sender_id = ACCOUNT_PREFIX + fold_case(account) if account else fold_case(line.nick)
        incoming = Incoming(
            id,
            "other" if text.startswith("\x01") else "message",
            Target("group", fold_case(channel[0])) if channel else Target("direct", fold_case(line.nick)),
            Sender(sender_id, line.nick, is_bot="bot" in line.tags),
            Body(text, plain=True),
            line.tags.get("msgid"),
            reply_to=line.tags.get("+reply") or line.tags.get("+draft/reply"),
            mentioned=bool(re.search(rf"(?<![\w-]){re.escape(received.nick)}(?![\w-])", text, re.IGNORECASE)),
            own=fold_case(line.nick) == fold_case(received.nick),
            rejection_reason="STATUSMSG is not answered: a reply would reach everyone"
            if channel and channel.start()
            else None,
            raw=raw,
        )
        return [parse_command(incoming, f"{received.nick}:", f"{received.nick},")]

    def _on_line(self, line: Line, nick: str) -> None:
        if line.command != "PRIVMSG" or self._wakeup is None:
            return
        if len(self._buffer) < MAX_BUFFERED_LINES:
            self._buffer.append({"line": line.raw, "id": uuid4().hex, "nick": nick})
        else:
            log.warning("dropped an IRC message: the buffer of %d lines is full", MAX_BUFFERED_LINES)
        self._wakeup.set()

    async def _deliver(self, inbox: Inbox) -> None:
        batch = list(self._buffer)
        await inbox.deliver([event for raw in batch for event in self.translate(raw)])
        for _ in batch:
            self._buffer.popleft()

    async def _restore_nick_and_channels(self, connection: Connection, inbox: Inbox) -> None:
        """Reclaim the configured nick if it is free, and join each channel that the bot is not in."""
        if not connection.is_same_name(connection.nick, self._login.nick):
            with suppress_failures("permission", "rate_limit", "invalid_payload"):
                await connection.execute(f"NICK {self._login.nick}")
        for index, channel in enumerate(self.channels):
            try:
                await connection.join(channel)
                inbox.report_problem(channel, None)
            except PlatformError as error:
                if error.failure.outage:
                    raise
                reason = CHANNEL.sub("#", str(error.failure))  # Health must not store a channel's name.
                inbox.report_problem(channel, f"cannot join channels[{index}]: {reason}")


def _find_target(line: Line) -> Target | None:
    if line.params and (channel := CHANNEL.search(line.params[0])):
        return Target("group", fold_case(channel[0]))
    is_direct = line.nick and line.command in ("PRIVMSG", "NOTICE", "TAGMSG")
    return Target("direct", fold_case(line.nick)) if is_direct else None
