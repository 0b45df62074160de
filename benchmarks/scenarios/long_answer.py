"""What a streamed answer costs at ten times the length, with a preview for every 200 bytes."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path
from time import process_time

from .. import sample_text
from ..live_helpers import EditableAdapter
from ..scenario import SUBJECT_NAME, Implementation, Metrics, Scenario, UpperBound
from ..subject import CHANNEL, create_messages

TIME, BYTES = "CPU time, % of the short answer's", "stored bytes, % of the short answer's"
SHORT_RUNS = 5


def compare_lengths(kilobytes: int, directory: Path) -> Metrics:
    paragraphs = sample_text.create_prose_texts(kilobytes * 1000 // sample_text.MESSAGE_BYTES)
    # The first run pays for imports and compiled statements. The median leaves it out.
    short_results = [
        _stream_answer(paragraphs[: len(paragraphs) // 10], directory / str(run)) for run in range(SHORT_RUNS)
    ]
    short_seconds, short_bytes = sorted(short_results)[SHORT_RUNS // 2]
    seconds, stored = _stream_answer(paragraphs, directory / "long")
    return {
        "CPU, ms": seconds * 1000,
        "stored, KB": stored / 1000,
        TIME: 100 * seconds / short_seconds,
        BYTES: 100 * stored / short_bytes,
    }


def _stream_answer(paragraphs: list[str], directory: Path) -> tuple[float, int]:
    """CPU seconds, and the bytes of its events."""
    directory.mkdir()
    adapter = EditableAdapter(preview_interval=1e-6)

    async def run() -> float:
        async with create_messages(directory, adapter) as messages:
            started_at = process_time()
            async with messages.live(f"{CHANNEL}:1") as live:
                for paragraph in paragraphs:
                    await live.append(paragraph + "\n\n")
                    await adapter.wait_for_text("1", paragraph)
            return process_time() - started_at

    seconds = asyncio.run(run())
    adapter.require_shown(" ".join(paragraphs), 1)
    with closing(sqlite3.connect(directory / "ledger.db")) as database:
        return seconds, database.execute("SELECT sum(length(CAST(state AS BLOB))) FROM sendledger_events").fetchone()[0]


SCENARIO = Scenario(
    "long-answer",
    "one answer of this many KB, against one a tenth as long",
    [Implementation(SUBJECT_NAME, compare_lengths, 200)],
    [UpperBound(TIME, limit=1200), UpperBound(BYTES, limit=1200)],
)
