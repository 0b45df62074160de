import asyncio
import time

import pytest

from sendledger.store.runtime import Runtime

pytestmark = pytest.mark.usefixtures("idle_clock")


async def test_blocked_loop_and_thread_do_not_expire_a_timeout():
    async with asyncio.timeout(0.005):
        time.sleep(0.02)
        await asyncio.to_thread(time.sleep, 0.02)
        await asyncio.sleep(0.001)


async def test_every_clock_advances_by_the_idle_time_only():
    def read_clocks():
        return time.time(), time.monotonic(), Runtime().read_monotonic()

    before = read_clocks()
    time.sleep(0.02)
    await asyncio.sleep(0.01)
    elapsed = [end - start for start, end in zip(before, read_clocks(), strict=True)]
    assert elapsed == pytest.approx([0.01] * 3, abs=1e-3)


def test_clock_advances_in_a_loop_that_starts_later():
    assert asyncio.run(asyncio.sleep(0.001, "elapsed")) == "elapsed"
