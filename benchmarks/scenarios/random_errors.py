"""Sustained throughput while 1% of all requests get a 502, half of them after the request has taken effect.

Each message goes to a new chat, so one that waits for its late-arrival window delays no other. The backlog is kept
short, so that each reconciliation runs within the measurement. The rate is measured at the server, from the post at
10% of the messages to the post at 90%.
"""

import asyncio
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from time import perf_counter

from sendledger import Messages
from sendledger.adapters.telegram import Telegram
from tests.support.telegram_server import TOKEN, TelegramServer

from ..scenario import RATE, Implementation, Metrics, Ratio, Scenario
from ..subject import CHANNEL, create_messages

ERROR_RATE = 0.01
LATENCY_SECONDS = 0.1
POLL_SECONDS = 0.05
TIMEOUT_SECONDS = 120
BACKLOG_COUNT = 50
SHORT_WINDOW = {"timeout": 2, "settle": 0}
"""Lets the lookups that prove absence run within the measurement too."""
LIMITS = {"Telegram's rates": ({}, 600), "20 calls at once": ({"rate_limit": False, "concurrency": 20}, 1500)}
"""The options that bound the throughput, and the number of messages."""
ERROR_CASES = {"502s": {}, "502s, reconcile = false": {"reconcile": False}}


async def _send_until(server: TelegramServer, messages: Messages, chats: Iterator[int], post_count: float) -> int:
    """Keep a backlog until the server has `post_count` of the messages. Returns the exact number."""
    while (count := sum(bool(chat.own_ids) for chat in server.chats.by_id.values())) < post_count:
        backlog_count = (await messages.state.counts()).get("pending", 0)
        drafts = [
            messages.draft(f"{CHANNEL}:{chat}", "hello")
            for chat in itertools.islice(chats, max(0, BACKLOG_COUNT - backlog_count))
        ]
        await messages.enqueue_many(drafts)
        await asyncio.sleep(POLL_SECONDS)
    return count


async def _measure_rate(count: int, directory: Path, options: dict[str, object], error_rate: float) -> float:
    async with TelegramServer(latency=LATENCY_SECONDS) as server, asyncio.timeout(TIMEOUT_SECONDS):
        server.fail_randomly(error_rate)
        async with create_messages(directory, Telegram(TOKEN, server.url, **SHORT_WINDOW, **options)) as messages:
            chats = itertools.count(1)
            first_count = await _send_until(server, messages, chats, 0.1 * count)
            started_at = perf_counter()
            last_count = await _send_until(server, messages, chats, 0.9 * count)
            return (last_count - first_count) / (perf_counter() - started_at)


def measure_throughput(count: int, directory: Path, *, options: dict[str, object], error_rate: float) -> Metrics:
    return {RATE: asyncio.run(_measure_rate(count, directory, options, error_rate))}


SCENARIO = Scenario(
    "random-errors",
    f"a backlog for Telegram, with and without {ERROR_RATE:.0%} random 502s",
    [
        Implementation(f"{limit}, {name}", partial(measure_throughput, options=options | extra, error_rate=rate), count)
        for limit, (options, count) in LIMITS.items()
        for name, extra, rate in [("no errors", {}, 0.0), *((*case, ERROR_RATE) for case in ERROR_CASES.items())]
    ],
    [
        Ratio([f"{limit}, no errors"], at_least=0.95, numerator=f"{limit}, {name}")
        for limit in LIMITS
        for name in ERROR_CASES
    ],
    runs=1,
)
