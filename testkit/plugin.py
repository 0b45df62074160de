"""The pytest plugin. It imports what a fixture needs only when a test requests that fixture."""

from collections.abc import Callable, Iterator
from contextlib import closing

import pytest

from .. import testkit
lazy from . import Sandbox


@pytest.fixture
def sendledger_sandbox() -> Iterator[Sandbox]:
    """A `Sandbox` that is closed after the test. Call its `start` method first."""
    with closing(testkit.Sandbox()) as sandbox:
        yield sandbox


@pytest.fixture
def crash_test() -> Callable[..., list[str]]:
    """`crash_test(bot, scenario)` reruns the scenario with a crash at every boundary."""
    return testkit.crash_test
