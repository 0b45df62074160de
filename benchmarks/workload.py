"""What the implementations share: the callers, the delivery count, and the fsync check."""

import asyncio
import resource
import sqlite3
import sys
from collections.abc import Awaitable, Callable
from time import perf_counter

from . import sample_text
from .scenario import RATE, Metrics

SYNCHRONOUS_FULL = 2
STEP_RATE = "steps/s"


async def run_conversations(send: Callable[[int, str], Awaitable[object]], count: int, conversations: int) -> float:
    """Each conversation awaits its messages one by one, which keeps their order. Returns the seconds taken."""
    texts = sample_text.create_texts(count)

    async def send_in_order(chat: int) -> None:
        for text in texts[chat - 1 :: conversations]:
            await send(chat, text)

    started_at = perf_counter()
    await asyncio.gather(*(send_in_order(chat) for chat in range(1, conversations + 1)))
    return perf_counter() - started_at


def compute_rate(sent: int, received: int, seconds: float, metric: str = RATE) -> Metrics:
    if received != sent:
        raise RuntimeError(f"{sent:,} messages were sent, and {received:,} arrived")
    return {metric: received / seconds}


def get_peak_rss_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def require_fsync(connection: sqlite3.Connection) -> None:
    """Asks a peer's own connection, since the default depends on how SQLite was built."""
    (level,) = connection.execute("PRAGMA synchronous").fetchone()
    if level < SYNCHRONOUS_FULL:
        raise RuntimeError(f"this peer does not sync each commit: synchronous is {level}")
