"""Follows the log for all of a worker's queues, so that a commit costs nothing for the queues that it does not change.

The jobs of a local commit go to the subscribers of their queue. A gap in the log is another process's commit. A worker
with few queues reports it to every subscriber. One with many is *selective*: it finds the changed queues with one
query, and tracks which queues have work, so that only those need leases and a dispatcher.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import inf
from typing import NamedTuple

from ...domain.errors import StoreError
from ...domain.job import JobAggregate
from ...projections import job_queue
from ...projections.job_queue import JobRow
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Commit
from ..retry import STORE_RETRY_SECONDS

LOOKAHEAD_SECONDS = 2.0
"""A scheduled job makes its queue active this long before it is due, so that the claim does not delay it."""
MAX_GAP_EVENTS = 10_000
"""After a longer gap, every queue that has a job counts as changed, which is cheaper than reading the events."""


class QueueCommit(NamedTuple):
    """The jobs that a commit added to one queue. With none, it reports that the queue may have changed up to `head`."""

    base: int
    """No earlier commit added a job to the queue after this log position."""
    head: int
    jobs: Sequence[tuple[JobRow, JobAggregate]]


type Subscriber = Callable[[QueueCommit], None]


class QueueMonitor:
    def __init__(self, store: AsyncEventStore, on_activity: Callable[[str], None]) -> None:
        """`on_activity` is called with the name of a queue that has become active."""
        self.is_selective = False
        self._store = store
        self._on_activity = on_activity
        self._subscribers: dict[str, list[Subscriber]] = {}
        self._last_changes: dict[str, int] = {}
        """For each queue with a subscriber, the log position of the last commit that was reported to it."""
        self._head = self._refreshed_head = 0
        self._gap: tuple[int, int] | None = None
        """The log positions between which the changed queues are not known yet."""
        self._has_gap = asyncio.Event()
        self._due_times: dict[str, float] = {}
        """For each queue with jobs, the time from which it has work. Finished jobs count until the next `refresh`."""
        self._due_times_since_refresh: dict[str, float] = {}
        store.listeners.append(self._on_commit)

    def subscribe(self, queue: str, subscriber: Subscriber) -> None:
        self._subscribers.setdefault(queue, []).append(subscriber)
        self._last_changes.setdefault(queue, self._head)

    def unsubscribe(self, queue: str, subscriber: Subscriber) -> None:
        self._subscribers[queue].remove(subscriber)
        if not self._subscribers[queue]:
            del self._subscribers[queue], self._last_changes[queue]

    def list_active_queues(self) -> list[str]:
        """Return the queues that have a job which is ready, reserved or nearly due."""
        horizon = self._store.runtime.now() + LOOKAHEAD_SECONDS
        return [queue for queue, due_at in self._due_times.items() if due_at <= horizon]

    @property
    def has_commits_since_refresh(self) -> bool:
        return self._head > self._refreshed_head

    async def refresh(self) -> None:
        """Read which queues have work, with one query."""
        head, self._due_times_since_refresh = self._head, {}
        due_times = await self._store.read(job_queue.read_due_times)
        for queue, due_at in self._due_times_since_refresh.items():
            due_times[queue] = min(due_at, due_times.get(queue, inf))
        self._due_times, self._refreshed_head = due_times, head

    async def resolve_gaps(self) -> None:
        """Report other processes' commits to the queues that they changed, until cancelled."""
        while True:
            while self._gap is None:
                self._has_gap.clear()
                await self._has_gap.wait()
            start, end = self._gap
            read_changes = partial(job_queue.read_due_times_of_new_jobs, after=start, last=end)
            try:
                due_times = await self._store.read(
                    job_queue.read_due_times if end - start > MAX_GAP_EVENTS else read_changes
                )
            except StoreError:
                # The lease manager logs the outage.
                await asyncio.sleep(STORE_RETRY_SECONDS)
                continue
            self._gap = (end, self._gap[1]) if self._gap[1] > end else None
            self._report_change(due_times, end)
            for queue, due_at in due_times.items():
                self._record_due_time(queue, due_at)

    def _on_commit(self, commit: Commit) -> None:
        if commit.base > self._head:
            if self.is_selective:
                self._gap = (self._head if self._gap is None else self._gap[0], commit.base)
                self._has_gap.set()
            else:
                self._report_change(self._subscribers, commit.base)
        self._head = max(self._head, commit.head)
        jobs_by_queue: dict[str, list[tuple[JobRow, JobAggregate]]] = {}
        for changeset in commit.changesets:
            if row := job_queue.build_job_row(changeset):
                jobs_by_queue.setdefault(row.queue, []).append((row, changeset.after))
        for queue, jobs in jobs_by_queue.items():
            if queue in self._subscribers:
                base = max(self._last_changes[queue], 0 if self._gap is None else self._gap[1])
                self._publish(queue, QueueCommit(base, commit.head, jobs))
            if self.is_selective:
                self._record_due_time(queue, min(job_queue.get_due_time(row) for row, _ in jobs))

    def _report_change(self, queues: Iterable[str], position: int) -> None:
        for queue in queues:
            if queue in self._subscribers:
                self._publish(queue, QueueCommit(position, position, ()))

    def _publish(self, queue: str, commit: QueueCommit) -> None:
        self._last_changes[queue] = max(self._last_changes[queue], commit.head)
        for subscriber in self._subscribers[queue]:
            subscriber(commit)

    def _record_due_time(self, queue: str, due_at: float) -> None:
        self._due_times_since_refresh[queue] = min(due_at, self._due_times_since_refresh.get(queue, inf))
        if due_at < self._due_times.get(queue, inf):
            self._due_times[queue] = due_at
            if due_at <= self._store.runtime.now() + LOOKAHEAD_SECONDS:
                self._on_activity(queue)
