"""One worker on PostgreSQL, beside the queues that its users already have there."""

import asyncio
from pathlib import Path
from time import perf_counter

from sendledger import Messages
from tests.support.postgres import start_dedicated_server

from .. import sample_text
from ..baselines.postgres import DBOS_IN_ORDER, DBOS_THREADED, ENQUEUE_BATCH, PGQUEUER, PGQUEUER_BATCHED
from ..scenario import SUBJECT_NAME, Implementation, Metrics, Ratio, Scenario
from ..subject import CHANNEL, NoOpAdapter, require_all_sent, time_sends
from ..workload import compute_rate

CONVERSATIONS = 500
BULK = f"{SUBJECT_NAME}, enqueue_many"


def measure_single_sends(count: int, _: Path) -> Metrics:
    with start_dedicated_server() as server:
        messages = Messages(server.url, {CHANNEL: (adapter := NoOpAdapter())})
        seconds = asyncio.run(time_sends(messages, count, CONVERSATIONS))
    return compute_rate(count, adapter.received, seconds)


def measure_bulk_enqueue(count: int, _: Path) -> Metrics:
    adapter, texts = NoOpAdapter(), list(enumerate(sample_text.create_texts(count)))

    async def deliver(url: str) -> Metrics:
        async with Messages(url, {CHANNEL: adapter}) as messages:
            started_at = perf_counter()
            for start in range(0, count, ENQUEUE_BATCH):
                page = texts[start : start + ENQUEUE_BATCH]
                await messages.enqueue_many(
                    [messages.draft(f"{CHANNEL}:{index % CONVERSATIONS}", text) for index, text in page]
                )
            await messages.until_idle()
            seconds = perf_counter() - started_at
            await require_all_sent(messages, count)
        return compute_rate(count, adapter.received, seconds)

    with start_dedicated_server() as server:
        return asyncio.run(deliver(server.url))


SCENARIO = Scenario(
    "postgres",
    f"PostgreSQL with fsync, {CONVERSATIONS} conversations, a no-op adapter",
    [
        Implementation(SUBJECT_NAME, measure_single_sends, 20_000),
        Implementation(BULK, measure_bulk_enqueue, 20_000),
        PGQUEUER,
        PGQUEUER_BATCHED,
        DBOS_IN_ORDER,
        DBOS_THREADED,
    ],
    [
        Ratio([PGQUEUER.name], at_least=3),
        Ratio([PGQUEUER_BATCHED.name], at_least=0.5, numerator=BULK),
        Ratio([DBOS_IN_ORDER.name, DBOS_THREADED.name], at_least=15),
    ],
)
