"""The contract suite for Feishu, against the fake server."""

from contextlib import asynccontextmanager

from sendledger.adapters.feishu import Feishu
from sendledger.testkit.contract import AdapterContract, prove
from tests.adapters.feishu.fake_server import ADA, APP, BOT, CHAT, KEY, SECRET, TOKEN, FeishuServer


class TestFeishu(AdapterContract):
    sample = Feishu(APP, SECRET, TOKEN, KEY)
    address, sender, secrets = CHAT, ADA, (SECRET, TOKEN, KEY)
    crowd_ping, fuzz_examples, render_as = "<at id=all></at>", 20, "card"

    @asynccontextmanager
    async def platform(self):
        async with FeishuServer() as self.server:
            self.secrets = self.server.secrets
            yield

    def adapter(self, **options):
        return self.server.adapter(render_as=self.render_as, **options)

    async def shown(self):
        return self.server.list_messages()

    async def refuse(self):
        self.server.fail(400, {"code": 230002})

    async def throttle(self, seconds):
        self.server.fail(400, {"code": 99991400}, headers={"x-ogw-ratelimit-reset": str(seconds)})

    async def lose_answer(self):
        self.server.fail(drop=True, posted=True)

    def unreachable(self):
        return self.server.down()

    async def say(self, text):
        return self.server.build_message_request(text)

    async def press(self, message, label):
        return self.server.build_click_request(message, label)

    async def echo(self, message):
        return self.server.build_message_request(message.text, BOT, message_id=message.id)

    def test_text_format_meets_contract(self):
        self.render_as, self.crowd_ping = "text", '<at user_id="all"></at>'
        self.sample = Feishu(APP, SECRET, TOKEN, KEY, render_as="text")
        for proof in "literal_text", "no_crowd_pings", "edit":
            prove(self, proof)
