"""Sends, updates and streams through the Telegram adapter for a quarter of an hour, watching the worker's memory."""

import asyncio
import os
import subprocess
from collections.abc import AsyncIterator
from pathlib import Path
from statistics import median

import aiohttp

from sendledger import InboundMessage
from sendledger.adapters.telegram import Telegram
from tests.support.telegram_server import TOKEN

from .. import sample_text
from ..fake_server import count_server_messages, start_telegram_server
from ..scenario import SUBJECT_NAME, Implementation, Metrics, Scenario, UpperBound
from ..subject import CHANNEL, create_messages

ROUND_SECONDS = 0.1
SENDS, UPDATES = 3, 2
"""In each round, each to a chat that is new. Every second update gets a streamed reply."""
GROWTH = "RSS growth, MB"


def measure_soak(rounds: int, directory: Path) -> Metrics:
    with start_telegram_server() as url:
        samples = asyncio.run(_sample_memory(rounds, directory, url))
        if (shown := count_server_messages(url)) != rounds * (SENDS + UPDATES):
            raise RuntimeError(f"{rounds * (SENDS + UPDATES):,} messages were due, and {shown:,} arrived")
    # SQLite's page caches fill during the first half.
    tenth = max(1, len(samples) // 10)
    halfway, end = median(samples[len(samples) // 2 :][:tenth]), median(samples[-tenth:])
    return {"messages": shown, "RSS at start, MB": samples[0], "halfway": halfway, "at end": end, GROWTH: end - halfway}


async def _sample_memory(rounds: int, directory: Path, url: str) -> list[float]:
    messages = create_messages(directory, Telegram(TOKEN, api_url=url, rate_limit=False, preview_interval=0.2))
    texts, samples, answered = sample_text.create_texts(100), [], asyncio.Semaphore(0)

    async def stream_words(text: str) -> AsyncIterator[str]:
        for word in text.split():
            await asyncio.sleep(0.02)
            yield f"{word} "

    @messages.on_message
    async def answer(inbound: InboundMessage) -> None:
        await inbound.reply(stream_words(inbound.text) if int(inbound.target.id) % 2 else inbound.text)
        answered.release()

    async with messages, aiohttp.ClientSession() as session:
        for number in range(rounds):
            chat, text = 1 + number * (SENDS + UPDATES), texts[number % len(texts)]
            sends = [messages.send(f"{CHANNEL}:{chat + offset}", text) for offset in range(SENDS)]
            for offset in range(SENDS, SENDS + UPDATES):
                (await session.post(f"{url}/control/say", json={"chat": chat + offset, "text": text})).release()
            await asyncio.gather(*sends, asyncio.sleep(ROUND_SECONDS))
            if number % 50 == 0:
                samples.append(_get_rss_mb())
        for _ in range(rounds * UPDATES):
            await answered.acquire()
    return samples


def _get_rss_mb() -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) * 1024 / 1e6


SCENARIO = Scenario(
    "soak",
    "15 minutes of sends, updates and streams",
    [Implementation(SUBJECT_NAME, measure_soak, 9000)],
    [UpperBound(GROWTH, limit=10)],
    runs=1,
    is_default=False,
)
