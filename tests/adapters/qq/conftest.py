import pytest

from tests.adapters.qq.fake_server import QQServer
from tests.support.webhook_bot import bot  # noqa: F401


@pytest.fixture
async def server():
    async with QQServer() as server:
        yield server
