import pytest

from tests.adapters.teams.fake_server import FakeTeams
from tests.support.webhook_bot import bot  # noqa: F401


@pytest.fixture
async def server():
    async with FakeTeams() as server:
        yield server
