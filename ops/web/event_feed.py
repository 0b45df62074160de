"""Serves the message events to any number of readers. Those at the end of the log share one poll.

No page is retained, so a reader that falls behind continues from the database, and never sees an erased message.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from ...domain.errors import StoreError
from ...domain.public_positions import check_position
from ...messages.admin.health import log_unexpected_error
from ...messages.admin.message_events import EventPage

PAGE_SIZE = 200
POLL_SECONDS = 0.05
RETRY_SECONDS = 1.0

type Channels = frozenset[str] | None


class EventFeed:
    def __init__(self, read_page: Callable[[int, int, Channels], Awaitable[EventPage]]) -> None:
        self._read_page = read_page
        self._read_lock = asyncio.Lock()
        """Readers that are behind share one database thread, in order of arrival."""
        self._poll_task: asyncio.Task[None] | None = None
        self._polled_position = 0
        self._subscriber_count = 0
        self._next_page: asyncio.Future[EventPage] = asyncio.get_running_loop().create_future()

    async def read_page(self, after: int, limit: int, channels: Channels) -> EventPage:
        """Return up to `limit` events of `channels`. The page is empty only at the end of the log."""
        while True:
            page = await self._read_behind(after, limit, channels)
            if page.events or page.next == page.head:
                return page
            after = page.next

    @contextmanager
    def subscribe(self, head: int) -> Iterator[None]:
        """Keep the poll running. `head` is the log's last position, from which the first subscriber starts it."""
        if self._poll_task is None:
            self._polled_position, self._poll_task = head, asyncio.create_task(self._poll())
        self._subscriber_count += 1
        try:
            yield
        finally:
            self._subscriber_count -= 1
            if not self._subscriber_count and self._poll_task is not None:
                self._poll_task.cancel()
                self._poll_task = None

    async def wait_for_page(self, after: int, channels: Channels, timeout: float) -> EventPage:
        """Return a subscriber's next page, which can be empty. Waits up to `timeout` seconds for the log to grow."""
        if after < self._polled_position:
            return await self._read_behind(after, PAGE_SIZE, channels)
        done, _ = await asyncio.wait([self._next_page], timeout=timeout)
        if not done:
            return EventPage([], after, after)
        page = done.pop().result()
        check_position(page.next, page.head)
        events = [
            event for event in page.events if event.position > after and (channels is None or event.channel in channels)
        ]
        return EventPage(events, max(after, page.next), page.head)

    async def _read_behind(self, after: int, limit: int, channels: Channels) -> EventPage:
        async with self._read_lock:
            page = await self._read_page(after, limit, channels)
        check_position(after, page.head)
        return page

    async def _poll(self) -> None:
        while True:
            try:
                page = await self._read_page(self._polled_position, PAGE_SIZE, None)
            except Exception as error:
                if not isinstance(error, StoreError):
                    log_unexpected_error("the poll for events", error)
                await asyncio.sleep(RETRY_SECONDS)
                continue
            # The head moves backwards after a failover to a replica that lacks the last commits.
            if (position := min(page.next, page.head)) != self._polled_position:
                self._next_page.set_result(page)
                self._polled_position, self._next_page = position, asyncio.get_running_loop().create_future()
            if page.next >= page.head:
                await asyncio.sleep(POLL_SECONDS)
