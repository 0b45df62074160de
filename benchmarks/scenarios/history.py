"""Whether reading and recovering slow down as history grows. The two ledgers' measurements are interleaved."""

import asyncio
from collections.abc import Awaitable
from pathlib import Path
from statistics import median
from time import perf_counter

from sendledger.adapters import Call, ReceiptPart

from .. import seed_database
from ..scenario import SUBJECT_NAME, Implementation, Metrics, Scenario, UpperBound
from ..subject import CHANNEL, NoOpAdapter, create_messages

SMALL = 10_000
ROUNDS = 21
PAGE = 20
SEARCH, PAGING, HISTORY, RECOVERY = "worst search, %", "worst page, %", "history, %", "first send, %"


class SeededLedger:
    def __init__(self, count: int, directory: Path) -> None:
        directory.mkdir()
        self._count, self._directory = count, directory
        self._started_at = seed_database.write_history(count, directory)
        self._state = create_messages(directory, NoOpAdapter()).state

    async def measure_timings(self, round_index: int) -> dict[tuple[str, str], float]:
        """Seconds, by column and subject. Each round asks about other messages."""
        state, number = self._state, self._count * round_index // ROUNDS // 10 * 10
        at = self._started_at + number * seed_database.SECONDS_APART
        searches = {
            "address": {"to": f"{CHANNEL}:{round_index % max(1, self._count // seed_database.GROUP_SIZE)}"},
            "key": {"key": f"key-{number}"},
            "tag": {"tag": f"tag-{number // (10 * seed_database.GROUP_SIZE)}"},
            "platform id": {"platform_id": f"p{number}"},
            "status": {"status": "failed"},
            "relation": {"relation": "broadcast"},
            "direction": {"direction": "outbound"},
            "time": {"since": at, "until": at + 60},
        }
        pages = {"newest": {"newest_first": True}, "middle": {"after": number * 5}}
        timings = {
            (SEARCH, name): await _time_query(state.list(limit=PAGE, **filters)) for name, filters in searches.items()
        }
        timings |= {
            (PAGING, name): await _time_query(state.list(limit=PAGE, **filters)) for name, filters in pages.items()
        }
        timings[PAGING, "counts"] = await _time_query(state.counts())
        timings[HISTORY, "timeline"] = await _time_query(state.timeline(f"key-{number}"))
        timings[RECOVERY, "start"] = await self._time_first_send()
        return timings

    async def _time_first_send(self) -> float:
        await create_messages(self._directory, NoOpAdapter()).enqueue(f"{CHANNEL}:left", "left behind")
        started_at, adapter = perf_counter(), TimingAdapter()
        async with create_messages(self._directory, adapter) as messages:
            await messages.until_idle()
        return adapter.first_at - started_at


class TimingAdapter(NoOpAdapter):
    first_at: float

    async def send(self, call: Call) -> ReceiptPart:
        self.first_at = perf_counter()
        return await super().send(call)


async def _time_query(read: Awaitable[object]) -> float:
    started_at = perf_counter()
    if not await read:
        raise RuntimeError("a search found nothing")
    return perf_counter() - started_at


async def measure_medians(count: int, directory: Path) -> dict[tuple[str, str], tuple[float, float]]:
    small, large = SeededLedger(min(SMALL, count), directory / "small"), SeededLedger(count, directory / "large")
    rounds = [
        (await small.measure_timings(round_index), await large.measure_timings(round_index))
        for round_index in range(ROUNDS)
    ]
    return {
        name: tuple(median(run[name] for run in runs) for runs in zip(*rounds, strict=True)) for name in rounds[0][0]
    }


def compare_ledgers(count: int, directory: Path) -> Metrics:
    worst: Metrics = {}
    for (column, _), (small, large) in asyncio.run(measure_medians(count, directory)).items():
        worst[column] = max(worst.get(column, 0), 100 * large / small)
    return worst


SCENARIO = Scenario(
    "history",
    f"time taken, against a ledger of {SMALL:,}",
    [Implementation(SUBJECT_NAME, compare_ledgers, 1_000_000)],
    [UpperBound(column, limit=200) for column in (SEARCH, PAGING, HISTORY, RECOVERY)],
    runs=1,
)
