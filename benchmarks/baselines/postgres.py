"""PgQueuer and DBOS, each on a new server with the same settings as sendledger's."""

import asyncio
from functools import partial
from pathlib import Path
from time import perf_counter

from tests.support.postgres import start_dedicated_server

from .. import sample_text
from ..scenario import Implementation, Metrics
from ..workload import compute_rate, run_conversations
from .workflows import run_dbos

CONNECTIONS = 10
DEQUEUE_BATCH = 500
"""Its default of 10 is slower."""
ENQUEUE_BATCH = 1000


def measure_pgqueuer(count: int, _: Path, *, batched: bool) -> Metrics:
    """On asyncpg and uvloop, as its own command runs it."""
    import uvloop

    with start_dedicated_server() as server:
        return uvloop.run(_run_pgqueuer(server.url, count, batched))


async def _run_pgqueuer(url: str, count: int, batched: bool) -> Metrics:
    import asyncpg
    from pgqueuer import Queries, QueueManager

    received, all_received = [], asyncio.Event()
    async with asyncpg.create_pool(url, min_size=CONNECTIONS, max_size=CONNECTIONS) as pool:
        connection = await asyncpg.connect(url)
        queries = Queries.from_asyncpg_pool(pool)
        await queries.install()
        manager = QueueManager(Queries.from_asyncpg_connection(connection))

        @manager.entrypoint("send")
        async def deliver(job) -> None:
            received.append(job.payload)
            if len(received) == count:
                all_received.set()

        payloads = [text.encode() for text in sample_text.create_texts(count)]
        worker = asyncio.create_task(manager.run(batch_size=DEQUEUE_BATCH))
        started_at = perf_counter()
        if batched:
            for start in range(0, count, ENQUEUE_BATCH):
                page = payloads[start : start + ENQUEUE_BATCH]
                await queries.enqueue(["send"] * len(page), page, [0] * len(page))
        else:
            await run_conversations(lambda _, text: queries.enqueue("send", text.encode()), count, CONNECTIONS)
        await all_received.wait()
        # Shutting down writes out the completions that it has buffered.
        manager.shutdown.set()
        await worker
        seconds = perf_counter() - started_at
        await connection.close()
    return compute_rate(count, len(received), seconds)


def measure_dbos(count: int, _: Path, *, threads: int) -> Metrics:
    with start_dedicated_server() as server:
        return run_dbos(server.url, count, threads)


PGQUEUER = Implementation("PgQueuer", partial(measure_pgqueuer, batched=False), 8000, "pgqueuer")
PGQUEUER_BATCHED = Implementation("PgQueuer, batched", partial(measure_pgqueuer, batched=True), 20_000, "pgqueuer")
DBOS_IN_ORDER = Implementation("DBOS", partial(measure_dbos, threads=1), 1000, "dbos")
DBOS_THREADED = Implementation("DBOS, 4 threads", partial(measure_dbos, threads=4), 1000, "dbos")
