import pytest

from tests.adapters.google_chat.fake_server import FakeGoogleChat
from tests.support.webhook_bot import bot  # noqa: F401


@pytest.fixture
async def server():
    async with FakeGoogleChat() as server:
        yield server
