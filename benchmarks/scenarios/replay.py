"""`sendledger replay` of an unchanged bot. Each recording is written by the real engine, in another process."""

import asyncio
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from time import process_time

from sendledger import Messages
from sendledger.adapters import Incoming
from sendledger.adapters.qa import QA
from sendledger.domain.content import Body
from sendledger.domain.message import Sender
from sendledger.domain.target import Target
from sendledger.messages.injection import MessagesWithRuntime
from sendledger.store.runtime import Runtime
from sendledger.testkit import replay

from .. import sample_text
from ..scenario import SUBJECT_NAME, Implementation, LowerBound, Metrics, Ratio, Scenario
from ..workload import get_peak_rss_mb

CHAT_COUNT = 1000
TURN_RATE = "turns/CPU s"
MEMORY = "peak RSS, MB"
SMALL_NAME = "a tenth of the turns"
SPARSE_NAME = "one turn a minute"


class _SteppedClock(Runtime):
    """Lets a recording span days."""

    offset = 0.0

    def now(self) -> float:
        return super().now() + self.offset


def _create_bot(directory: Path, runtime: Runtime | None = None) -> Messages:
    messages = MessagesWithRuntime(f"sqlite:///{directory / 'ledger.db'}", {"qa": QA()}, lease=1e9, runtime=runtime)

    @messages.on_message
    async def answer(inbound) -> None:
        await inbound.reply(f"You said: {inbound.text}")

    return messages


def record_turns(count: int, directory: Path, burst_size: int, pause_seconds: float) -> None:
    messages, texts = _create_bot(directory, clock := _SteppedClock()), sample_text.create_texts(CHAT_COUNT)

    def create_event(index: int) -> Incoming:
        chat = f"user{index % CHAT_COUNT}"
        return Incoming(str(index), "message", Target("direct", chat), Sender(chat), Body(texts[index % CHAT_COUNT]))

    async def run() -> None:
        async with messages:
            for start in range(0, count, burst_size):
                indexes = range(start, min(count, start + burst_size))
                await asyncio.gather(*(messages.receive("qa", create_event(index)) for index in indexes))
                await messages.until_idle()
                clock.offset += pause_seconds

    asyncio.run(run())


def measure_replay(count: int, directory: Path, burst_size: int = 100, pause_seconds: float = 0.0) -> Metrics:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(record_turns, count, directory, burst_size, pause_seconds).result()
    messages, started_at = _create_bot(directory), process_time()
    result = replay(messages)
    seconds = process_time() - started_at
    if result.differences or result.turn_count != count:
        raise RuntimeError(f"expected {count:,} turns and no difference, got {result}")
    return {TURN_RATE: count / seconds, MEMORY: get_peak_rss_mb()}


def measure_sparse_replay(count: int, directory: Path) -> Metrics:
    return measure_replay(count, directory, burst_size=1, pause_seconds=60)


SCENARIO = Scenario(
    "replay",
    f"recorded turns of {CHAT_COUNT:,} chats, 100 at a time, replayed against unchanged code",
    [
        Implementation(SUBJECT_NAME, measure_replay, 100_000),
        Implementation(SMALL_NAME, measure_replay, 10_000),
        Implementation(SPARSE_NAME, measure_sparse_replay, 1000),
    ],
    [
        LowerBound(TURN_RATE, limit=1000),
        LowerBound(TURN_RATE, limit=1000, implementation=SPARSE_NAME),
        Ratio([SMALL_NAME], at_least=0.85, metric=TURN_RATE),
        Ratio([SMALL_NAME], at_most=1.5, metric=MEMORY),
    ],
    runs=1,
)
