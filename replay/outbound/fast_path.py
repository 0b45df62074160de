"""Lets a message that nothing delays share one commit between its intent and its first attempt.

That makes a send two commits instead of three. If its conversation has no partition and a permit is available, the
new message opens the partition, and the executor works on it before it is recorded. Another message of the
conversation may be committed just ahead of it, so the order is checked between the commit and the call. If the check
fails, the attempt is recorded as not made, and the dispatcher delivers the message in queue order.
"""

import asyncio
from collections.abc import Awaitable
from functools import partial

from ...domain.errors import SendledgerError
from ...domain.outbound.state import Outbound
from ...projections import job_queue
from ...store.append import LeaseLost, VersionConflict
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Changeset
from ..queue.order_check import is_first_in_partition
lazy from ..channel.runtime import ChannelRuntime
lazy from ..executor import OutboundExecutor
lazy from ..queue.consumer import QueueConsumer
lazy from ..queue.partitions import Partition


class FastPath:
    def __init__(
        self, channel: ChannelRuntime, executor: OutboundExecutor, consumer: QueueConsumer, store: AsyncEventStore
    ) -> None:
        self._channel = channel
        self._executor = executor
        self._consumer = consumer
        self._store = store

    def try_start(self, changeset: Changeset[Outbound]) -> asyncio.Future[bool] | None:
        """Start a task that records and sends the new message in `changeset`, and return its `is_recorded` future.

        Returns None, with `changeset` unchanged, unless this process could make the first call right now.
        """
        state, dispatcher = changeset.after, self._consumer.dispatcher
        if dispatcher is None or state.job.state != "ready" or state.restored is not None:
            return None
        if not (self._channel.has_permit_available(state.target) and self._executor.planner.is_inline(state)):
            return None
        shard = job_queue.compute_shard(state.intent.target)
        if (partition := dispatcher.try_open_partition(state.get_queue_placement().partition, shard)) is None:
            return None
        attempt = partition.eager_attempt = EagerAttempt(self._store, partition)
        changeset.lease = partition.lease
        dispatcher.partitions.start(partition, run_first=partial(self._send, changeset, attempt, partition))
        return attempt.is_recorded

    async def _send(self, changeset: Changeset[Outbound], attempt: EagerAttempt, partition: Partition) -> None:
        """Send the first unit. If any work remains, the partition then runs the executor's job loop for it."""
        try:
            latest = await self._executor.render_and_send(changeset, partition)
            partition.update_head(changeset.after, latest)
        except SendledgerError:
            # If the commit failed, the caller has the error. Otherwise the dispatcher delivers the message again.
            pass
        finally:
            partition.eager_attempt = None
            attempt.report(is_recorded=False)  # Has no effect if the commit has already reported.


class EagerAttempt:
    """Set on the partition, where the executor uses it for the first commit and for the order check."""

    __slots__ = ("_partition", "_store", "is_recorded")

    def __init__(self, store: AsyncEventStore, partition: Partition) -> None:
        self._store = store
        self._partition = partition
        self.is_recorded: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        """For the caller. False means that it has to record the intent in the ordinary way."""

    async def commit(self, changeset: Changeset[Outbound]) -> Outbound:
        """Append the changeset that creates the message's stream, and report the outcome to the caller."""
        if self.is_recorded.done():
            return await self._store.append_or_reload(changeset)
        try:
            await self._store.append(changeset)
        except Exception as error:
            if not isinstance(error, VersionConflict | LeaseLost) and not self.is_recorded.done():
                self.is_recorded.set_exception(error)
            raise
        self.report(is_recorded=True)
        return changeset.after

    def report(self, *, is_recorded: bool) -> None:
        if not self.is_recorded.done():
            self.is_recorded.set_result(is_recorded)

    def is_first_in_partition(self, state: Outbound) -> Awaitable[bool]:
        return is_first_in_partition(self._store, self._partition, state)
