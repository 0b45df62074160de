"""Fixtures of the WhatsApp tests."""

import pytest

from tests.adapters.whatsapp.fake_server import WhatsAppHarness


@pytest.fixture
async def harness():
    async with (harness := WhatsAppHarness()).platform():
        yield harness
