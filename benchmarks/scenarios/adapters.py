"""Each adapter's durable sends to its own fake server, beside Telegram's."""

import asyncio
from functools import partial
from pathlib import Path

from ..fake_server import count_server_messages, start_harness_server
from ..scenario import Implementation, Metrics, Ratio, Scenario
from ..subject import create_messages, time_sends
from ..workload import compute_rate
from . import telegram

HARNESSES = {
    "discord": "tests.adapters.discord.test_contract:TestDiscord",
    "slack": "tests.adapters.slack.test_contract:TestSocketMode",
    "mattermost": "tests.adapters.mattermost.test_contract:TestWebsocket",
}
"""Each has a fake server as its `server`, and the `get_adapter_factory` and `create_chats` of `KillTests`."""

SIZE = 5000


def _measure_adapter(harness: str, count: int, directory: Path) -> Metrics:
    with start_harness_server(harness, telegram.CHATS) as (url, create_adapter, chats):
        seconds = asyncio.run(
            time_sends(create_messages(directory, create_adapter(rate_limit=False)), count, len(chats), chats)
        )
        return compute_rate(count, count_server_messages(url), seconds)


SCENARIO = Scenario(
    "adapters",
    f"{telegram.CHATS} chats on each fake server, without rate limits",
    [
        Implementation("telegram", telegram.measure_sendledger, SIZE),
        *(Implementation(name, partial(_measure_adapter, harness), SIZE) for name, harness in HARNESSES.items()),
    ],
    [Ratio(["telegram"], at_least=0.7, numerator=name) for name in HARNESSES],
)
