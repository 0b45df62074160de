"""Nostr under the contract suite, against nostr-sdk's relay."""

import re
from contextlib import asynccontextmanager

from nostr_sdk import PublicKey

from sendledger.adapters.nostr import Nostr
from sendledger.testkit.contract import AdapterContract, Seen
from tests.adapters.nostr.local_server import BOT, SECRET, LocalRelay


class TestNostr(AdapterContract):
    sample = Nostr(SECRET, ["ws://127.0.0.1"])
    address, secrets, fuzz_examples = BOT.public_key().to_hex(), (SECRET,), 30

    @asynccontextmanager
    async def platform(self):
        async with LocalRelay() as self.relay:
            self.address = self.sender = self.relay.address
            yield

    def adapter(self, **options):
        return self.relay.adapter(**options)

    async def shown(self):
        rumors = await self.relay.list_rumors()
        return [
            Seen(
                rumor["content"],
                rumor["id"],
                reply_to=dict(rumor["tags"]).get("e"),
                mentioned_ids=[
                    PublicKey.parse(npub).to_hex() for npub in re.findall(r"nostr:(npub1\w+)", rumor["content"])
                ],
            )
            for rumor in rumors
        ]

    async def say(self, text):
        self.last = self.relay.create_rumor(text)
        await self.relay.say(self.last)

    async def redeliver(self):
        await self.relay.say(self.last)

    async def refuse(self):
        self.relay.policy.rejection = "not on the list"

    async def lose_answer(self):
        self.relay.proxy.drop_response_containing = b'["OK"'

    def unreachable(self):
        return self.relay.proxy.down()
