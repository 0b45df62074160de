"""DBOS: a workflow for each message or turn, called directly to avoid a queue's polling."""

import asyncio
import sqlite3
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter

from .. import sample_text
from ..scenario import Implementation, Metrics
from ..workload import STEP_RATE, compute_rate, require_fsync


def measure_dbos(count: int, directory: Path, *, threads: int) -> Metrics:
    return run_dbos(_create_sqlite_database(directory), count, threads)


def run_dbos(url: str, count: int, threads: int) -> Metrics:
    from dbos import DBOS

    texts, received = sample_text.create_texts(count), []

    @DBOS.step()
    def deliver(text: str) -> None:
        received.append(text)

    @DBOS.workflow()
    def send(text: str) -> None:
        deliver(text)

    with _launch(url), ThreadPoolExecutor(threads) as pool:
        started_at = perf_counter()
        list(pool.map(send, texts))
        return compute_rate(count, len(received), perf_counter() - started_at)


def measure_dbos_steps(count: int, directory: Path, *, turns: int, steps_per_turn: int) -> Metrics:
    """`turns` asynchronous workflows run at a time."""
    from dbos import DBOS

    texts, calls = sample_text.create_texts(steps_per_turn), []

    @DBOS.step()
    async def call_tool(text: str) -> str:
        calls.append(text)
        return text

    @DBOS.workflow()
    async def run_turn() -> None:
        for text in texts:
            await call_tool(text)

    async def run_turns(remaining: Iterator[int]) -> None:
        for _ in remaining:
            await run_turn()

    async def run() -> float:
        remaining, started_at = iter(range(count // steps_per_turn)), perf_counter()
        await asyncio.gather(*(run_turns(remaining) for _ in range(turns)))
        return perf_counter() - started_at

    with _launch(_create_sqlite_database(directory)):
        seconds = asyncio.run(run())
    return compute_rate(count, len(calls), seconds, STEP_RATE)


def _create_sqlite_database(directory: Path) -> str:
    path = directory / "dbos.db"
    # DBOS leaves the journal mode alone. The others have a write-ahead log, which syncs less, so it gets one too.
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
    return f"sqlite:///{path}"


@contextmanager
def _launch(url: str) -> Iterator[None]:
    from dbos import DBOS

    # It calls out only with OTLP, a Conductor key or an enterprise feature, and it has no admin server.
    dbos = DBOS(config={"name": "bench", "system_database_url": url, "enable_otlp": False, "log_level": "ERROR"})
    DBOS.launch()
    try:
        if url.startswith("sqlite"):
            with closing(dbos._sys_db.engine.raw_connection()) as pooled:
                require_fsync(pooled.driver_connection)
        yield
    finally:
        DBOS.destroy()


DBOS_IN_ORDER = Implementation("DBOS", partial(measure_dbos, threads=1), 600, "dbos")
DBOS_THREADED = Implementation("DBOS, 4 threads", partial(measure_dbos, threads=4), 600, "dbos")
