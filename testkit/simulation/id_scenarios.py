"""The workload of an `IdPlatform`, and scripted scenarios. Every sixteenth seed starts with one, in rotation."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from random import Random
from typing import NamedTuple

from ...adapters.support.id_search import LOOKAHEAD_ID_COUNT
from ...messages import Messages
from .id_platform import IdPlatform
from .outbound_workload import SEND_TIMEOUT_SECONDS, create_text
from .worker_pool import WorkerPool

CHAT = "zed"
KEY = "b0"
STATUS_TEXT = "working"
SEED_INTERVAL = 16
TIMEOUT_SECONDS = 15.0


async def _send(platform: IdPlatform, messages: Messages) -> None:
    await messages.enqueue(f"{platform.name}:{CHAT}", create_text(KEY, 1))


async def _send_after_gap(platform: IdPlatform, messages: Messages) -> None:
    """The first check cannot reach the message's id."""
    platform.skip_ids(CHAT, 2 * LOOKAHEAD_ID_COUNT)
    await _send(platform, messages)


async def _send_after_gap_and_to_other_chat(platform: IdPlatform, messages: Messages) -> None:
    """The ledger records a higher id within the late-arrival window."""
    await _send_after_gap(platform, messages)
    await asyncio.sleep(0.8)
    await messages.enqueue(f"{platform.name}:other", create_text(f"{KEY}x", 1))


async def _send_to_unprobeable_chat(platform: IdPlatform, messages: Messages) -> None:
    platform.unprobeable_chats.add(CHAT)
    await _send(platform, messages)


async def _send_after_other_program(platform: IdPlatform, messages: Messages) -> None:
    platform.post_as_other_program(CHAT)
    await _send(platform, messages)


async def _end_after_preview(ending: str, platform: IdPlatform, messages: Messages) -> None:
    async with messages.send_context(f"{platform.name}:{CHAT}", create_text(KEY, 1)) as context:
        await context.preview_update(STATUS_TEXT)
        await asyncio.sleep(0.5)
        match ending:
            case "sent":
                await context.send()
            case "failed":
                await context.fail("failed by the script")
            case "cancelled":
                await context.cancel()


async def _repeat_text_of_held_message(platform: IdPlatform, messages: Messages) -> None:
    """The first message is posted and held, and the request of the second is lost."""
    platform.first_faults["probe_id"] = "unrecognised"
    await messages.send(f"{platform.name}:{CHAT}", STATUS_TEXT)
    platform.first_faults["send"] = "lost_request"
    await messages.enqueue(f"{platform.name}:{CHAT}", STATUS_TEXT)


class IdScenario(NamedTuple):
    job: Callable[[IdPlatform, Messages], Awaitable[None]]
    send_fault: str = "lost_response"
    """The fault of the first send."""
    placeholder_fault: str = "ok"


SCENARIOS = {
    "gap": IdScenario(_send_after_gap),
    "gap and later message": IdScenario(_send_after_gap_and_to_other_chat),
    "equal texts": IdScenario(_repeat_text_of_held_message),
    "unprobeable chat": IdScenario(_send_to_unprobeable_chat),
    "other program": IdScenario(_send_after_other_program, "lost_request"),
    "lost placeholder": IdScenario(_send, placeholder_fault="lost_response"),
    "lost request": IdScenario(_send, "lost_request"),
    **{
        f"{status} after a lost preview": IdScenario(partial(_end_after_preview, status))
        for status in ("sent", "failed", "cancelled")
    },
}


def select_scenario(seed: int) -> IdScenario | None:
    rotation, remainder = divmod(seed, SEED_INTERVAL)
    return list(SCENARIOS.values())[rotation % len(SCENARIOS)] if remainder == 1 else None


def get_scenario_seed(name: str) -> int:
    return list(SCENARIOS).index(name) * SEED_INTERVAL + 1


def run_scenario(scenario: IdScenario, platform: IdPlatform, pool: WorkerPool) -> None:
    env = platform.env
    platform.first_faults = {"send": scenario.send_fault, "post_placeholder": scenario.placeholder_fault}
    task = env.external.create_task(pool.run(partial(scenario.job, platform)))
    states = env.log.outbound.values()
    env.scheduler.run(TIMEOUT_SECONDS, lambda: task.done() and all(state.job.state == "done" for state in states))
    platform.first_faults = {}


async def send_equal_texts(platform: IdPlatform, pool: WorkerPool, rng: Random) -> None:
    """Send messages and previews that a search cannot tell apart by their text, all to one chat."""
    to = f"{platform.name}:{rng.choice(platform.chats)}"

    async def send(key: str, has_preview: bool, messages: Messages) -> None:
        text = create_text(key, 1) if has_preview else STATUS_TEXT
        async with messages.send_context(to, text, key=key) as context:
            if has_preview:
                await context.preview_update(STATUS_TEXT)
                await asyncio.sleep(0.3)
            await context.send(timeout=SEND_TIMEOUT_SECONDS)

    async def run_job(key: str, has_preview: bool, delay: float) -> None:
        await asyncio.sleep(delay)
        await pool.run(partial(send, key, has_preview))

    keys = [f"c{index}{platform.name}" for index in range(rng.randint(2, 4))]
    await asyncio.gather(*(run_job(key, rng.random() < 0.5, rng.uniform(0, 2)) for key in keys))
