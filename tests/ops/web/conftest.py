from contextlib import AsyncExitStack

import pytest

from sendledger import Messages
from sendledger.messages.config import Config
from sendledger.ops.web.auth import Authenticator
from sendledger.ops.web.server import run_server
from tests.ops.web.clients import TOKENS, Client
from tests.support.engines import NO_RECONCILE, create_qa
from tests.support.fixtures import start  # noqa: F401


@pytest.fixture
async def serve(database_url):
    """The yielded function starts a console, which sends only with `work`, and returns a client."""
    async with AsyncExitStack() as stack:

        async def start_console(channels=None, authenticator=None, work=False, **options):
            config = Config(database_url, channels=channels or {"qa": {"type": "qa"}})
            source = Messages(database_url, config.create_adapters()) if work else config
            client = Client(
                await stack.enter_async_context(
                    run_server(source, authenticator or Authenticator(TOKENS), "127.0.0.1:0", **options)
                )
            )
            await stack.enter_async_context(client.session)
            return client

        yield start_console


@pytest.fixture
async def client(serve):
    return await serve()


@pytest.fixture
async def worker(start):  # noqa: F811
    return await start(create_qa(**NO_RECONCILE))


@pytest.fixture
def platform(worker):
    return worker.channels["qa"].platform
