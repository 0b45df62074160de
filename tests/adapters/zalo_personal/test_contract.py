"""The contract suite for the Python side of Zalo Personal, against a fake sidecar."""

from contextlib import asynccontextmanager

from sendledger.adapters.zalo_personal import ZaloPersonal
from sendledger.testkit.contract import AdapterContract, Seen
from tests.adapters.zalo_personal.fake_server import COOKIE, CREDENTIALS, IMEI, PERSON, FakeSidecar
from tests.support.rpc_child import RpcErrorResponse
from tests.support.wait import wait_until


class TestContract(AdapterContract):
    sample, secrets = ZaloPersonal(CREDENTIALS), (COOKIE, IMEI)
    address = sender = PERSON
    fuzz_examples = 20

    @asynccontextmanager
    async def platform(self):
        async with FakeSidecar() as self.sidecar:
            yield

    def adapter(self, **options):
        self.sidecar.watchers.clear()
        return ZaloPersonal(CREDENTIALS, node=self.sidecar.command, **options)

    async def shown(self):
        return [
            Seen(text, id, file, reply_to=quote and quote["msgId"], mentioned_ids=[item["uid"] for item in mentions])
            for text, id, file, quote, mentions in self.sidecar.sent
        ]

    async def say(self, text):
        await wait_until(lambda: self.sidecar.watchers)
        self.sidecar.say(text)

    async def echo(self, message):
        self.sidecar.say(message.text, own=True)

    async def refuse(self):
        self.sidecar.fail(RpcErrorResponse(-32602))

    async def lose_answer(self):
        self.sidecar.fail(posted=True)

    def unreachable(self):
        return self.sidecar.down()
