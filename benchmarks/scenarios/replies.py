"""From an update to its reply, both timed at the fake server. Each bot polls and echoes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import quantiles

from sendledger.adapters.telegram import Telegram
from tests.support.telegram_server import TOKEN

from .. import sample_text
from ..baselines.bots import run_aiogram_echo
from ..fake_server import count_server_messages, measure_reply_times, start_telegram_server
from ..scenario import SUBJECT_NAME, Implementation, Metrics, Ratio, Scenario
from ..subject import create_messages
from ..workload import compute_rate

CHATS = 100
WARM_UP = 5
LIGHT_LOAD_SHARE = 20
"""One message in this many is sent again alone, for the latency."""
LIGHT_LOAD_GAP_SECONDS = 0.01

type Bot = Callable[[str, Path], AbstractAsyncContextManager[None]]


@asynccontextmanager
async def run_sendledger_echo(url: str, directory: Path) -> AsyncIterator[None]:
    messages = create_messages(directory, Telegram(TOKEN, api_url=url, rate_limit=False))

    @messages.on_message
    async def echo(inbound):
        await inbound.reply(inbound.text, plain=True)

    async with messages:
        yield


def measure_rate(bot: Bot, count: int, directory: Path) -> Metrics:
    texts = sample_text.create_texts(count)
    serial_texts = texts[: max(2, count // LIGHT_LOAD_SHARE)]

    async def send_updates(url: str) -> tuple[list[float], list[float]]:
        async with bot(url, directory):
            time_replies = partial(asyncio.to_thread, measure_reply_times, url, chats=CHATS)
            await time_replies(texts[:WARM_UP])
            return await time_replies(serial_texts, gap=LIGHT_LOAD_GAP_SECONDS), await time_replies(texts, at_once=True)

    with start_telegram_server() as url:
        latencies, burst = asyncio.run(send_updates(url))
        metrics = compute_rate(count, count_server_messages(url) - len(texts[:WARM_UP]) - len(serial_texts), max(burst))
    percentiles = quantiles(latencies, n=100, method="inclusive")
    return metrics | {"p50, µs": percentiles[49] * 1e6, "p99, µs": percentiles[98] * 1e6}


_AIOGRAM = Implementation("aiogram", partial(measure_rate, run_aiogram_echo), 8000, "aiogram")

SCENARIO = Scenario(
    "replies",
    f"update to reply in {CHATS} chats, and one at a time; only sendledger is durable",
    [Implementation(SUBJECT_NAME, partial(measure_rate, run_sendledger_echo), 8000), _AIOGRAM],
    [Ratio([_AIOGRAM.name], at_least=1)],
)
