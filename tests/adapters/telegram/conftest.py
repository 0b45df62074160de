import pytest

from sendledger import Messages
from sendledger.adapters.telegram import Telegram
from tests.support.telegram_server import TelegramServer


@pytest.fixture
async def server():
    async with TelegramServer() as server:
        yield server


@pytest.fixture
def create_messages(idle_clock, server, tmp_path):
    def create(**options):
        options = {"timeout": 1.0, "settle": 0.0, "backoff": 0.01, "rate_limit": False} | options
        return Messages(f"sqlite:///{tmp_path}/bot.db", {"tg": Telegram(server.token, server.url, **options)})

    return create


@pytest.fixture
async def messages(create_messages):
    async with create_messages() as messages:
        yield messages
