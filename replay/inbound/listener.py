"""Polls or streams a channel's events under a lease, and stores the cursor to resume from.

The stored cursor never passes an unacked event, so the platform redelivers such an event after a crash. Each cursor
from the adapter becomes a pending checkpoint with the unacked events before it. Checkpoints are committed in order,
each once its events are acked.
"""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from ...adapters import Incoming, PlatformError, refused
from ...domain.channel import CursorMoved
from ...domain.errors import MessageErased, StoreError
from ...domain.inbound.state import Inbound
from ...domain.value import Value
from ...store.append import LeaseLost
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Lease
from ...store.subscriptions import Subscription
from ..cluster.lease_manager import LeasedService
from ..redacted_logging import format_error, format_redacted_traceback, log, redact, truncate_for_storage
from ..retry import RetryTimer
from ..tasks import TaskSupervisor
from .ingress import ChannelIngress

CLOSE_TIMEOUT_SECONDS = 2.0
"""How long a cancelled listener gets to close its connection before its lease is released."""
STALLED_POLL_SECONDS = 0.5
"""The delay between polls while the cursor waits for an ack, since each returns the same events immediately."""
DETAIL_OMITTED = "the detail is in the worker's log"
"""Replaces error text that may quote a message or a chat id. A lease is rewritten from memory, also after `erase`."""


class ListenerHealth(Value, frozen=True, omit_defaults=False):
    """The time of a listener's last successful poll, and its last error."""

    last_good_at: float | None = None
    problem: str | None = None


class _PendingCheckpoint(NamedTuple):
    delivered_at: float
    """The cursor's age is measured from this time, not from its last ack."""
    event_ids: set[str]
    """The events before the cursor that were unacked when they were delivered."""


def get_listener_lease(channel: str) -> str:
    return f"listen:{channel}"


def decode_listener_health(lease_state: str | None) -> ListenerHealth | None:
    return msgspec.json.decode(lease_state, type=ListenerHealth) if lease_state else None


class Listener(LeasedService):
    """Implements the adapter's `Inbox` protocol."""

    shutdown_order = 0

    def __init__(self, ingress: ChannelIngress, store: AsyncEventStore) -> None:
        name = get_listener_lease(ingress.channel.name)
        super().__init__(name, [name])
        self._ingress = ingress
        self._channel = ingress.channel
        self._store = store
        self._runtime = store.runtime
        self._health = ListenerHealth()
        self._reported_problems: dict[str, str] = {}
        """The problems of the running `listen` call, by source."""
        self._retry_timer = RetryTimer(self._channel.options, self._runtime)
        self._lease: Lease | None = None
        self._cursor: CursorMoved | None = None
        self._checkpoints: dict[str, _PendingCheckpoint] = {}
        """Keyed by cursor, oldest first."""
        self._ids_without_cursor: set[str] = set()
        """Unacked events after the last checkpoint."""
        self._ack_waiters: dict[str, asyncio.Task[None]] = {}
        """One for each unacked event, by its id."""
        self._tasks = TaskSupervisor()
        self._checkpoint_task: asyncio.Task[None] | None = None
        self._commit_lock = asyncio.Lock()

    async def on_acquire(self, leases: Sequence[Lease], lease_states: Sequence[str]) -> None:
        self._health = decode_listener_health(next(iter(lease_states), None)) or ListenerHealth()
        self._cursor = (await self._channel.load_state()).cursor
        self._lease, self._checkpoints, self._ids_without_cursor, self._ack_waiters = leases[0], {}, set(), {}
        self._tasks.keep_running(self.name, self._listen_forever)

    async def on_release(self, lease_names: Collection[str]) -> None:
        await self._tasks.stop(CLOSE_TIMEOUT_SECONDS)

    def export_state(self) -> str:
        reported = truncate_for_storage("; ".join(self._reported_problems.values()))
        return msgspec.json.encode(replace(self._health, problem=reported or self._health.problem)).decode()

    def report_problem(self, source: str, problem: str | None) -> None:
        if problem is None:
            self._reported_problems.pop(source, None)
            return
        if source not in self._reported_problems:
            log.warning("%s: %s", self._channel.name, redact(problem))
        self._reported_problems[source] = redact(problem)

    def cursor(self, max_age: float = float("inf")) -> str | None:
        # Discard an expired cursor, so that it is recorded with a new time if the platform returns it again.
        if self._cursor is not None and abs(self._runtime.now() - self._cursor.at) > max_age:
            self._cursor = None
        return None if self._cursor is None else self._cursor.cursor

    async def deliver(self, events: Sequence[Incoming], cursor: str | None = None) -> None:
        now = self._runtime.now()
        states, has_new_events = await self._ingress.ingest(events)
        unacked_by_key = {_get_event_key(state.envelope.incoming): state for state in states if not state.acked}
        for incoming in events:
            if state := unacked_by_key.get(_get_event_key(incoming)):
                self._ids_without_cursor.add(state.id)
                if state.id not in self._ack_waiters:
                    self._ack_waiters[state.id] = self._tasks.spawn(f"{state.id} ack", self._track_ack(state))
            self._add_checkpoint(incoming.cursor, now)
        self._add_checkpoint(cursor, now)
        async with self._commit_lock:
            if self._checkpoint_task is None or self._checkpoint_task.done():
                await self._commit_checkpoints()
                self._checkpoint_task = None
                if self._checkpoints:
                    self._checkpoint_task = self._tasks.spawn(f"{self.name} checkpoint", self._commit_after_acks())
        self._health, self._retry_timer.failure_count = ListenerHealth(now), 0
        if (events or cursor) and not has_new_events and self._checkpoint_task is not None:
            await asyncio.wait([self._checkpoint_task], timeout=STALLED_POLL_SECONDS)

    async def wait_for_ack(self, event: Incoming) -> bool:
        id = self._ingress.ingestor.derive_event_id(await self._ingress.get_account(), event)
        try:
            return await self._ingress.wait_for_ack(await self._store.get(id, Inbound))
        except MessageErased:
            return True

    async def _track_ack(self, state: Inbound) -> None:
        """Wait until the event is acked or erased. Subscribing any later could miss the commit, and need a poll."""
        await self._store.wait(Subscription(state, lambda latest: latest.acked))
        del self._ack_waiters[state.id]
        self._ids_without_cursor.discard(state.id)

    def _list_ack_waiters(self, cursor: str) -> list[asyncio.Task[None]]:
        return [self._ack_waiters[id] for id in self._checkpoints[cursor].event_ids if id in self._ack_waiters]

    def _add_checkpoint(self, cursor: str | None, now: float) -> None:
        if cursor is not None:
            event_ids = self._checkpoints[cursor].event_ids if cursor in self._checkpoints else set()
            event_ids |= self._ids_without_cursor
            self._checkpoints[cursor], self._ids_without_cursor = _PendingCheckpoint(now, event_ids), set()

    async def _commit_checkpoints(self) -> None:
        """Store the last cursor that precedes every unacked event."""
        acked_cursors = list(takewhile(lambda cursor: not self._list_ack_waiters(cursor), self._checkpoints))
        if acked_cursors and acked_cursors[-1] != self.cursor():
            cursor = acked_cursors[-1]
            event = CursorMoved(self._checkpoints[cursor].delivered_at, await self._ingress.get_account(), cursor)
            try:
                await self._channel.record(event, self._lease)
            except LeaseLost:
                # `on_release` follows. Its cancellation makes the adapter drop its outdated cursor.
                await asyncio.Event().wait()
            self._cursor = event
        for cursor in acked_cursors:
            del self._checkpoints[cursor]

    async def _commit_after_acks(self) -> None:
        # If the database fails, the next delivery starts this again.
        with suppress(StoreError):
            while self._checkpoints:
                if waiters := self._list_ack_waiters(next(iter(self._checkpoints))):
                    await asyncio.wait(waiters)
                await self._commit_checkpoints()

    async def _get_account(self) -> str:
        """Without a timeout, an adapter that hangs here would be reported as a healthy listener."""
        timeout = self._channel.options.timeout
        try:
            async with asyncio.timeout(timeout):
                return await self._ingress.get_account()
        except TimeoutError:
            raise refused("transient", f"no response to the account lookup in {timeout:g} s") from None

    async def _listen_forever(self) -> None:
        while True:
            retry_after = 0.0
            try:
                account = await self._get_account()
                if self._cursor is not None and self._cursor.account != account:
                    self._cursor = None
                await self._ingress.receiver.listen(self)
                log_text = stored_text = "the platform closed the connection"
            except PlatformError as error:
                log_text = redact(str(error.failure))
                is_account_error = error.failure.kind in ("auth", "conflict")
                stored_text = log_text if is_account_error else f"{error.failure.kind}: {DETAIL_OMITTED}"
                retry_after = error.failure.retry_after or 0.0
            except StoreError as error:
                log_text = stored_text = format_error(error)
            except Exception as error:
                log_text = format_redacted_traceback(error)
                stored_text = f"{type(error).__name__}: {DETAIL_OMITTED}"
            finally:
                self._reported_problems.clear()
            log.warning("%s: not receiving: %s", self._channel.name, log_text)
            self._health = ListenerHealth(self._health.last_good_at, truncate_for_storage(stored_text))
            await self._retry_timer.sleep(retry_after)


def _get_event_key(incoming: Incoming) -> tuple[str, str]:
    """Return the event's unique key. Its id is unique only within its chat."""
    return incoming.target.id, incoming.event_id
