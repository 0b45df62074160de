"""Fixtures for a `conftest.py` to import."""

from contextlib import AsyncExitStack

import pytest

from sendledger.messages.injection import MessagesWithRuntime


@pytest.fixture
async def start(database_url):
    """A function that starts an engine with the given adapter as channel `qa`. The engine stops after the test."""
    async with AsyncExitStack() as exit_stack:
        yield lambda channel, **options: exit_stack.enter_async_context(
            MessagesWithRuntime(database_url, {"qa": channel}, **options)
        )
