import asyncio
import gc
import signal
from contextlib import nullcontext

import pytest

from sendledger.messages.signals import WORKER_GC_THRESHOLD, run_until_signal


@pytest.fixture(autouse=True)
def restore_gc_threshold():
    thresholds = gc.get_threshold()
    yield
    gc.set_threshold(*thresholds)


async def get_gc_threshold():
    return gc.get_threshold()[0]


async def test_default_gc_threshold_is_raised_only_during_the_run():
    thresholds = gc.get_threshold()
    assert await run_until_signal(nullcontext(), get_gc_threshold) == WORKER_GC_THRESHOLD
    assert gc.get_threshold() == thresholds


@pytest.mark.parametrize("is_frozen_by_program", [False, True])
async def test_startup_objects_are_frozen_during_the_run_and_program_freeze_is_kept(is_frozen_by_program):
    async def is_frozen():
        return not any(item is startup_object for item in gc.get_objects())

    startup_object = []
    if is_frozen_by_program:
        gc.freeze()
    else:
        gc.unfreeze()
    assert await run_until_signal(nullcontext(), is_frozen)
    assert await is_frozen() == is_frozen_by_program


@pytest.mark.parametrize("threshold", [0, 700, WORKER_GC_THRESHOLD, 50_000])
async def test_gc_threshold_set_before_the_run_is_kept(threshold):
    gc.set_threshold(threshold)
    assert await run_until_signal(nullcontext(), get_gc_threshold) == threshold
    assert await get_gc_threshold() == threshold


async def test_gc_threshold_set_during_the_run_is_kept():
    async def set_gc_threshold():
        gc.set_threshold(700)

    await run_until_signal(nullcontext(), set_gc_threshold)
    assert await get_gc_threshold() == 700


async def test_simultaneous_signals_stop_the_run_without_an_error():
    async def raise_signals():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)
        await asyncio.Event().wait()

    loop_errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: loop_errors.append(context))
    assert (await run_until_signal(nullcontext(), raise_signals), loop_errors) == (None, [])
