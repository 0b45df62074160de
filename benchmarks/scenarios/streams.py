"""Many answers streamed at once, each at the token rate of a language model."""

import asyncio
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter, process_time

from sendledger import Messages

from .. import sample_text
from ..live_helpers import EditableAdapter, split_tokens
from ..scenario import SUBJECT_NAME, Implementation, Metrics, Scenario, UpperBound
from ..subject import CHANNEL, create_messages, require_all_sent

TOKENS_PER_SECOND = 30
MAX_SECONDS = 10
GAP, LAG = "preview gap p99, ms", "producer lag p99, ms"


def measure_streams(count: int, directory: Path) -> Metrics:
    adapter, lags = EditableAdapter(), []
    # A run that is only a check is short too.
    seconds = min(MAX_SECONDS, max(2, count // 25))
    answer = split_tokens("\n\n".join(sample_text.create_prose_texts(20)))[: seconds * TOKENS_PER_SECOND]

    async def produce(messages: Messages, chat: int) -> None:
        await asyncio.sleep(chat / count)
        async with messages.live(f"{CHANNEL}:{chat}") as live:
            started_at = perf_counter()
            for number, token in enumerate(answer):
                due = started_at + number / TOKENS_PER_SECOND
                await asyncio.sleep(due - perf_counter())
                await live.append(token)
                lags.append(perf_counter() - due)

    async def run() -> float:
        async with create_messages(directory, adapter) as messages:
            started_at, cpu_started_at = perf_counter(), process_time()
            await asyncio.gather(*(produce(messages, chat) for chat in range(count)))
            cpu_share = (process_time() - cpu_started_at) / (perf_counter() - started_at)
            await require_all_sent(messages, count)
        return cpu_share

    cpu_share = asyncio.run(run())
    adapter.require_shown("".join(answer), count)
    gaps = [later - earlier for times in adapter.previewed_at.values() for earlier, later in pairwise(times)]
    return {
        "preview gap, ms": median(gaps) * 1000,
        GAP: quantiles(gaps, n=100)[-1] * 1000,
        "producer lag, ms": median(lags) * 1000,
        LAG: quantiles(lags, n=100)[-1] * 1000,
        "CPU, % of a core": cpu_share * 100,
    }


SCENARIO = Scenario(
    "streams",
    f"{TOKENS_PER_SECOND} tokens a second each, one preview a second, a no-op adapter",
    [Implementation(SUBJECT_NAME, measure_streams, 500)],
    [UpperBound(GAP, limit=1250), UpperBound(LAG, limit=100)],
)
