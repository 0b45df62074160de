"""Lets an event that nothing delays share one commit with the start of its handler.

If its conversation has no partition and the decider would run its handler at once, the new event opens the partition
before it is recorded. Another event of the conversation may be committed just ahead of it, so the order is checked
between the commit and the handler. If the check fails, the start is retracted, and the dispatcher delivers the event in
queue order.
"""

import asyncio
from contextlib import suppress
from functools import partial

from ...domain.errors import MessageErased
from ...domain.event import Event
from ...domain.inbound import commands
from ...domain.inbound.state import Inbound
from ...projections import job_queue
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Changeset
from ..queue.consumer import QueueConsumer
from ..queue.order_check import is_first_in_partition
from ..queue.partitions import Partition
from ..retry import retry_write
from .handler_runner import HandlerRunner
from .handler_supervisor import Handler


class InboundFastPath:
    def __init__(self, runner: HandlerRunner, consumer: QueueConsumer, store: AsyncEventStore) -> None:
        self._runner = runner
        self._consumer = consumer
        self._store = store

    def try_append(self, changeset: Changeset[Inbound]) -> asyncio.Future[None] | None:
        """Append the new event in `changeset` with the start of its handler, and return the commit's future.

        Returns None, with `changeset` unchanged, unless this process could run the handler right now. The future can
        raise `LeaseLost`.
        """
        state, dispatcher = changeset.after, self._consumer.dispatcher
        if dispatcher is None or (handler := self._runner.find_immediate_handler(state)) is None:
            return None
        shard = job_queue.compute_shard(state.envelope.incoming.target)
        if (partition := dispatcher.try_open_partition(state.get_queue_placement().partition, shard)) is None:
            return None
        try:
            changeset.add(commands.start_handler(state, self._store.runtime.now(), self._runner.policy.worker_id))
            changeset.lease = partition.lease
            commit = self._store.append(changeset)
        except BaseException:
            dispatcher.partitions.start(partition)
            raise
        dispatcher.partitions.start(partition, partial(self._run_handler, changeset.after, commit, handler, partition))
        return asyncio.shield(commit)

    async def _run_handler(
        self, state: Inbound, commit: asyncio.Future[None], handler: Handler, partition: Partition
    ) -> None:
        with partition.defer_cancellation(), suppress(MessageErased):
            await asyncio.wait([commit])
            if commit.exception() is not None:
                return  # The caller of `try_append` has the error.
            if await is_first_in_partition(self._store, partition, state):
                latest = await self._runner.run_started_handler(state, handler, partition)
            else:
                latest = await retry_write(state.id, self._store.update_with_retry, state, self._retract_start)
            partition.update_head(state, latest)

    def _retract_start(self, state: Inbound) -> list[Event]:
        return commands.retract_first_start(state, self._store.runtime.now())
