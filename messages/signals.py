"""Runs an engine until a signal stops it, and reloads on SIGHUP.

`exit_watchdog` only observes a signal that has a handler.
"""

import asyncio
import gc
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager

from ..domain.errors import InvalidConfig
from ..replay.redacted_logging import log
from ..replay.tasks import TaskSupervisor

DEFAULT_GC_THRESHOLD = 2000
WORKER_GC_THRESHOLD = 10_000
"""Above the number of containers that one group commit's messages allocate, and free again without a collection."""


async def wait_for_first[T](*awaitables: Awaitable[T]) -> T:
    """Return or raise as the first of `awaitables` to finish does, and cancel the others."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


@asynccontextmanager
async def reload_on_sighup(
    reload: Callable[[], Awaitable[None]] | None, *, replaceable_handler: object = signal.SIG_DFL
) -> AsyncIterator[None]:
    """Call `reload` after each SIGHUP, one call at a time.

    Does nothing if the program has a handler of its own, other than `replaceable_handler`.
    """
    disposition = signal.getsignal(signal.SIGHUP)
    if reload is None or disposition not in (signal.SIG_DFL, signal.SIG_IGN, replaceable_handler):
        yield
        return
    loop, is_requested, tasks = asyncio.get_running_loop(), asyncio.Event(), TaskSupervisor()

    async def serve_requests() -> None:
        while await is_requested.wait():
            is_requested.clear()
            try:
                await reload()
            except InvalidConfig as error:
                log.error("the reload failed, so the running configuration stays: %s", error)

    loop.add_signal_handler(signal.SIGHUP, is_requested.set)
    tasks.keep_running("configuration reload", serve_requests)
    try:
        yield
    finally:
        loop.remove_signal_handler(signal.SIGHUP)
        signal.signal(signal.SIGHUP, disposition)
        await tasks.stop()


async def run_until_signal[T](
    engine: AbstractAsyncContextManager[object], work: Callable[[], Awaitable[T]]
) -> T | None:
    """Return the result of `work`, or None after a graceful shutdown on a signal. A second signal exits at once."""
    loop = asyncio.get_running_loop()
    signalled = loop.create_future()
    signals = [signal.SIGINT, signal.SIGTERM]
    # Under nohup, or with a handler such as that of `reload_on_sighup`, SIGHUP keeps its disposition.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signals.append(signal.SIGHUP)

    def remove_handlers() -> None:
        for signal_number in signals:
            loop.remove_signal_handler(signal_number)

    def on_signal() -> None:
        remove_handlers()
        if not signalled.done():  # Two signals can be dispatched in one iteration of the event loop.
            signalled.set_result(None)

    for signal_number in signals:
        loop.add_signal_handler(signal_number, on_signal)
    try:
        async with engine:
            with _tune_garbage_collector():
                # Shielded, because a signal can also arrive during the shutdown.
                return await wait_for_first(work(), asyncio.shield(signalled))
    finally:
        remove_handlers()


@contextmanager
def _tune_garbage_collector() -> Iterator[None]:
    """Make collections rarer and shorter during the block. The program's own threshold and freeze are kept."""
    if has_no_frozen_objects := not gc.get_freeze_count():
        # Objects created during startup live as long as the process, so full collections can skip them.
        gc.freeze()
    if has_default_threshold := gc.get_threshold()[0] == DEFAULT_GC_THRESHOLD:
        gc.set_threshold(WORKER_GC_THRESHOLD)
    try:
        yield
    finally:
        if has_no_frozen_objects:
            gc.unfreeze()
        if has_default_threshold and gc.get_threshold()[0] == WORKER_GC_THRESHOLD:
            gc.set_threshold(DEFAULT_GC_THRESHOLD)
