from contextlib import AsyncExitStack

import pytest

from tests.messages.inbound.bots import Bot


@pytest.fixture
def sandbox(sendledger_sandbox):
    return sendledger_sandbox


@pytest.fixture
def create_bot(database_url):
    """Create a bot without starting it. All of a test's bots share one ledger."""
    return lambda handler=None, **settings: Bot(database_url, handler, **settings)


@pytest.fixture
async def start(create_bot):
    async with AsyncExitStack() as stack:
        yield lambda handler=None, **settings: stack.enter_async_context(create_bot(handler, **settings))
