"""The throughput of several workers when the platform's latency limits each of them."""

import asyncio
import time
from collections import Counter
from functools import partial
from multiprocessing import get_context
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

from sendledger import Messages
from sendledger.adapters import Call, ReceiptPart
from sendledger.store import leases
from sendledger.store.database import Database
from sendledger.store.sql import SHARDS
from tests.support.postgres import start_dedicated_server

from .. import sample_text
from ..scenario import SUBJECT_NAME, Implementation, Metrics, Ratio, Scenario
from ..subject import CHANNEL, NoOpAdapter, require_all_sent
from ..workload import compute_rate

LATENCY_SECONDS = 0.05
CONCURRENCY = 20
CONVERSATIONS = 1000
WORKERS = 3
TIMEOUT_SECONDS = 300
SINGLE_WORKER = f"{SUBJECT_NAME}, one worker"


class SlowAdapter(NoOpAdapter):
    def __init__(self, arrived: Synchronized) -> None:
        super().__init__(concurrency=CONCURRENCY)
        self._arrived = arrived

    async def send(self, call: Call) -> ReceiptPart:
        await asyncio.sleep(LATENCY_SECONDS)
        with self._arrived.get_lock():
            self._arrived.value += 1
            return ReceiptPart(str(self._arrived.value))


def _run_worker(url: str, arrived: Synchronized) -> None:
    asyncio.run(Messages(url, {CHANNEL: SlowAdapter(arrived)}).run())


def measure_workers(count: int, _: Path, *, workers: int) -> Metrics:
    spawn = get_context("spawn")
    arrived = spawn.Value("q", 0)
    with start_dedicated_server() as server:
        processes = [spawn.Process(target=_run_worker, args=(server.url, arrived)) for _ in range(workers)]
        for process in processes:
            process.start()
        try:
            seconds = asyncio.run(asyncio.wait_for(_time_delivery(server.url, count, workers), TIMEOUT_SECONDS))
        finally:
            for process in processes:
                process.kill()
                process.join()
    return compute_rate(count, arrived.value, seconds)


async def _time_delivery(url: str, count: int, workers: int) -> float:
    """From the first enqueue to the last receipt on disk, once the workers have their shards."""
    messages, database = Messages(url, {CHANNEL: NoOpAdapter()}), Database(url)
    drafts = [
        messages.draft(f"{CHANNEL}:{n % CONVERSATIONS}", text) for n, text in enumerate(sample_text.create_texts(count))
    ]
    await messages.state.counts()
    while _count_shards_per_worker(database) != [SHARDS // workers] * workers:
        await asyncio.sleep(0.05)
    started_at = time.perf_counter()
    await messages.enqueue_many(drafts)
    while (await messages.state.counts()).get("sent") != count:
        await asyncio.sleep(0.05)
    seconds = time.perf_counter() - started_at
    await require_all_sent(messages, count)
    return seconds


def _count_shards_per_worker(database: Database) -> list[int]:
    return list(Counter(lease.worker for lease in database.read(leases.read_leases).values() if lease.worker).values())


SCENARIO = Scenario(
    "scaling",
    f"{WORKERS} workers on PostgreSQL, a {LATENCY_SECONDS * 1000:g} ms platform, {CONCURRENCY} calls at a time each",
    [
        Implementation(SUBJECT_NAME, partial(measure_workers, workers=WORKERS), 12_000),
        Implementation(SINGLE_WORKER, partial(measure_workers, workers=1), 4000),
    ],
    [Ratio([SINGLE_WORKER], at_least=2.5)],
)
