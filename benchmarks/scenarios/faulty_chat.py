"""The latency of healthy chats while every call to one other chat fails."""

import asyncio
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter

from sendledger import Messages
from sendledger.adapters.telegram import Telegram
from tests.support.telegram_server import TOKEN, TelegramServer

from ..scenario import Implementation, Metrics, Ratio, Scenario
from ..subject import CHANNEL, create_messages

HEALTHY_CHAT_COUNT, FAULTY_CHAT = 100, 999
MESSAGES_PER_SECOND = 20
LATENCY_SECONDS = 0.1
TIMEOUT_SECONDS = 5
"""Shorter than the default, so that a run contains several timeouts."""
P99 = "p99, ms"
NO_FAULT = "no fault"
FAULTS = {
    "one chat times out": {"status": 502, "delay": 3600},
    "one chat returns 500": {"status": 500},
    "one chat is rate limited": {"status": 429, "retry_after": 5},
}


async def _time_send(messages: Messages, index: int) -> float:
    await asyncio.sleep(index / MESSAGES_PER_SECOND)
    started_at = perf_counter()
    result = await messages.send(f"{CHANNEL}:{index % HEALTHY_CHAT_COUNT + 1}", f"message {index}", timeout=120)
    if result.status != "sent":
        raise RuntimeError(f"message {index} to a healthy chat has the status {result.status}, expected sent")
    return perf_counter() - started_at


async def _time_sends(count: int, directory: Path, fault: dict[str, int] | None) -> list[float]:
    async with TelegramServer(latency=LATENCY_SECONDS) as server:
        if fault is not None:
            server.fail(chat=FAULTY_CHAT, times=10**9, **fault)
        async with create_messages(directory, Telegram(TOKEN, server.url, timeout=TIMEOUT_SECONDS)) as messages:
            await messages.enqueue_many([messages.draft(f"{CHANNEL}:{FAULTY_CHAT}", "hello") for _ in range(20)])
            return await asyncio.gather(*(_time_send(messages, index) for index in range(count)))


def measure_latency(count: int, directory: Path, fault: dict[str, int] | None = None) -> Metrics:
    latencies = asyncio.run(_time_sends(count, directory, fault))
    return {"median, ms": median(latencies) * 1000, P99: quantiles(latencies, n=100, method="inclusive")[-1] * 1000}


SCENARIO = Scenario(
    "faulty-chat",
    f"{HEALTHY_CHAT_COUNT} healthy Telegram chats at {MESSAGES_PER_SECOND} messages a second, beside one faulty chat",
    [
        Implementation(name, partial(measure_latency, fault=fault), 400)
        for name, fault in ({NO_FAULT: None} | FAULTS).items()
    ],
    [Ratio([NO_FAULT], at_most=1.5, metric=P99, numerator=name) for name in FAULTS],
    runs=1,
)
