"""Mixins for contract harnesses that use a fake server, and a client for the engine's webhook."""

from contextlib import asynccontextmanager

import aiohttp

from sendledger import Messages

from . import listeners
from .engines import FAST_RETRY

PUBLIC_URL = "https://bot.invalid"


async def ignore(inbound):
    pass


async def push(messages, request, channel="bot"):
    """Send `request` to the webhook of a running engine, and return the response's status and body."""
    return await _send_request(f"http://127.0.0.1:{messages.webhook_port}/webhooks/{channel}", request)


async def _send_request(url, request):
    method, headers, query, body = request
    async with aiohttp.request(method, url, headers=headers, params=query, data=body) as response:
        return response.status, await response.read()


class FakeServerMixin:
    """Requires `server_class`, whose instances store the bot's messages in `posted`, as `Seen`."""

    fuzz_examples = 12

    @asynccontextmanager
    async def platform(self):
        async with self.server_class() as self.server:
            self.server.fetch = self.fetch
            yield

    async def shown(self):
        return self.server.posted

    async def lose_answer(self):
        self.server.fail(drop=True, posted=True)

    def unreachable(self):
        return self.server.down()

    async def publish(self, name, content):
        return f"https://files.invalid/{name}"

    async def fetch(self, url):
        """Return the bytes that the engine serves at `url`. Any other URL is returned without being fetched."""
        if not url.startswith(PUBLIC_URL):
            return url
        async with aiohttp.request("GET", self.engine_url + url.removeprefix(PUBLIC_URL)) as response:
            assert response.status == 200
            return await response.read()

    @asynccontextmanager
    async def engine(self, database_url, handler=None, **settings):
        """Yield a running engine whose only channel is `bot`."""
        adapter = self.adapter(**FAST_RETRY | {"rate_limit": False, "typing": False, "grace": 0} | settings)
        messages = Messages(database_url, {"bot": adapter}, webhooks="127.0.0.1:0")
        if handler:
            messages.on_message(handler)
        async with messages:
            self.engine_url = f"http://127.0.0.1:{messages.webhook_port}"
            yield messages

    async def push(self, request, status=200):
        actual_status, body = await _send_request(f"{self.engine_url}/webhooks/bot", request)
        assert actual_status == status
        return body

    async def get_first_failure(self, database_url):
        """Return the kind of a send's first failure, and its `not_posted`."""
        async with self.engine(database_url) as messages:
            failure = await listeners.wait_for_first_failure(messages, f"bot:{self.address}")
            return failure.kind, failure.not_posted


class AdapterFactoryMixin(FakeServerMixin):
    """For a harness that has `get_adapter_factory`, and a `seen` that converts the fake server's messages."""

    fuzz_examples = 30

    def adapter(self, **options):
        return self.get_adapter_factory()(**options)

    async def shown(self):
        return [self.seen(entry) for entry in self.server.shown(self.address)]
