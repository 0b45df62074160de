import pytest

from tests.adapters.nextcloud_talk.fake_server import TalkServer
from tests.support.webhook_bot import bot  # noqa: F401


@pytest.fixture
async def server():
    async with TalkServer() as server:
        yield server
