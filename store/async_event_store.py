"""The event store for coroutines, with group commit.

One writer thread commits all changesets that were queued during its previous commit. There is no timer, so a single
message waits for one fsync, and a thousand concurrent ones share it. Each commit is published to listeners and
subscriptions. Other processes' commits are found by polling the log's head, or sooner by a notification.

The reader threads serve only the short reads that deliveries wait for. Administrative queries, which can scan the
history, have their own threads. So do an application's bounded lookups, and work that needs no database.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from sqlalchemy import select

from ..domain.errors import NotFound, NotRunning, StoreError, WriteUncertain
from ..domain.event import Aggregate, Event
from ..domain.event_registry import Unreadable
from ..domain.tombstone import Tombstone
from . import recorder, schema, stream_reader
from .append import AppendResult, VersionConflict, find_changed_streams
from .changeset import Changeset, Commit, commit_with_retry
from .database import CommitUncertain
from .event_store import EventStore
from .segments import encode_changeset
from .sql import CompiledStatement, SqlSession
from .subscriptions import Subscription, SubscriptionRegistry

MAX_GROUP_CHANGESETS = 2000
MAX_GROUP_BYTES = 8 << 20
POLL_SECONDS = 0.2
BUSY_POLL_SECONDS = 0.01
"""The interval for `BUSY_POLL_COUNT` polls after another process has written."""
BUSY_POLL_COUNT = 200
ADMIN_THREAD_COUNT = 4
LOOKUP_THREAD_COUNT = 3
COMPUTE_THREAD_COUNT = 4

type _Write = tuple[Changeset[Any], asyncio.Future[None] | _Batch]
type _Group = list[_Write]

_HEAD_AND_OUTBOX = CompiledStatement(select(schema.head_position, schema.has_staged_rows))


class _Batch:
    """Collects the results of the changesets of one `append_many` call."""

    def __init__(self, size: int) -> None:
        self.errors: list[tuple[str, Exception]] = []
        """Each error with the stream of its changeset."""
        self.is_complete = asyncio.Event()
        self._remaining_count = size

    def add_result(self, stream: str, error: Exception | None) -> None:
        if error is not None:
            self.errors.append((stream, error))
        self._remaining_count -= 1
        if not self._remaining_count:
            self.is_complete.set()


class AsyncEventStore:
    def __init__(self, sync_store: EventStore) -> None:
        self.sync_store = sync_store
        self.runtime = sync_store.runtime
        self.listeners: list[Callable[[Commit], None]] = []
        """Called with each local commit, and with the new head after an external one."""
        self._loop = asyncio.get_running_loop()
        self._writer = sync_store.runtime.create_executor(1)
        self._readers = sync_store.runtime.create_executor(2)
        self._admin_threads = sync_store.runtime.create_executor(ADMIN_THREAD_COUNT)
        self._lookup_threads = sync_store.runtime.create_executor(LOOKUP_THREAD_COUNT)
        self._compute_threads = sync_store.runtime.create_executor(COMPUTE_THREAD_COUNT)
        self._pending_writes: deque[_Write] = deque()
        self._is_committing = self._is_closed = False
        self._subscriptions = SubscriptionRegistry()
        self._head = 0
        self._has_external_commits = False
        self._notified = asyncio.Event()

    def is_on_this_loop(self) -> bool:
        return asyncio.get_running_loop() is self._loop

    async def watch_external_commits(self) -> None:
        """Notify listeners and subscriptions of other processes' commits, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._poll())
            if self.sync_store.database.backend.supports_notify:
                tasks.create_task(self._listen())

    async def close(self) -> None:
        while self._is_committing:
            await self._loop.run_in_executor(self._writer, int)
        if self._is_closed:
            return
        self._is_closed = True
        self._subscriptions.end_all()
        self._compute_threads.shutdown(wait=False)
        try:
            # A read continues after its caller is cancelled, and must not use the files once `close` returns.
            await self._loop.run_in_executor(self._writer, self._join_database_threads)
        finally:
            self._writer.shutdown(wait=False)

    def _join_database_threads(self) -> None:
        self._readers.shutdown()
        self._lookup_threads.shutdown()
        self._admin_threads.shutdown()

    def append(self, changeset: Changeset[Any]) -> asyncio.Future[None]:
        """Return a future that is done once `changeset` is durable. Cancelling it does not prevent the write.

        The future fails with `InvalidMessage` if an event cannot be encoded.
        """
        self._schedule_commit()
        future = self._loop.create_future()
        self._pending_writes.append((changeset, future))
        return future

    async def append_many(self, changesets: Sequence[Changeset[Any]]) -> set[str]:
        """Append `changesets` in order, and return the streams that had a version conflict. Raises any other error.

        They may take several commits. After a failed commit, none of the later changesets is written.
        """
        if not changesets:
            return set()
        self._schedule_commit()
        batch = _Batch(len(changesets))
        self._pending_writes.extend((changeset, batch) for changeset in changesets)
        await batch.is_complete.wait()
        for _, error in batch.errors:
            if not isinstance(error, VersionConflict):
                raise error
        return {stream for stream, _ in batch.errors}

    async def append_or_reload[A: Aggregate](self, changeset: Changeset[A]) -> A:
        """Return the stream's state after `changeset`, or its latest state after a version conflict."""
        try:
            await self.append(changeset)
        except VersionConflict:
            return await self.reload(changeset.after)
        return changeset.after

    async def update_with_retry[A: Aggregate](self, state: A, decide: Callable[[A], Iterable[Event]]) -> A:
        """Append the events that `decide` returns. After a version conflict, call it again with the latest state."""
        return await commit_with_retry(state, lambda latest: Changeset(latest, decide(latest)), self.append_or_reload)

    async def write[T](self, work: Callable[[SqlSession], T]) -> T:
        """Run `work` in its own write transaction, outside group commit."""
        return await self._loop.run_in_executor(self._writer, self.sync_store.write, work)

    def _schedule_commit(self) -> None:
        if self._is_closed:
            raise NotRunning("the engine has stopped")
        if not self._is_committing:
            self._is_committing = True
            self._loop.call_soon(self._submit_group)

    def _submit_group(self) -> None:
        group: _Group = []
        blob_digests: set[str] = set()
        size = 0
        # Encoding in one loop keeps the CPU's caches warm, which saves 6% per send compared with encoding in `append`.
        while self._pending_writes and len(group) < MAX_GROUP_CHANGESETS and size <= MAX_GROUP_BYTES:
            changeset, _ = write = self._pending_writes.popleft()
            try:
                changeset.encoded_events = encode_changeset(changeset)
            except Exception as error:
                _report_result(write, error)
                continue
            group.append(write)
            if changeset.blobs and not blob_digests.issuperset(changeset.blobs):
                blob_digests.update(changeset.blobs)
                size += MAX_GROUP_BYTES // 8
            for segment in changeset.encoded_events:
                size += len(segment.state)
        self._is_committing = bool(group)
        if group:
            self._writer.submit(self._commit_group, group)

    def _commit_group(self, group: _Group) -> None:
        result: AppendResult | Exception
        try:
            result = self.sync_store.append([changeset for changeset, _ in group])
        except Exception as error:
            result = error
        self._loop.call_soon_threadsafe(self._on_group_done, group, result)

    def _on_group_done(self, group: _Group, result: AppendResult | Exception) -> None:
        # The rest of a batch fails with its commit. Otherwise a retry would record the failed part after the rest.
        while isinstance(result, Exception) and self._pending_writes and self._pending_writes[0][1] is group[-1][1]:
            group.append(self._pending_writes.popleft())
        self._submit_group()
        for index, write in enumerate(group):
            _report_result(write, result if isinstance(result, Exception) else result.rejections.get(index))
        if isinstance(result, AppendResult):
            self._publish_commit(result.commit)

    def _publish_commit(self, commit: Commit) -> None:
        self._has_external_commits |= commit.base > self._head
        self._head = max(self._head, commit.head)
        for changeset in commit.changesets:
            self._subscriptions.notify(changeset.after)
        for listener in self.listeners:
            listener(commit)

    async def run_with_open_store[T](self, work: Callable[[], T]) -> T:
        """Open the store and run the blocking `work`, in a reader thread."""
        return await self.run_in_reader(partial(self._open_and_run, work))

    async def run_in_reader[T](self, work: Callable[[], T]) -> T:
        return await self._loop.run_in_executor(self._readers, work)

    async def run_admin_work[T](self, work: Callable[[], T], *, opens_store: bool = True) -> T:
        """Run `work`, a query or a maintenance operation of any duration, without occupying a reader thread."""
        function = partial(self._open_and_run, work) if opens_store else work
        return await self._loop.run_in_executor(self._admin_threads, function)

    async def run_lookup[T](self, work: Callable[[], T]) -> T:
        """Run `work`, a read whose cost does not grow with the history, without waiting for administrative work."""
        return await self._loop.run_in_executor(self._lookup_threads, partial(self._open_and_run, work))

    async def run_in_thread[T](self, work: Callable[[], T]) -> T:
        """Run `work`, which must not use the database. `close` does not wait for it."""
        return await self._loop.run_in_executor(self._compute_threads, work)

    async def read[T](self, work: Callable[[SqlSession], T]) -> T:
        return await self.run_with_open_store(partial(self.sync_store.database.read, work))

    async def load(self, streams: Sequence[str]) -> dict[str, Aggregate]:
        return await self.read(lambda session: stream_reader.load_states(session, streams))

    async def get[A: Aggregate](self, stream: str, state_type: type[A]) -> A:
        state = (await self.load([stream])).get(stream)
        if isinstance(state, Unreadable | Tombstone):
            raise state.create_error()
        if not isinstance(state, state_type):
            raise NotFound(f"no {state_type.__name__.lower()} message has the id {stream!r}")
        return state

    async def reload[A: Aggregate](self, state: A) -> A:
        return await self.get(state.id, type(state))

    def wait[A: Aggregate](
        self, subscription: Subscription[A], timeout: float | None = None
    ) -> Coroutine[None, None, A]:
        return self._subscriptions.wait(subscription, timeout)

    def _open_and_run[T](self, work: Callable[[], T]) -> T:
        self.sync_store.open()
        return work()

    async def _poll(self) -> None:
        busy_polls = 0
        while True:
            await self._wait_for_next_poll(is_busy=busy_polls > 0)
            try:
                busy_polls = BUSY_POLL_COUNT if await self._poll_external_commits() else max(0, busy_polls - 1)
            except StoreError:
                self._has_external_commits, busy_polls = True, 0

    async def _wait_for_next_poll(self, *, is_busy: bool) -> None:
        if not self.sync_store.database.backend.supports_notify:
            await self.runtime.wait_for_next_poll(BUSY_POLL_SECONDS if is_busy else POLL_SECONDS)
            return
        if is_busy:
            # Coalesces the notifications of consecutive commits.
            await asyncio.sleep(BUSY_POLL_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await self._notified.wait()
        self._notified.clear()

    async def _listen(self) -> None:
        # The notification channel depends on the schema, which is known only once the database is open.
        while True:
            with suppress(StoreError):
                await self.run_with_open_store(self.sync_store.open)
                await self.sync_store.database.backend.listen(self._notified.set)
            await asyncio.sleep(POLL_SECONDS)

    def _read_head(self) -> int:
        [(head, has_staged_rows)] = self.sync_store.database.read(lambda session: session.run(_HEAD_AND_OUTBOX))
        if not has_staged_rows:
            return int(head)
        self.sync_store.drain_outbox()
        return self.sync_store.database.read(recorder.get_head_position)

    async def _poll_external_commits(self) -> bool:
        # Runs in the writer thread, so a head beyond the last local commit proves an external commit.
        head = await self._loop.run_in_executor(self._writer, self._open_and_run, self._read_head)
        if head > self._head:
            self._publish_commit(Commit(head, head, ()))
        has_external_commits, self._has_external_commits = self._has_external_commits, False
        if expected := self._subscriptions.list_streams_to_check(include_checked=has_external_commits):
            states = await self.read(
                lambda session: stream_reader.load_states(session, list(find_changed_streams(session, expected)))
            )
            for state in states.values():
                self._subscriptions.notify(state)
        return has_external_commits


def _report_result(write: _Write, error: Exception | None) -> None:
    changeset, waiter = write
    if isinstance(error, CommitUncertain):
        error = WriteUncertain(changeset.after.id, str(error))
    if isinstance(waiter, _Batch):
        waiter.add_result(changeset.after.id, error)
    elif waiter.done():
        return
    elif error is None:
        waiter.set_result(None)
    else:
        waiter.set_exception(error)
