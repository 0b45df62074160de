"""Concurrent turns that each make several steps. The steps' functions count their own calls."""

import asyncio
from functools import partial
from pathlib import Path
from time import perf_counter

from sendledger.adapters.qa import QA

from .. import sample_text
from ..baselines.workflows import measure_dbos_steps
from ..scenario import SUBJECT_NAME, Implementation, Metrics, Ratio, Scenario
from ..subject import create_messages
from ..workload import STEP_RATE, compute_rate

CONCURRENT_TURNS = 100
STEPS_PER_TURN = 10
DBOS_NAME = "DBOS"


def measure_steps(count: int, directory: Path) -> Metrics:
    channel, calls = QA(), []
    messages, texts = create_messages(directory, channel), sample_text.create_texts(STEPS_PER_TURN)
    turn_count, finished_ids, all_finished = count // STEPS_PER_TURN, [], asyncio.Event()

    async def call_tool(text: str) -> str:
        calls.append(text)
        return text

    @messages.on_message
    async def run_turn(inbound) -> None:
        for text in texts:
            await inbound.run_step("tool", call_tool, text, idempotent=True)
        finished_ids.append(inbound.id)
        if len(finished_ids) == turn_count:
            all_finished.set()

    async def run() -> Metrics:
        async with messages:
            started_at = perf_counter()
            for index in range(turn_count):
                channel.platform.say(f"user{index % CONCURRENT_TURNS}", "Start")
            await all_finished.wait()
            await messages.until_idle()
            return compute_rate(count, len(calls), perf_counter() - started_at, STEP_RATE)

    return asyncio.run(run())


SCENARIO = Scenario(
    "steps",
    f"{CONCURRENT_TURNS} concurrent turns of {STEPS_PER_TURN} steps",
    [
        Implementation(SUBJECT_NAME, measure_steps, 30_000),
        Implementation(
            DBOS_NAME, partial(measure_dbos_steps, turns=CONCURRENT_TURNS, steps_per_turn=STEPS_PER_TURN), 2000, "dbos"
        ),
    ],
    [Ratio([DBOS_NAME], at_least=10, metric=STEP_RATE)],
)
