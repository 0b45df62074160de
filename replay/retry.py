"""Retries whose state is in memory. A message's own retries are events: see `domain.outbound.retry_policy`."""

import asyncio
from collections.abc import Awaitable, Callable

from ..domain.errors import StoreUnavailable, WriteUncertain
from ..domain.options import ChannelOptions
from ..store.runtime import Runtime
from .redacted_logging import get_message_logger

STORE_RETRY_SECONDS = 0.5
MAX_RETRY_SECONDS = 15.0


class RetryTimer:
    """Exponential backoff with jitter, by a channel's options."""

    def __init__(self, options: ChannelOptions, runtime: Runtime) -> None:
        self.failure_count = 0
        self._options = options
        self._runtime = runtime

    async def sleep(self, min_seconds: float | None = None, max_seconds: float = MAX_RETRY_SECONDS) -> None:
        """Count one failure and wait. `min_seconds` is the wait that the platform asked for, if any."""
        delay = min(self._options.compute_backoff(self.failure_count, self._runtime.jitter()), max_seconds)
        self.failure_count += 1
        await asyncio.sleep(max(delay, min_seconds or 0.0))


async def retry_write[*Arguments, T](
    stream: str, write: Callable[[*Arguments], Awaitable[T]], *arguments: *Arguments
) -> T:
    """Retry an append without limit, for a fact that only this process knows.

    If an earlier try was committed, the next one meets a version conflict, which `write` resolves by reloading.
    """
    while True:
        try:
            return await write(*arguments)
        except (StoreUnavailable, WriteUncertain) as error:
            get_message_logger(stream).error("%s: cannot be recorded yet: %s", stream, error)
            await asyncio.sleep(STORE_RETRY_SECONDS)
