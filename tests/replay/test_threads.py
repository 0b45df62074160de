"""Rendering and administrative work leave the reader threads to deliveries."""

import asyncio
import threading

from sendledger.adapters.qa import QA
from sendledger.replay.outbound.batch_planner import MAX_INLINE_LENGTH
from tests.support.wait import wait_until

BLOCKED_COUNT = 3


class Blocker:
    def __init__(self):
        self.threads, self.proceed = set(), threading.Event()

    def block(self, *_):
        self.threads.add(threading.current_thread())
        self.proceed.wait(20)


async def edit_while_blocked(messages, blocker):
    try:
        await wait_until(lambda: len(blocker.threads) == BLOCKED_COUNT, 10)
        assert (await messages.edit("build", "Built")).status == "sent"
    finally:
        blocker.proceed.set()


async def test_edit_is_sent_while_large_texts_are_rendered(start):
    blocker = Blocker()

    class SlowRenderer(QA):
        def render(self, message_id, body):
            if len(body.text) > MAX_INLINE_LENGTH:
                blocker.block()
            return super().render(message_id, body)

    messages = await start(SlowRenderer())
    await messages.send("qa:ann", "Building", key="build")
    for index in range(BLOCKED_COUNT):
        await messages.enqueue(f"qa:user{index}", "x" * (MAX_INLINE_LENGTH + 1))
    await edit_while_blocked(messages, blocker)


async def test_edit_is_sent_during_maintenance(start):
    messages, blocker = await start(QA()), Blocker()
    await messages.send("qa:ann", "Building", key="build")
    verifications = [messages.state.verify(blocker.block) for _ in range(BLOCKED_COUNT)]
    await asyncio.gather(edit_while_blocked(messages, blocker), *verifications)
