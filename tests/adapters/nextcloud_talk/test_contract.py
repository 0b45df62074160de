"""The contract suite for Nextcloud Talk, sending as the bot and as a user."""

import re
from contextlib import asynccontextmanager

from sendledger.adapters.nextcloud_talk import NextcloudTalk
from sendledger.testkit.contract import AdapterContract, Seen
from tests.adapters.nextcloud_talk.fake_server import BASIC, OCS_ERROR, ROOM, SECRET, USER, TalkServer
from tests.support.issuer import read_markdown
from tests.support.webhook_client import FakeServerMixin


class TestAsBot(FakeServerMixin, AdapterContract):
    sample = NextcloudTalk("https://cloud.invalid", SECRET)
    address, sender, secrets = ROOM, "users/ada", (SECRET,)
    crowd_ping, fuzz_examples = "@all", 20

    @asynccontextmanager
    async def platform(self):
        async with TalkServer() as self.server:
            yield

    def adapter(self, **options):
        return self.server.adapter(**options)

    async def shown(self):
        return [
            Seen(
                read_markdown(message["message"]),
                str(message["id"]),
                file=self.server.files.get(message.get("path")),
                reply_to=str(message.get("replyTo", "")),
                thread=str(message.get("threadId", "")),
                reactions=list(message.get("reactions", ())),
                mentioned_ids=[f"users/{id}" for id in re.findall(r'(?<!\S)@"([^"]+)"', message["message"])],
                silent=message["silent"],
                pings=bool(re.search(r"\B@all\b", message["message"], re.ASCII)),
            )
            for message in self.server.list_sent_messages()
        ]

    async def refuse(self):
        self.server.fail(412, OCS_ERROR)

    async def open_thread(self):
        return str(self.server.add("A thread")["id"])

    async def say(self, text):
        return self.server.build_signed_request(self.server.add(text))


class TestAsUser(TestAsBot):
    sample = NextcloudTalk("https://cloud.invalid", SECRET, **USER)
    secrets = (SECRET, USER["app_password"], BASIC)

    def adapter(self, **options):
        return self.server.adapter(**USER, **options)

    async def echo(self, message):
        return self.server.build_signed_request(self.server.history[int(message.id)])
