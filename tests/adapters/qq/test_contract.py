"""The contract suite for QQ, against the fake server."""

from contextlib import asynccontextmanager

from sendledger.adapters.qq import QQ
from sendledger.domain.relation import Reply
from sendledger.testkit.contract import AdapterContract, edit_checks, prove
from tests.adapters.qq.fake_server import ADA, APP, SECRET, QQServer


class TestQQ(AdapterContract):
    sample = QQ(APP, SECRET)
    address, sender, secrets = f"user/{ADA}", ADA, (SECRET,)
    crowd_ping, fuzz_examples = "<qqbot-at-everyone />", 20

    @asynccontextmanager
    async def platform(self):
        async with QQServer() as self.server:
            self.secrets = self.server.secrets
            yield

    def test_contract(self, proof, monkeypatch):
        async def create_reply(context):
            return Reply(self.server.open_reply_window())

        monkeypatch.setattr(edit_checks, "_get_stream_relation", create_reply)  # QQ streams only replies.
        prove(self, proof)

    def adapter(self, **options):
        return self.server.adapter(**options)

    async def shown(self):
        return list(self.server.messages.values())

    async def refuse(self):
        self.server.fail(400, {"code": 40054013})

    async def lose_answer(self):
        self.server.fail(drop=True, posted=True)

    def unreachable(self):
        return self.server.down()

    async def publish(self, name, content):
        return f"{self.server.url}/{name}"

    async def say(self, text):
        return self.server.build_message_request(text)
