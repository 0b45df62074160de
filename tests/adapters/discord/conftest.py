from contextlib import AsyncExitStack

import pytest

from sendledger.adapters.discord import Discord, backfill, gateway
from sendledger.adapters.support import backfill as shared_backfill
from sendledger.messages.injection import MessagesWithRuntime
from tests.adapters.discord.fake_server import BOT, TOKEN, FakeDiscord
from tests.support.engines import FAST_RETRY
from tests.support.wait import wait_until


@pytest.fixture(autouse=True)
def disable_delays(monkeypatch):
    monkeypatch.setattr(gateway, "IDENTIFY_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(backfill, "REQUEST_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(shared_backfill, "MIN_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(shared_backfill, "ORDERING_TIMEOUT_SECONDS", 20)


@pytest.fixture
async def server():
    async with FakeDiscord() as server:
        yield server


@pytest.fixture
def create_engine(server, database_url):
    """Return a factory of unstarted engines whose channel `dc` uses the fake server."""

    def create_engine(runtime=None, token=TOKEN, **settings):
        settings = FAST_RETRY | {"rate_limit": False, "preview_interval": 0.01, "grace": 0.0} | settings
        return MessagesWithRuntime(database_url, {"dc": Discord(token, server.url, **settings)}, runtime=runtime)

    return create_engine


@pytest.fixture
async def start_engine(create_engine):
    async with AsyncExitStack() as stack:
        yield lambda **settings: stack.enter_async_context(create_engine(**settings))


@pytest.fixture
def received():
    return []


@pytest.fixture
def create_bot(create_engine, received):
    def create_bot(handler=None, **settings):
        async def record_event(inbound):
            if handler:
                await handler(inbound)
            received.append(inbound.event)

        messages = create_engine(**settings)
        for kind in "message", "command", "action", "edit", "reaction":
            getattr(messages, f"on_{kind}")(record_event)
        return messages

    return create_bot


@pytest.fixture
def send_as_user(server, received):
    """Return a function that posts a user message once the bot is connected, and waits for its handler."""

    async def send_as_user(text, *channel_id, **fields):
        await wait_until(lambda: server.gateway.is_connected(BOT))
        message = server.say(text, *channel_id, **fields)
        return await wait_until(lambda: next((event for event in received if event.platform_id == message["id"]), None))

    return send_as_user
