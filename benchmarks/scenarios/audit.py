"""Whether an auditor's queries slow down as history grows. The two ledgers' measurements are interleaved."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter, time

from sendledger import Messages

from .. import seed_database
from ..scenario import SUBJECT_NAME, Implementation, Metrics, Scenario, UpperBound
from ..subject import CHANNEL

SMALL = 10_000
ROUNDS = 21
PAGE = 20
HISTORY_SECONDS = 90 * 86400
RARE, COMMON, COMBINED = "rare word, %", "common word, %", "with an address, %"
REPORT = "90-day report, %"
TARGETS = [UpperBound(column, limit=200) for column in (RARE, COMMON, COMBINED, REPORT)]

type Query = Callable[[], Awaitable[object]]


def list_queries(messages: Messages) -> dict[tuple[str, str], Query]:
    """By column and subject. A column shows the worst of its subjects."""
    searches = {
        (RARE, "word"): {"text": seed_database.RARE_WORD},
        (RARE, "with a common word"): {"text": f"the {seed_database.RARE_WORD}"},
        (COMMON, "word"): {"text": "the"},
        (COMMON, "phrase"): {"text": '"the delay"'},
        (COMBINED, "word"): {"text": "the", "to": f"{CHANNEL}:0"},
    }
    queries: dict[tuple[str, str], Query] = {
        (column, f"{subject}, {order}"): partial(
            messages.state.list, limit=PAGE, newest_first=order == "newest", **filters
        )
        for (column, subject), filters in searches.items()
        for order in ("oldest", "newest")
    }
    return queries | {(REPORT, by): partial(read_report_rows, messages, by) for by in ("channel", "channel,day")}


async def read_report_rows(messages: Messages, by: str) -> object:
    return (await messages.state.stats(since=time() - HISTORY_SECONDS, by=by)).rows


def create_ledger(count: int, directory: Path, url: str) -> Messages:
    seed_database.write_history(count, directory, url, HISTORY_SECONDS / count)
    seed_database.open_event_store(directory, url).catch_up()
    return Messages(url)


async def time_query(query: Query) -> float:
    started_at = perf_counter()
    if not await query():
        raise RuntimeError(f"{query} found nothing")
    return perf_counter() - started_at


async def measure_medians(small: Messages, large: Messages) -> dict[tuple[str, str], list[float]]:
    """Return the seconds of each query on both ledgers."""
    small_queries, large_queries, medians = list_queries(small), list_queries(large), {}
    for name, query in small_queries.items():
        rounds = [(await time_query(query), await time_query(large_queries[name])) for _ in range(ROUNDS)]
        medians[name] = [median(seconds) for seconds in zip(*rounds, strict=True)]
    return medians


def compare_ledgers(count: int, directory: Path, small_url: str, large_url: str) -> Metrics:
    ledgers = create_ledger(min(SMALL, count), directory, small_url), create_ledger(count, directory, large_url)
    worst: Metrics = {}
    for (column, _), (small, large) in asyncio.run(measure_medians(*ledgers)).items():
        worst[column] = max(worst.get(column, 0), 100 * large / small)
    return worst


def measure_on_sqlite(count: int, directory: Path) -> Metrics:
    return compare_ledgers(count, directory, *(f"sqlite:///{directory / name}" for name in ("small.db", "large.db")))


SCENARIO = Scenario(
    "audit",
    f"time taken on SQLite, against a ledger of {SMALL:,}",
    [Implementation(SUBJECT_NAME, measure_on_sqlite, 1_000_000)],
    TARGETS,
    runs=1,
)
