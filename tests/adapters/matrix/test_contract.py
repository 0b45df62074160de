"""The contract tests against Synapse."""

import html
import re
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from sendledger.adapters.matrix import Matrix
from sendledger.testkit.contract import AdapterContract, Seen
from tests.adapters.matrix.proxy import FaultProxy
from tests.support.synapse import SYNAPSE_XDIST_GROUP, User

pytestmark = SYNAPSE_XDIST_GROUP


@pytest.fixture(scope="module")
def shared_room():
    """One room for all contract tests. Each ignores the events from before it started."""
    return {}


class TestMatrix(AdapterContract):
    sample = Matrix("token", "http://127.0.0.1:1")
    address = "!room:localhost"
    crowd_ping = "@room"

    @pytest.fixture(autouse=True)
    def _use_synapse(self, synapse, shared_room):
        self.synapse, self.shared_room = synapse, shared_room

    @asynccontextmanager
    async def platform(self):
        if not self.shared_room:
            ada, bot = await User.register(self.synapse, "ada"), await User.register(self.synapse, "bot")
            self.shared_room.update(ada=ada, bot=bot, room=await ada.open_room(bot))
        self.ada, self.bot, self.address = self.shared_room.values()
        self.sender, self.secrets, self.files = self.ada.id, [self.bot.token], {}
        self.previous_ids = await self.ada.shown(self.address, self.bot)
        async with FaultProxy(self.synapse) as self.proxy:
            yield

    def adapter(self, **options):
        return Matrix(self.bot.token, self.proxy.url, **options)

    async def shown(self):
        shown = await self.ada.shown(self.address, self.bot)
        reactions = await self.ada.list_reactions(self.address, self.bot)
        return [await self._to_seen(id, shown[id], reactions) for id in shown if id not in self.previous_ids]

    async def _to_seen(self, id, content, reactions):
        relation, text = content.get("m.relates_to", {}), content["body"]
        if "formatted_body" in content:
            text = html.unescape(re.sub(r"<[^>]*>", "", content["formatted_body"].replace("<br>", "\n")))
        return Seen(
            "" if text == content.get("filename") else text,
            id,
            file=await self.ada.download(content["url"]) if "url" in content else None,
            voice="org.matrix.msc3245.voice" in content,
            reply_to=None if relation.get("is_falling_back") else relation.get("m.in_reply_to", {}).get("event_id"),
            thread=relation.get("event_id"),
            silent=content["msgtype"] == "m.notice",
            pings=content["m.mentions"].get("room", False) if "m.mentions" in content else "@room" in text,
            origin=content.get("org.sendledger.origin", {}).get("code"),
            reactions=[emoji for event_id, emoji in reactions if event_id == id],
            mentioned_ids=content.get("m.mentions", {}).get("user_ids", ()),
        )

    async def say(self, text):
        await self.proxy.polling.wait()
        await self.ada.say(self.address, text)

    async def lose_answer(self):
        self.proxy.next_fault = "lose"

    async def throttle(self, seconds):
        body = {"errcode": "M_LIMIT_EXCEEDED", "error": "Too Many Requests"}
        self.proxy.next_fault = web.json_response(body, status=429, headers={"Retry-After": str(seconds)})

    @asynccontextmanager
    async def unreachable(self):
        await self.proxy.__aexit__()
        try:
            yield
        finally:
            await self.proxy.__aenter__()
