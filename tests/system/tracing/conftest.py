import pytest

from tests.support.fixtures import start  # noqa: F401
from tests.support.tracing import SpanStore, reset_tracer_provider, set_tracer_provider


@pytest.fixture(autouse=True)
def unset_tracer_provider(monkeypatch):
    reset_tracer_provider(monkeypatch)


@pytest.fixture
def spans(unset_tracer_provider):
    return set_tracer_provider(SpanStore())
