import pytest

from sendledger.adapters.slack import Slack
from sendledger.messages.injection import MessagesWithRuntime
from tests.adapters.slack.fake_server import TOKEN, FakeSlack
from tests.support.engines import FAST_RETRY


@pytest.fixture
async def server():
    async with FakeSlack() as server:
        yield server


@pytest.fixture
def create_engine(server, database_url):
    """Return a factory of unstarted engines whose channel `slack` uses the fake server."""

    def build(*, runtime=None, lease=None, **settings):
        defaults = FAST_RETRY | {"rate_limit": False, "preview_interval": 0.01, "grace": 0}
        channel = Slack(TOKEN, server.url, **defaults | settings)
        options = {"runtime": runtime} | ({"lease": lease} if lease else {})
        return MessagesWithRuntime(database_url, {"slack": channel}, webhooks="127.0.0.1:0", **options)

    return build
