"""IRC under the contract suite, against a real ngIRCd."""

from contextlib import asynccontextmanager

import pytest

from sendledger.adapters.irc import IRC
from sendledger.testkit.contract import AdapterContract, Seen
from tests.adapters.irc.local_server import Network
from tests.support.ngircd import PASSWORD


class TestIrc(AdapterContract):
    sample = IRC("127.0.0.1", "bot", tls=False)
    address, secrets, fuzz_examples = "#room", (PASSWORD,), 30

    @pytest.fixture(autouse=True)
    def server(self, ngircd):
        self.port = ngircd

    @asynccontextmanager
    async def platform(self):
        async with Network(self.port) as self.network:
            self.address, self.sender, self.is_moderated = self.network.channel, self.network.person, False
            yield

    def adapter(self, **options):
        adapter = self.network.adapter(**options)
        send = adapter.send

        async def send_and_unmoderate(call):
            try:
                return await send(call)
            finally:
                if self.is_moderated:
                    self.is_moderated = False
                    await self.network.execute(f"MODE {self.address} -m")

        adapter.send = send_and_unmoderate
        return adapter

    async def shown(self):
        return [
            Seen(text, mentioned_ids=[word for word in text.split() if word == self.sender])
            for text in await self.network.list_bot_texts()
        ]

    async def say(self, text):
        await self.network.say(text)
        await self.network.execute()  # The handler may already have run, which the suite must tolerate.

    async def refuse(self):
        self.is_moderated = True
        await self.network.execute(f"MODE {self.address} +m")

    async def lose_answer(self):
        self.network.proxy.drop_response_containing = b" PONG "

    def unreachable(self):
        return self.network.proxy.down()
