"""The unknown outcomes that an outage leaves, against the sends that were in flight at its first failure."""

import asyncio
from pathlib import Path

from sendledger.adapters import Call, Posted
from sendledger.adapters.telegram import Telegram
from sendledger.store.runtime import Runtime
from tests.support.telegram_server import TOKEN, TelegramServer
from tests.support.wait import wait_until

from ..scenario import SUBJECT_NAME, Implementation, Metrics, Scenario, UpperBound
from ..subject import CHANNEL, create_messages

LATENCY_SECONDS = 0.1
TIMEOUT_SECONDS = 2
FAULTS = {"502": {"status": 502}, "hang": {"status": 502, "delay": 3600}}
EXCESS = "most unknown beyond those in flight"


class _RecordingTelegram(Telegram):
    """Records when each send was in flight: from the start of its attempt until it failed or its receipt was stored."""

    def __init__(self, url: str) -> None:
        super().__init__(TOKEN, url, timeout=TIMEOUT_SECONDS)
        self.start_times: list[float] = []
        self.commit_times: list[float] = []
        self.first_failure_at: float | None = None

    async def send(self, call: Call) -> Posted:
        self.start_times.append(call.deadline - TIMEOUT_SECONDS)
        try:
            return await super().send(call)
        except BaseException:
            self.first_failure_at = self.first_failure_at or Runtime().read_monotonic()
            raise

    async def after_commit(self, *_: object) -> None:
        self.commit_times.append(Runtime().read_monotonic())


async def _run_outage(count: int, directory: Path, fault: dict[str, int]) -> tuple[int, int]:
    """Return the number of sends in flight at the first failure, and of unknown outcomes at the end."""
    async with TelegramServer(latency=LATENCY_SECONDS) as server:
        for method, skip in [("sendMessage", count // 10), ("getMe", 0)]:
            server.fail(method=method, skip=skip, times=10**9, **fault)
        async with create_messages(directory, adapter := _RecordingTelegram(server.url)) as messages:
            await messages.enqueue_many([messages.draft(f"{CHANNEL}:{chat + 1}", "hello") for chat in range(count)])
            failed_at = await wait_until(lambda: adapter.first_failure_at)
            await asyncio.sleep(2 * TIMEOUT_SECONDS)
        started_count = sum(at <= failed_at for at in adapter.start_times)
        in_flight_count = started_count - sum(at < failed_at for at in adapter.commit_times)
        return in_flight_count, (await messages.state.counts())["unknown_after_send"]


def measure_outages(count: int, directory: Path) -> Metrics:
    metrics: Metrics = {}
    for name, fault in FAULTS.items():
        (directory / name).mkdir()
        counts = asyncio.run(_run_outage(count, directory / name, fault))
        metrics[f"{name}: in flight"], metrics[f"{name}: unknown"] = counts
    return metrics | {EXCESS: max(metrics[f"{name}: unknown"] - metrics[f"{name}: in flight"] for name in FAULTS)}


SCENARIO = Scenario(
    "outage",
    "Telegram becomes unavailable during a backlog",
    [Implementation(SUBJECT_NAME, measure_outages, 500)],
    [UpperBound(EXCESS, 1)],
    runs=1,
)
