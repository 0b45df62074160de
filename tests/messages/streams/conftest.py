import pytest

from tests.messages.live.conftest import start  # noqa: F401
from tests.support.model_server import NO_TELEMETRY, ModelServer


@pytest.fixture(autouse=True)
def disable_telemetry(monkeypatch):
    for name, value in NO_TELEMETRY.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
async def provider(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    async with ModelServer() as server:
        yield server
