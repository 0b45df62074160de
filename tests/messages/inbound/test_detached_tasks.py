"""The tasks in which a step continues after its handler is cancelled."""

import asyncio
from contextlib import closing

from sendledger.testkit import Sandbox


def test_task_that_is_cancelled_before_it_starts_creates_no_coroutine():
    """If the loop stops before the task's callbacks run, nothing can close a coroutine that was never awaited."""
    created_names = []

    async def handler(inbound):
        def create_work(name):
            created_names.append(name)
            return asyncio.sleep(0)

        inbound._context.start_detached(lambda: create_work("cancelled")).cancel()
        await inbound._context.run_detached(lambda: create_work("started"))

    with closing(Sandbox()) as sandbox:
        sandbox.start(lambda messages: messages.on_message(handler), raise_errors=True)
        sandbox.say("ada", "hello")
    assert created_names == ["started"]
