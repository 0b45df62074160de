"""The delays between the attempts of a failing handler, on virtual time."""

import asyncio
from contextlib import closing
from itertools import pairwise

import pytest

from sendledger.testkit import Sandbox
from tests.messages.inbound.bots import NOTICE


@pytest.mark.parametrize(
    ("settings", "max_delays"),
    [({}, [3, 12, 48, 192]), ({"handler_backoff": 10, "max_backoff": 60}, [10, 40, 60, 60])],
)
def test_the_delay_quadruples(settings, max_delays):
    times = []

    async def handler(inbound):
        times.append(asyncio.get_running_loop().time())
        raise RuntimeError

    with closing(Sandbox()) as sandbox:
        sandbox.start(lambda messages: messages.on_message(handler), **settings)
        sandbox.say("ada", "start")
        assert sandbox.platform.texts() == [NOTICE]
    for (start, end), max_delay in zip(pairwise(times), max_delays, strict=True):
        assert max_delay / 2 <= end - start <= max_delay + 0.5


@pytest.mark.parametrize(
    ("dispatch", "expected_during_outage", "expected"),
    [
        ("serial", [], ["first", "second"]),
        ("interrupt", ["second"], ["second"]),
        ("concurrent", ["second"], ["second", "first"]),
    ],
)
def test_a_later_message_during_the_backoff(dispatch, expected_during_outage, expected):
    async def handler(inbound):
        assert inbound.text == "second" or inbound.attempt == 5
        await inbound.reply(inbound.text)

    with closing(Sandbox()) as sandbox:
        sandbox.start(lambda messages: messages.on_message(handler), dispatch=dispatch)
        for text, seconds in (("first", 70), ("second", 3)):
            sandbox.platform.say("ada", text)
            sandbox.advance(seconds)
        assert sandbox.platform.texts() == expected_during_outage
        sandbox.settle()
        assert sandbox.platform.texts() == expected
