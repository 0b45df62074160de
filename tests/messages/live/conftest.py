from contextlib import AsyncExitStack

import pytest

from tests.messages.inbound.bots import Bot
from tests.messages.live.streams import FAST_PREVIEWS
from tests.support.telegram_server import TelegramServer


@pytest.fixture
async def start(database_url):
    """Starts a bot on the QA channel. All of a test's bots share its ledger."""
    async with AsyncExitStack() as stack:
        yield lambda handler=None, **settings: stack.enter_async_context(
            Bot(database_url, handler, **FAST_PREVIEWS | settings)
        )


@pytest.fixture
async def server():
    async with TelegramServer() as server:
        yield server
