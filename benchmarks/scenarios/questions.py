"""Many handlers wait for an answer, and a new chat then sends messages. The baseline's handlers reply instead."""

import asyncio
from pathlib import Path
from statistics import median
from time import perf_counter

from sendledger.adapters import Body, Incoming, Sender, Target
from sendledger.adapters.qa import QA

from ..runner import run_in_new_process
from ..scenario import SUBJECT_NAME, Implementation, Metrics, Scenario, UpperBound
from ..subject import CHANNEL, create_messages
from ..workload import get_peak_rss_mb

PAGE_SIZE = 500
NEW_CHAT_COUNT = 200
GROWTH = "RSS growth, MB"
LATENCY = "new chat's median latency, ms"
EXTRA_MEMORY = "MB above the baseline"
EXTRA_LATENCY = "latency, % of the baseline's"


class CountingAdapter(QA):
    """Keeps no message, so that the process's memory is the engine's."""

    posted = 0

    async def send(self, call):
        self.posted += 1
        return ()


def compare_with_baseline(count: int, directory: Path) -> Metrics:
    """Both handle `count` events, since SQLite's caches grow with the ledger whether or not a handler waits."""
    baseline, waiting = (
        run_in_new_process(_measure, count, directory / name, name == "waiting") for name in ("baseline", "waiting")
    )
    comparison = {
        EXTRA_MEMORY: waiting[GROWTH] - baseline[GROWTH],
        EXTRA_LATENCY: 100 * waiting[LATENCY] / baseline[LATENCY],
    }
    return waiting | comparison


def _measure(count: int, directory: Path, is_asking: bool) -> Metrics:
    directory.mkdir()
    adapter, replied = CountingAdapter(typing=False), asyncio.Event()
    messages = create_messages(directory, adapter)

    @messages.on_message
    async def handle_message(inbound) -> None:
        await (inbound.ask("Confirm?") if is_asking and inbound.text == "order" else inbound.reply("Done"))
        replied.set()

    def receive(chat: str, text: str):
        return messages.receive(CHANNEL, Incoming(chat, "message", Target("direct", chat), Sender(chat), Body(text)))

    async def measure_new_chats(prefix: str) -> float:
        latencies = []
        for index in range(NEW_CHAT_COUNT):
            replied.clear()
            started_at = perf_counter()
            await receive(f"{prefix}{index}", "ping")
            await replied.wait()
            latencies.append(perf_counter() - started_at)
        return median(latencies) * 1000

    async def run() -> Metrics:
        async with messages:
            await measure_new_chats("warm-up")
            initial_mb = get_peak_rss_mb()
            for start in range(0, count, PAGE_SIZE):
                await asyncio.gather(
                    *(receive(f"user{n}", "order") for n in range(start, min(count, start + PAGE_SIZE)))
                )
                await messages.until_idle()
            waiting_count = (await messages.state.counts()).get("waiting", 0)
            if (waiting_count, adapter.posted) != (count * is_asking, count + NEW_CHAT_COUNT):
                raise AssertionError(f"{waiting_count} handlers wait after {adapter.posted} posts, for {count} events")
            return {LATENCY: await measure_new_chats("new"), GROWTH: get_peak_rss_mb() - initial_mb}

    return asyncio.run(run())


SCENARIO = Scenario(
    "questions",
    "waiting questions, each in a chat of its own",
    [Implementation(SUBJECT_NAME, compare_with_baseline, 100_000)],
    [UpperBound(EXTRA_MEMORY, limit=100), UpperBound(EXTRA_LATENCY, limit=150)],
    runs=1,
)
