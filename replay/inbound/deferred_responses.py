"""Ends the loading state that a platform shows for a command, if the command's turn ends without a reply to replace it.

The watch is not recorded. After a restart, the commands that may still have a loading state are watched again.
"""

import asyncio
from collections.abc import Callable

from ...adapters import Receiver
from ...domain.event import Aggregate
from ...domain.failure import Failure
from ...domain.inbound.state import Inbound
from ...domain.inbound.transitions import RECEIVED, RUNNING
from ...domain.outbound.result import is_finished
from ...projections.message_index import load_caused_messages
from ...projections.search import Search, search
from ...store.async_event_store import AsyncEventStore
from ...store.subscriptions import Subscription
from ..channel.runtime import ChannelRuntime
from ..redacted_logging import get_message_logger
from ..retry import RetryTimer
from ..tasks import TaskSupervisor

MAX_RESUMED_EVENTS = 200
MAX_ATTEMPTS = 12
"""With the default options, the retries outlast the claim of a crashed process."""


class DeferredResponseWatcher:
    def __init__(self, channel: ChannelRuntime, receiver: Receiver, store: AsyncEventStore) -> None:
        self._channel, self._receiver, self._store = channel, receiver, store
        self._tasks = TaskSupervisor()
        self._needs_resume = receiver.max_deferral_seconds > 0

    def watch(self, state: Inbound) -> None:
        if self._receiver.is_deferred(state.envelope.incoming):
            self._tasks.spawn(f"{state.id} deferred response", self._end_after_turn(state))

    async def resume(self) -> None:
        """Watch the events that another process recorded. Only the first call has an effect."""
        if not self._needs_resume:
            return
        since = self._store.runtime.now() - self._receiver.max_deferral_seconds
        queries = [
            Search(channel=self._channel.name, relation=kind, since=since, newest_first=True, limit=MAX_RESUMED_EVENTS)
            for kind in ("command", "action")
        ]
        ids = await self._store.read(lambda session: [row.id for query in queries for row in search(session, query)])
        states = await self._store.load(ids)
        self._needs_resume = False
        for state in states.values():
            if isinstance(state, Inbound):
                self.watch(state)

    def stop(self) -> None:
        self._tasks.cancel()

    async def _end_after_turn(self, state: Inbound) -> None:
        deadline = state.accepted_at + self._receiver.max_deferral_seconds

        async def wait_until[A: Aggregate](current: A, condition: Callable[[A], bool]) -> None:
            if not condition(current):
                timeout = max(0.0, deadline - self._store.runtime.now())
                await self._store.wait(Subscription(current, condition), timeout)

        await wait_until(state, lambda latest: latest.status not in (RECEIVED, *RUNNING))
        # A reply that is still being sent may be about to replace the loading state.
        messages = await self._store.read(lambda session: load_caused_messages(session, state.id))
        replies = [reply for reply in messages if reply.intent.send_at is None and reply.intent.reaction is None]
        await asyncio.gather(*(wait_until(reply, is_finished) for reply in replies))
        await self._end_deferral(state)

    async def _end_deferral(self, state: Inbound) -> None:
        timer = RetryTimer(self._channel.options, self._store.runtime)
        while True:
            work = self._receiver.end_deferral(state.envelope.incoming, self._channel)
            result = await self._channel.call_with_timeout(work)
            if not isinstance(result, Failure):
                return
            if not result.is_retryable or timer.failure_count + 1 == MAX_ATTEMPTS:
                get_message_logger(state.id).warning("%s: cannot end its loading state: %s", state.id, result)
                return
            await timer.sleep(result.retry_after)
