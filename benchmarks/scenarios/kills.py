"""An echo bot is killed in the middle of each batch of updates. The fake server counts the replies."""

import asyncio
import os
import signal
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from time import monotonic

from sendledger import Messages
from sendledger.domain.outbound.state import Outbound
from tests.support.telegram_server import TelegramServer
from tests.support.wait import wait_until

from ..fake_server import ROOT, TIMEOUT_SECONDS
from ..scenario import SUBJECT_NAME, Implementation, Metrics, Scenario, UpperBound

CHATS = 20
BATCH_SIZE = 100
LATENCY = 0.005
IDLE_SECONDS = 5.0
"""A peer has no way to say that it is done."""


def measure_under_kills(variant: str, count: int, directory: Path) -> Metrics:
    return asyncio.run(_count_replies(variant, count, directory))


async def _count_replies(variant: str, count: int, directory: Path) -> Metrics:
    texts = [f"update {number}" for number in range(count)]
    shown: Counter[str] = Counter()
    held: set[str] = set()
    kills = 0
    async with TelegramServer(latency=LATENCY) as server, _start_restarting_bot(variant, server, directory) as pids:
        server.chats.on_post = lambda message: shown.update([message["text"]])
        for start in range(0, count, BATCH_SIZE):
            pid, batch = int(await pids.readline()), texts[start : start + BATCH_SIZE]
            for number, text in enumerate(batch):
                server.say(number % CHATS + 1, text)
            await wait_until(
                lambda batch=batch: sum(text in shown for text in batch) >= len(batch) // 2, TIMEOUT_SECONDS
            )
            os.kill(pid, signal.SIGKILL)
            kills += 1
        if variant == SUBJECT_NAME:
            held = await _list_held_texts(server, directory)
        else:
            await _wait_until_idle(shown.total)
    return {
        "kills": kills,
        "answered once": sum(shown[text] == 1 for text in texts),
        "duplicated": sum(shown[text] > 1 for text in texts),
        "lost": sum(not shown[text] and text not in held for text in texts),
        "held": len(held),
    }


@asynccontextmanager
async def _start_restarting_bot(
    variant: str, server: TelegramServer, directory: Path
) -> AsyncIterator[asyncio.StreamReader]:
    """Yields a stream with the pid of each run of the bot, one per line."""
    settings = {"TELEGRAM_TOKEN": server.token, "TELEGRAM_API_URL": server.url, "PYTHONPATH": str(ROOT)}
    with (directory / "errors.log").open("w") as errors:
        parent = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "benchmarks.echo_bots", variant),
            cwd=directory,
            env=os.environ | settings,
            stdout=asyncio.subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
        )
    try:
        yield parent.stdout
    finally:
        os.killpg(parent.pid, signal.SIGKILL)
        await parent.wait()


async def _list_held_texts(server: TelegramServer, directory: Path) -> set[str]:
    """Wait until every update has been handled and every reconciliation has ended, and return the held replies."""
    state = Messages(f"sqlite:///{directory / 'sendledger.db'}").state

    async def list_unknown_replies() -> list[Outbound]:
        return [await state.get(summary.id) for summary in await state.list(status="unknown_after_send", limit=10**6)]

    async def is_done() -> bool:
        await asyncio.sleep(0.1)
        if server.updates.pending:
            return False
        counts = await state.counts()
        if any(counts.get(status) for status in ("received", "handling", "pending", "sending")):
            return False
        return sum(reply.is_held for reply in await list_unknown_replies()) == counts.get("unknown_after_send", 0)

    await wait_until(is_done, TIMEOUT_SECONDS)
    return {reply.intent.body.text for reply in await list_unknown_replies()}


async def _wait_until_idle(get_post_count: Callable[[], int]) -> None:
    post_count, since = get_post_count(), monotonic()
    while monotonic() - since < IDLE_SECONDS:
        await asyncio.sleep(0.1)
        if get_post_count() != post_count:
            post_count, since = get_post_count(), monotonic()


SCENARIO = Scenario(
    "kills",
    f"an aiogram echo bot in {CHATS} chats, killed halfway through each {BATCH_SIZE} updates",
    [
        Implementation(SUBJECT_NAME, partial(measure_under_kills, SUBJECT_NAME), 1000),
        Implementation("aiogram alone", partial(measure_under_kills, "aiogram"), 1000, "aiogram"),
        Implementation("aiogram and huey", partial(measure_under_kills, "huey"), 1000, "huey"),
        Implementation("aiogram and DBOS", partial(measure_under_kills, "dbos"), 1000, "dbos"),
    ],
    [UpperBound("lost", 1), UpperBound("duplicated", 1), UpperBound("held", 1)],
)
