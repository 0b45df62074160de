import asyncio
from contextvars import ContextVar

from sendledger.store.timeouts import TimeoutSet

current_key = ContextVar("current_key", default=None)


async def test_callback_does_not_see_the_context_variables_of_another_key():
    observed_key = asyncio.get_running_loop().create_future()
    timeouts = TimeoutSet(lambda _: observed_key.set_result(current_key.get()))
    for key in ("discarded", "expired"):
        current_key.set(key)
        timeouts.add(key, 0)
    timeouts.discard("discarded")
    assert await observed_key is None
