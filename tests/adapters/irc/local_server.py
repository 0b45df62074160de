"""A channel on a real ngIRCd, with a second client that observes the bot."""

import asyncio
import re
from secrets import token_hex

from sendledger.adapters.irc import IRC
from tests.support.ngircd import PASSWORD
from tests.support.tcp_proxy import TcpProxy
from tests.support.wait import wait_until


class Network:
    def __init__(self, port):
        self.proxy, self.lines = TcpProxy(port), []
        self.bot, self.person, self.channel = (f"{name}{token_hex(4)}" for name in ("bot", "ada", "#room"))

    async def __aenter__(self):
        await self.proxy.__aenter__()
        reader, self._writer = await asyncio.open_connection("127.0.0.1", self.proxy.upstream_port)
        self._read_task = asyncio.create_task(self._read(reader))
        await self.execute(f"PASS {PASSWORD}", f"NICK {self.person}", "USER ada 0 * :Ada", f"JOIN {self.channel}")
        return self

    async def __aexit__(self, *error):
        self._read_task.cancel()
        self._writer.close()
        await self.proxy.__aexit__()

    def adapter(self, **settings):
        defaults = {"nick": self.bot, "port": self.proxy.port, "password": PASSWORD, "channels": [self.channel]}
        return IRC("127.0.0.1", tls=False, **defaults | settings)

    async def execute(self, *commands):
        """Run `commands` as the second client, and return the lines received until the server has processed them."""
        start, token = len(self.lines), token_hex(4)
        self._writer.write("".join(f"{command}\r\n" for command in (*commands, f"PING :{token}")).encode())
        await wait_until(lambda: any(line.endswith(token) for line in self.lines[start:]))
        return self.lines[start:]

    async def say(self, text, to=None):
        async def has_bot_joined():
            return any(" 353 " in line and self.bot in line for line in await self.execute(f"NAMES {self.channel}"))

        await wait_until(has_bot_joined)
        await self.execute(f"PRIVMSG {to or self.channel} :{text}")

    async def list_bot_texts(self):
        await self.execute()
        return [match[1] for line in self.lines if (match := re.match(rf":{self.bot}\S+ PRIVMSG \S+ :(.*)", line))]

    async def _read(self, reader):
        async for line in reader:
            self.lines.append(line.decode().removesuffix("\r\n"))
