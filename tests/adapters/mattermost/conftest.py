import pytest

from sendledger.adapters.mattermost import Mattermost
from sendledger.adapters.support import backfill
from sendledger.messages.injection import MessagesWithRuntime
from tests.adapters.mattermost.fake_server import TOKEN, FakeMattermost
from tests.support.engines import FAST_RETRY


@pytest.fixture(autouse=True)
def configure_backfill(monkeypatch):
    monkeypatch.setattr(backfill, "MIN_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(backfill, "ORDERING_TIMEOUT_SECONDS", 20)


@pytest.fixture
async def server():
    async with FakeMattermost() as server:
        yield server


@pytest.fixture
def create_engine(server, database_url):
    """Return a factory of unstarted engines whose channel `mm` uses the fake server."""

    def build(*, runtime=None, **settings):
        defaults = FAST_RETRY | {"rate_limit": False, "preview_interval": 0.01, "grace": 0}
        channel = Mattermost(TOKEN, server.url, **defaults | settings)
        return MessagesWithRuntime(database_url, {"mm": channel}, webhooks="127.0.0.1:0", runtime=runtime)

    return build
