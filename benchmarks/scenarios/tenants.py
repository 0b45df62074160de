"""What a channel for each tenant costs two workers on PostgreSQL: at a start, while idle, and in a rolling restart."""

import asyncio
import time
from contextlib import AsyncExitStack
from functools import partial
from itertools import count
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import mean

from sendledger import Messages
from sendledger.adapters import Call, ReceiptPart
from tests.support.postgres import start_dedicated_server

from ..scenario import SUBJECT_NAME, Implementation, Metrics, Ratio, Scenario, UpperBound
from ..subject import NoOpAdapter, require_all_sent

CHANNELS = 1000
WORKERS = 2
MESSAGES_PER_SECOND = 50
PHASE_SECONDS = 4.0
"""The duration of the idle period, and of the load between two restarts. A smaller size shortens it."""
TIMEOUT_SECONDS = 120
SINGLE_CHANNEL = f"{SUBJECT_NAME}, one channel"
FIRST_SEND = "start to first send, ms"
IDLE_CPU = "idle CPU, ms/s"
MAX_DELAY = "longest delay in a rolling restart, ms"


class TimingAdapter(NoOpAdapter):
    """A message's text is the time at which its producer began to enqueue it."""

    def __init__(self, delays: list[float]) -> None:
        super().__init__()
        self._delays = delays

    async def send(self, call: Call) -> ReceiptPart:
        self._delays.append(time.monotonic() - float(call.unit.text))
        return await super().send(call)


def _create_channels(channel_count: int, delays: list[float]) -> dict[str, TimingAdapter]:
    return {f"tenant{index}": TimingAdapter(delays) for index in range(channel_count)}


async def _serve(url: str, channel_count: int, pipe: Connection) -> None:
    """Report the seconds to the first send, then the CPU time on each request, and the delays after a false request."""
    channels = _create_channels(channel_count, delays := [])
    started_at = time.monotonic()
    async with Messages(url, channels) as messages:
        result = await messages.send(f"tenant{channel_count - 1}:first", str(time.monotonic()))
        if result.status != "sent":
            raise RuntimeError(f"the first message has the status {result.status!r}, expected 'sent'")
        pipe.send(time.monotonic() - started_at)
        while await asyncio.to_thread(pipe.recv):
            pipe.send(time.process_time())
    pipe.send(delays)


def _run_worker(url: str, channel_count: int, pipe: Connection) -> None:
    asyncio.run(_serve(url, channel_count, pipe))


class WorkerProcess:
    def __init__(self, url: str, channel_count: int) -> None:
        spawn = get_context("spawn")
        self._pipe, child_pipe = spawn.Pipe()
        self._process = spawn.Process(target=_run_worker, args=(url, channel_count, child_pipe))
        with child_pipe:
            self._process.start()

    async def wait_for_first_send(self) -> float:
        return await asyncio.to_thread(self._pipe.recv)

    async def read_cpu_seconds(self) -> float:
        self._pipe.send(True)
        return await asyncio.to_thread(self._pipe.recv)

    async def stop(self) -> list[float]:
        """Return the delays of the messages that it sent."""
        self._pipe.send(False)
        return await asyncio.to_thread(self._pipe.recv)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


async def _produce(messages: Messages, channel_count: int, is_finished: asyncio.Event) -> int:
    """Enqueue at a constant rate, each message for the next channel and a new chat. Return the number of messages."""
    started_at = time.monotonic()
    for index in count():
        if is_finished.is_set():
            break
        await messages.enqueue(f"tenant{index % channel_count}:{index}", str(time.monotonic()))
        await asyncio.sleep(started_at + (index + 1) / MESSAGES_PER_SECOND - time.monotonic())
    return index


async def _measure(url: str, channel_count: int, phase_seconds: float) -> Metrics:
    messages = Messages(url, _create_channels(channel_count, []))
    await messages.state.counts()
    async with AsyncExitStack() as stack:

        async def start_worker() -> tuple[WorkerProcess, float]:
            stack.callback((worker := WorkerProcess(url, channel_count)).kill)
            return worker, await worker.wait_for_first_send()

        workers, first_send_seconds = zip(*[await start_worker() for _ in range(WORKERS)], strict=True)
        await asyncio.sleep(phase_seconds)
        before = [await worker.read_cpu_seconds() for worker in workers]
        await asyncio.sleep(phase_seconds)
        after = [await worker.read_cpu_seconds() for worker in workers]

        producer = asyncio.create_task(_produce(messages, channel_count, is_finished := asyncio.Event()))
        stack.callback(producer.cancel)
        delays, successors = [], []
        for worker in workers:
            await asyncio.sleep(phase_seconds)
            delays += await worker.stop()
            successors.append((await start_worker())[0])
        await asyncio.sleep(phase_seconds)
        is_finished.set()
        message_count = await producer + 2 * WORKERS
        while (await messages.state.counts()).get("sent") != message_count:
            await asyncio.sleep(0.05)
        for worker in successors:
            delays += await worker.stop()
    await require_all_sent(messages, len(delays))
    return {
        FIRST_SEND: 1000 * mean(first_send_seconds),
        IDLE_CPU: 1000 * max(end - start for start, end in zip(before, after, strict=True)) / phase_seconds,
        MAX_DELAY: 1000 * max(delays),
    }


def measure_tenants(size: int, _: Path, *, channel_count: int | None = None) -> Metrics:
    phase_seconds = PHASE_SECONDS * min(1, size / CHANNELS)
    with start_dedicated_server() as server:
        measurement = _measure(server.url, channel_count or size, phase_seconds)
        return asyncio.run(asyncio.wait_for(measurement, TIMEOUT_SECONDS))


SCENARIO = Scenario(
    "tenants",
    f"{WORKERS} workers on PostgreSQL, {CHANNELS:,} channels, restarted under {MESSAGES_PER_SECOND} messages/s",
    [
        Implementation(SUBJECT_NAME, measure_tenants, CHANNELS),
        Implementation(SINGLE_CHANNEL, partial(measure_tenants, channel_count=1), CHANNELS),
    ],
    [Ratio([SINGLE_CHANNEL], metric=FIRST_SEND, at_most=2), UpperBound(MAX_DELAY, 2000), UpperBound(IDLE_CPU, 30)],
)
