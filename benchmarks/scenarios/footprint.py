"""What sendledger costs when it has almost nothing to do."""

import asyncio
import subprocess
import sys
from pathlib import Path
from time import perf_counter, process_time

from sendledger import InboundMessage
from sendledger.adapters.telegram import Telegram
from tests.support.telegram_server import TOKEN

from ..fake_server import count_server_messages, start_configured_server
from ..scenario import SUBJECT_NAME, Implementation, Metrics, Ratio, Scenario, UpperBound
from ..subject import create_messages
from ..workload import compute_rate

RUNS = "runs/min"
IDLE = "idle CPU, ms/s"


def measure_send_and_idle(centiseconds: int, directory: Path) -> Metrics:
    with start_configured_server(directory) as url:
        seconds = _time_python(
            "-m", "sendledger", "send", "tg:1", "Hello", "--config", str(directory / "sendledger.toml")
        )
        return compute_rate(1, count_server_messages(url), seconds / 60, RUNS) | asyncio.run(
            _measure_idle_cpu(centiseconds / 100, directory, url)
        )


def import_aiogram(_: int, directory: Path) -> Metrics:
    return {RUNS: 60 / _time_python("-c", "import aiogram")}


def _time_python(*arguments: str) -> float:
    started_at = perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return perf_counter() - started_at


async def _measure_idle_cpu(seconds: float, directory: Path, url: str) -> Metrics:
    messages = create_messages(directory, Telegram(TOKEN, api_url=url))

    @messages.on_message
    async def reject_message(inbound: InboundMessage) -> None:
        raise AssertionError("nobody writes to this bot")

    async with messages:
        await asyncio.sleep(seconds / 3)
        started_at = process_time()
        await asyncio.sleep(seconds)
        return {IDLE: (process_time() - started_at) / seconds * 1000}


SCENARIO = Scenario(
    "footprint",
    "one `sendledger send` on a new ledger, and a polling bot that nobody writes to",
    [
        Implementation(SUBJECT_NAME, measure_send_and_idle, 800),
        Implementation("import aiogram", import_aiogram, 1, "aiogram"),
    ],
    [Ratio(["import aiogram"], at_least=1, metric=RUNS), UpperBound(IDLE, limit=10)],
)
