"""Backfill: reading missed history concurrently with the live connection, for platforms that keep no backlog.

A receiver creates one `CursorBackfill` in its constructor, so that progress survives a reconnect:

    async def listen(self, inbox):
        async with self._backfill.run(inbox), connect(...) as socket:
            self._backfill.mark_connected()
            while True:
                await self._backfill.deliver(self.translate(await socket.receive()))

A receiver with its own cursor format uses `Backfill`, and keeps its cursor at or before `pending_since`.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress

from ...domain.errors import StoreError
from ...domain.inbound.incoming import Incoming
from ..call import PlatformError
from ..receiver import Inbox
from . import paging
from .message_metadata import CLOCK_SKEW_SECONDS

MAX_BACKFILL_SECONDS = 86400.0
MIN_CURSOR_STEP_SECONDS = 60.0
"""Each cursor update is stored as an event, so it advances at most this often."""
ORDERING_TIMEOUT_SECONDS = 1.0
ORDERING_PERIOD_SECONDS = 3.0
"""Live events wait for their chats only in the first `ORDERING_TIMEOUT_SECONDS` of a period, so waits do not add up."""
MIN_RETRY_SECONDS = 1.0
MAX_RETRY_SECONDS = 60.0

type ListChats = Callable[[float], Awaitable[Iterable[str]]]
"""Returns the `Target.id` of each chat that may have messages after a Unix time."""
type FetchMissed = Callable[[str, float], Awaitable[Sequence[Incoming]]]
"""Returns one chat's events after a Unix time, oldest first."""

log = logging.getLogger("sendledger")


class Backfill:
    """A queue of chats whose history is delivered in a background task, one chat at a time.

    An inaccessible chat is skipped. After any other `PlatformError` the chat is retried last, and health shows the
    delay. To keep their position after a 429, the callbacks pass each request to `retry_rate_limited`.
    """

    def __init__(self, platform: str, list_chats: ListChats, fetch_missed: FetchMissed) -> None:
        self._platform, self._list_chats, self._fetch_missed = platform, list_chats, fetch_missed
        self._reset()

    def _reset(self) -> None:
        self._gaps: list[float] = []
        """The start times of the gaps whose chats are not listed yet."""
        self._queue: dict[str, float] = {}
        """The start time by chat id. A chat stays here until its events are stored."""
        self._live_chat_ids: dict[str, None] = {}
        """The chats with live events, which are read first."""
        self._has_work = asyncio.Event()
        self._progress = asyncio.Condition()
        self._period_started_at = float("-inf")
        self._is_rate_limited = False

    @property
    def pending_since(self) -> float | None:
        """The Unix time from which events may be missing, or None if the backfill is complete."""
        return min((*self._gaps, *self._queue.values()), default=None)

    def add_gap(self, since: float) -> None:
        """Queue the history after `since`, once connected. Unfinished chats keep their position and start time."""
        self._gaps.append(since)
        self._has_work.set()

    @asynccontextmanager
    async def run(self, inbox: Inbox) -> AsyncIterator[None]:
        """Process the queue while the block runs. Cancellation clears it, because another process may listen next."""
        self._inbox = inbox
        try:
            async with asyncio.TaskGroup() as tasks:
                worker = tasks.create_task(self._process_forever())
                yield
                worker.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        except asyncio.CancelledError:
            self._reset()
            raise

    async def wait_for_chats(self, events: Sequence[Incoming]) -> None:
        """Call it before delivering live `events`. It backfills their chats next, so that messages stay in order.

        It returns after at most `ORDERING_TIMEOUT_SECONDS`, and at once during a rate limit. The live events
        then precede the missed ones.
        """
        chat_ids = [event.target.id for event in events if event.kind != "other" and not event.own]

        def is_backfilled() -> bool:
            return not any(self._gaps or chat_id in self._queue for chat_id in chat_ids)

        if is_backfilled():
            return
        self._live_chat_ids |= dict.fromkeys(chat_ids)
        if self._is_rate_limited:
            return
        now = asyncio.get_running_loop().time()
        if now - self._period_started_at >= ORDERING_PERIOD_SECONDS:
            self._period_started_at = now
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._period_started_at + ORDERING_TIMEOUT_SECONDS), self._progress:
                await self._progress.wait_for(is_backfilled)

    async def retry_rate_limited[T](self, request: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `request`, which is one page. After a 429, report the delay, wait, and repeat it."""

        def report_rate_limit() -> None:
            self._is_rate_limited = True
            self._report_delay("rate_limit")

        try:
            return await paging.retry_rate_limited(request, report_rate_limit)
        finally:
            self._is_rate_limited = False

    def _report_delay(self, cause: str) -> None:
        remaining = "the chats are not listed yet" if self._gaps else f"chats remaining: {len(self._queue)}"
        self._inbox.report_problem("backfill", f"the backfill of missed messages is delayed ({cause}); {remaining}")

    async def _process_forever(self) -> None:
        retry_seconds = MIN_RETRY_SECONDS
        while await self._has_work.wait():
            try:
                await (self._queue_chats() if self._gaps else self._deliver_next_chat())
                async with self._progress:
                    self._progress.notify_all()
                if not self._gaps and not self._queue:
                    self._has_work.clear()
                    self._live_chat_ids.clear()
                    self._inbox.report_problem("backfill", None)
                await self._store_progress()
                retry_seconds = MIN_RETRY_SECONDS
            except (PlatformError, StoreError) as error:
                failure = error.failure if isinstance(error, PlatformError) else None
                log.warning("the %s backfill failed and will be retried: %s", self._platform, failure or error)
                self._report_delay(failure.kind if failure else "database error")
                self._has_work.set()
                await asyncio.sleep((failure and failure.retry_after) or retry_seconds)
                retry_seconds = min(2 * retry_seconds, MAX_RETRY_SECONDS)

    async def _queue_chats(self) -> None:
        gap_count, since = len(self._gaps), min(self._gaps)
        for chat_id in await _skip_inaccessible(f"{self._platform}'s chats", self._list_chats(since)) or ():
            self._queue[chat_id] = min(since, self._queue.get(chat_id, since))
        del self._gaps[:gap_count]

    async def _deliver_next_chat(self) -> None:
        chat_id = next((id for ids in (self._live_chat_ids, self._queue) for id in ids if id in self._queue), None)
        if chat_id is None:
            return
        try:
            missed = self._fetch_missed(chat_id, self._queue[chat_id])
            if events := await _skip_inaccessible(f"the {self._platform} chat {chat_id}", missed):
                await self._inbox.deliver(events)
        except PlatformError:
            self._live_chat_ids.pop(chat_id, None)
            self._queue[chat_id] = self._queue.pop(chat_id)
            raise
        del self._queue[chat_id]

    async def _store_progress(self) -> None:
        """Called after each step. Override it to deliver a cursor as soon as `pending_since` changes."""


class CursorBackfill(Backfill):
    """A `Backfill` that keeps the cursor: the listener's first start, and the time up to which nothing is missing."""

    def _reset(self) -> None:
        super()._reset()
        self._live_until = 0.0
        """The Unix time at which the connection was last known to work."""

    @asynccontextmanager
    async def run(self, inbox: Inbox) -> AsyncIterator[None]:
        """Enter it before connecting: it stores the first cursor, so that a crash cannot skip messages."""
        if (cursor := inbox.cursor()) is None:
            now = time.time()
            await inbox.deliver([], cursor := f"{now}:{now}")
        self._first_started_at, self._received_until = map(float, cursor.split(":"))
        if self.pending_since is None:
            self._live_until = self._received_until
        async with super().run(inbox):
            yield

    def mark_connected(self) -> None:
        """Queue the time since the previous connection, with an overlap for clock skew."""
        now = time.time()
        self.add_gap(max(self._first_started_at, self._live_until - CLOCK_SKEW_SECONDS, now - MAX_BACKFILL_SECONDS))
        self._live_until = now

    async def deliver(self, events: Sequence[Incoming]) -> None:
        """Deliver live `events`, or none for a heartbeat. The cursor advances only as far as the backfill allows."""
        await self.wait_for_chats(events)
        now = time.time()
        await self._inbox.deliver(events, self._advance_cursor(now))
        self._live_until = now

    async def _store_progress(self) -> None:
        await self._inbox.deliver([], self._advance_cursor(self._live_until))

    def _advance_cursor(self, live_until: float) -> str | None:
        """Return the next cursor, or None if it is less than `MIN_CURSOR_STEP_SECONDS` after the previous one."""
        pending_since = self.pending_since
        received_until = live_until if pending_since is None else min(live_until, pending_since)
        if received_until - self._received_until < MIN_CURSOR_STEP_SECONDS:
            return None
        self._received_until = received_until
        return f"{self._first_started_at}:{received_until}"


async def read_if_allowed[T](description: str, read: Callable[[], Awaitable[list[T]]]) -> list[T]:
    """Return the result of `read`, which is repeated after a 429. If the chat is inaccessible, log it and return []."""
    return await _skip_inaccessible(description, paging.retry_rate_limited(read, lambda: None)) or []


async def _skip_inaccessible[T](description: str, request: Awaitable[T]) -> T | None:
    try:
        return await request
    except PlatformError as error:
        if error.failure.kind not in ("permission", "not_found"):
            raise
        log.warning("cannot backfill %s: %s", description, error.failure)
        return None
