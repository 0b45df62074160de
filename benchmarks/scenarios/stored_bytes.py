"""The size of the SQLite file for each sent message, with every index and the caught-up deferred projections."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

from sendledger.adapters import Adapter
from sendledger.adapters.telegram import Telegram
from tests.support.telegram_server import TOKEN

from ..fake_server import start_telegram_server
from ..sample_text import MESSAGE_BYTES
from ..scenario import SUBJECT_NAME, Implementation, Metrics, Scenario, UpperBound
from ..subject import NoOpAdapter, create_messages, time_sends

NO_OP_BYTES, TELEGRAM_BYTES = "no-op adapter, bytes", "Telegram, bytes"
CHATS = 100


def measure_stored_bytes(count: int, directory: Path) -> Metrics:
    with start_telegram_server() as url:
        adapters = {NO_OP_BYTES: NoOpAdapter(), TELEGRAM_BYTES: Telegram(TOKEN, api_url=url, rate_limit=False)}
        return {
            metric: asyncio.run(_measure_growth(adapter, count, directory / adapter.type)) / count
            for metric, adapter in adapters.items()
        }


async def _measure_growth(adapter: Adapter, count: int, directory: Path) -> int:
    """Return the bytes that `count` sends add to an empty ledger."""
    directory.mkdir()
    async with create_messages(directory, NoOpAdapter()):
        empty_size = _read_size(directory / "ledger.db")
    await time_sends(messages := create_messages(directory, adapter), count, CHATS)
    # A search first applies the log to the deferred projections.
    if not await messages.state.list(text="waiting"):
        raise RuntimeError("the text index has no message with the word 'waiting'")
    return _read_size(directory / "ledger.db") - empty_size


def _read_size(path: Path) -> int:
    """Include the free pages, and those that are still in the write-ahead log."""
    with closing(sqlite3.connect(path)) as connection:
        return int(
            connection.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0]
        )


SCENARIO = Scenario(
    "bytes",
    f"the SQLite file for each sent message of {MESSAGE_BYTES} bytes",
    [Implementation(SUBJECT_NAME, measure_stored_bytes, 10_000)],
    [UpperBound(NO_OP_BYTES, limit=1200), UpperBound(TELEGRAM_BYTES, limit=1200)],
    runs=1,
)
