"""The contract suite for Twitch, against the fake server."""

import re
from contextlib import asynccontextmanager

from sendledger.testkit.contract import AdapterContract, Seen
from tests.adapters.twitch.fake_server import PERSON, REFRESH, ROOM, SECRET, TwitchServer


class TestTwitch(AdapterContract):
    sample = TwitchServer().adapter()
    address, sender, secrets, fuzz_examples = ROOM, PERSON, (SECRET, REFRESH), 30
    sender_name = f"U{PERSON}"

    @asynccontextmanager
    async def platform(self):
        async with TwitchServer() as self.server:
            yield
        self.secrets = (*self.secrets, *self.server.tokens)

    def adapter(self, **options):
        return self.server.adapter(**options)

    async def shown(self):
        messages = self.server.messages
        return [
            Seen(
                post["message"],
                post["id"],
                reply_to=post.get("reply_parent_message_id"),
                mentioned_ids=re.findall(r"@U(\d+)", post["message"]),
            )
            for post in messages
        ]

    async def say(self, text):
        await self.server.say(text)

    async def redeliver(self):
        await self.server.wait_for_subscription()
        await self.server.push(self.server.last_frame)

    async def refuse(self):
        self.server.drop("user_timed_out")

    async def throttle(self, seconds):
        self.server.throttle(seconds)

    async def lose_answer(self):
        self.server.fail(drop=True, posted=True)

    def unreachable(self):
        return self.server.down()
