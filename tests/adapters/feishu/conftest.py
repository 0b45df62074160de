import pytest

from tests.adapters.feishu.fake_server import FeishuServer
from tests.support.webhook_bot import bot  # noqa: F401


@pytest.fixture
async def server():
    async with FeishuServer() as server:
        yield server
