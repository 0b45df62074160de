"""A fixture that runs a webhook channel as `bot`, given a `server` fixture with an `adapter` method."""

from contextlib import AsyncExitStack

import pytest

from sendledger import Messages

from .engines import FAST_RETRY
from .wait import wait_until
from .webhook_client import push


class Bot(Messages):
    """Collects the inbound messages that it receives, and replies to `ping`."""

    def __init__(self, database_url, adapter):
        super().__init__(database_url, {"bot": adapter}, webhooks="127.0.0.1:0")
        self.received = []
        if adapter.receiver:
            for register in self.on_message, self.on_action, self.on_edit, self.on_reaction:
                register(self._handle_inbound)

    async def push(self, request):
        status, _ = await push(self, request)
        return status

    async def push_and_receive(self, request):
        previous_count = len(self.received)
        assert await self.push(request) == 200
        return (await wait_until(lambda: self.received[previous_count:]))[0]

    async def _handle_inbound(self, inbound):
        if inbound.text == "ping":
            await inbound.reply("pong")
        self.received.append(inbound)


@pytest.fixture
async def bot(server, sqlite_url):
    defaults = FAST_RETRY | {"rate_limit": False, "typing": False, "grace": 0, "preview_interval": 0.01}
    async with AsyncExitStack() as exit_stack:
        yield lambda **options: exit_stack.enter_async_context(Bot(sqlite_url, server.adapter(**defaults | options)))
