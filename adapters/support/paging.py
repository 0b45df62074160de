"""The hook through which a paginator repeats one request, so that it keeps its position after a 429."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from ..call import PlatformError

DEFAULT_DELAY_SECONDS = 1.0


class Retry(Protocol):
    """Returns the result of `request`, which it may call several times. `Backfill.retry_rate_limited` is one."""

    async def __call__[T](self, request: Callable[[], Awaitable[T]]) -> T: ...


async def call_once[T](request: Callable[[], Awaitable[T]]) -> T:
    return await request()


async def retry_rate_limited[T](request: Callable[[], Awaitable[T]], on_rate_limit: Callable[[], None]) -> T:
    """Return the result of `request`. After each 429, call `on_rate_limit` and wait for the requested delay."""
    while True:
        try:
            return await request()
        except PlatformError as error:
            if error.failure.kind != "rate_limit":
                raise
            delay = error.failure.retry_after
        on_rate_limit()
        await asyncio.sleep(DEFAULT_DELAY_SECONDS if delay is None else delay)
