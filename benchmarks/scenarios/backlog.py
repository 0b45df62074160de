"""A backlog far larger than a worker's memory. One process fills it, and another drains it."""

import asyncio
from pathlib import Path
from time import perf_counter

from .. import sample_text
from ..runner import run_in_new_process
from ..scenario import SUBJECT_NAME, Implementation, Metrics, Scenario, UpperBound
from ..subject import CHANNEL, NoOpAdapter, create_messages, require_all_sent
from ..workload import compute_rate, get_peak_rss_mb

CONVERSATIONS = 10_000
PAGE_SIZE = 4999
"""Prime, so that a conversation does not get the same text each time."""
PEAK = "drain's peak RSS, MB"


def fill_then_drain(count: int, directory: Path) -> Metrics:
    # Siblings, because a child's peak starts from its parent's.
    return run_in_new_process(_fill_backlog, count, directory) | run_in_new_process(_drain_backlog, count, directory)


def _fill_backlog(count: int, directory: Path) -> Metrics:
    messages, texts = create_messages(directory, NoOpAdapter()), sample_text.create_texts(min(count, PAGE_SIZE))

    async def fill() -> Metrics:
        started_at = perf_counter()
        for start in range(0, count, PAGE_SIZE):
            page = enumerate(texts[: count - start], start)
            await messages.enqueue_many(
                [messages.draft(f"{CHANNEL}:{index % CONVERSATIONS}", text) for index, text in page]
            )
        seconds = perf_counter() - started_at
        return compute_rate(count, (await messages.state.counts())["pending"], seconds, "filled/s")

    return asyncio.run(fill())


def _drain_backlog(count: int, directory: Path) -> Metrics:
    adapter = NoOpAdapter()

    async def drain() -> Metrics:
        started_at = perf_counter()
        async with create_messages(directory, adapter) as messages:
            await messages.until_idle()
            seconds = perf_counter() - started_at
            await require_all_sent(messages, count)
        return compute_rate(count, adapter.received, seconds, "drained/s")

    metrics = asyncio.run(drain())
    return metrics | {PEAK: get_peak_rss_mb()}


SCENARIO = Scenario(
    "backlog",
    f"{CONVERSATIONS:,} conversations, a no-op adapter",
    [Implementation(SUBJECT_NAME, fill_then_drain, 1_000_000)],
    [UpperBound(PEAK, limit=200)],
    runs=1,
)
