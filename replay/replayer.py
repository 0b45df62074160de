"""One worker: its channels, and the leased services that it runs for them.

A first send and a recovery both replay a message's stream and continue from its state, hence the name.

`Replayer`'s public methods are the interface that `messages/` uses. Its components are private.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from msgspec.structs import replace

from ..adapters import Adapter, WebhookRequest, WebhookResponse
from ..domain.content import Body
from ..domain.errors import InvalidConfig, InvalidInput, InvalidMessage
from ..domain.event import Aggregate, Event
from ..domain.inbound.incoming import Incoming
from ..domain.inbound.state import Inbound
from ..domain.outbound.result import SendResult, build_send_result, is_finished, is_posted_or_finished
from ..domain.outbound.state import Outbound, get_send_queue
from ..domain.value import Json
from ..projections import job_queue
from ..store import outbox
from ..store.async_event_store import AsyncEventStore
from ..store.changeset import Changeset
from ..store.sql import SqlSession
from .channel.runtime import ChannelRuntime
from .channel.state_loader import ChannelStateLoader
from .channel_pool import ChannelPool
from .channel_worker import ChannelWorker
from .cluster.hook_routing import list_unavailable_hooks
from .cluster.lease_manager import LeasedService, LeaseManager
from .deferred_projections import catch_up_while_idle
from .delivery_store import InMemoryDeliveryStore
from .executor import OutboundExecutor
from .hooks import IN_POST_SEND_HOOK, Hooks
from .inbound.channel import InboundChannel
from .inbound.endpoints import Endpoints
from .inbound.manual_dispatch import ManualDispatch
from .inbound.service import InboundConfig, InboundService
from .live.pagination import PreviewPaginator
from .live.previewer import Previewer
from .live.text_buffer import TextBuffer
from .queue.job_context import JobContext
from .queue.reservations import Reservations
from .shutdown import Phase, Shutdown
from .tasks import TaskSupervisor
from .worker_journal import WorkerJournal

IDLE_CHECK_SECONDS = 0.02
MAX_CHECKS_PER_IDLE_QUERY = 25
"""While a call or a handler is in flight, `until_idle` skips its query, whose answer is nearly always the same."""


class Replayer:
    def __init__(
        self,
        store: AsyncEventStore,
        adapters: dict[str, Adapter],
        hooks: Hooks,
        config: InboundConfig,
        lease_seconds: float,
        other_services: Iterable[LeasedService],
    ) -> None:
        self._store = store
        self._now = store.runtime.now
        self.worker_id = f"{store.runtime.random_bits(48):012x}"
        self.shutdown = Shutdown()
        self._journal = WorkerJournal(store, self.worker_id)
        self._reservations = Reservations(store, self.worker_id)
        self._endpoints = Endpoints(store, lambda name: self._workers.get(name))
        self._inbound = InboundService(store, config, self._endpoints, self.worker_id)
        state_loader = ChannelStateLoader(store)

        def create_worker(name: str, adapter: Adapter) -> ChannelWorker:
            channel = ChannelRuntime(name, adapter, store, state_loader)
            return ChannelWorker(channel, store, hooks, self._inbound, self.shutdown, self.worker_id, self._journal)

        def create_lease_manager(services: list[LeasedService]) -> LeaseManager:
            return LeaseManager(store, self.worker_id, [*services, *other_services], hooks, lease_seconds)

        self._pool = ChannelPool(store, adapters, create_worker, create_lease_manager, self._inbound, self.shutdown)
        self._workers: Mapping[str, ChannelWorker] = self._pool.workers
        self._lease_manager = self._pool.lease_manager
        self._tasks = TaskSupervisor()

    async def start(self) -> None:
        self._tasks.keep_running("commit watcher", self._store.watch_external_commits)
        await self._pool.start()
        self._tasks.keep_running("call journal cleanup", self._journal.run_cleanup)
        if self._store.runtime.catches_up_eagerly:
            self._tasks.keep_running("deferred projections", partial(catch_up_while_idle, self._store))

    async def stop(self) -> None:
        self._journal.begin_shutdown()
        try:
            await self._pool.drain()
        finally:
            self._reservations.stop()
            self._tasks.cancel()
            self._journal.close()
            async with self.shutdown.limit(Phase.ADAPTERS):
                await self._pool.close()
                await self._journal.remove_obsolete_records()

    async def update_channels(self, changes: Mapping[str, Adapter | None]) -> dict[str, InvalidConfig]:
        """See `ChannelPool.update`."""
        return await self._pool.update(changes)

    def is_channel_busy(self, name: str) -> bool:
        return (worker := self._workers.get(name)) is not None and worker.is_busy

    def hand_over_handlers(self) -> None:
        """Record that the running handlers did not fail. For another thread, while the event loop is blocked."""
        for worker in list(self._workers.values()):
            if worker.inbound is not None:
                worker.inbound.handler_runner.supervisor.hand_over_running()

    async def until_idle(self) -> None:
        """Return once no job is runnable, apart from those that need other credentials or unavailable hooks."""
        while await self._store.read(partial(self._has_work, list(self._workers.values()))):
            for _ in range(MAX_CHECKS_PER_IDLE_QUERY):
                await asyncio.sleep(IDLE_CHECK_SECONDS)
                if not any(worker.is_busy for worker in self._workers.values()):
                    break

    def reserve(self, id: str) -> AbstractContextManager[None]:
        """Wrap the write that reserves the message `id` for this worker. See `queue.reservations`."""
        return self._reservations.reserve(id)

    def release_on_error(self, id: str, is_owned: Callable[[Any], bool] = bool) -> AbstractContextManager[None]:
        """Wrap a write to a reserved message. If the write fails, the reservation is released in the background."""
        return self._reservations.release_on_error(id, is_owned)

    async def update[A: Aggregate](self, state: A, decide: Callable[[A, float], Iterable[Event]]) -> A:
        """Append the events of `decide(state, now)`, deciding again after a version conflict."""
        return await self._store.update_with_retry(state, lambda latest: decide(latest, self._now()))

    def try_fast_path(self, changeset: Changeset[Outbound]) -> asyncio.Future[bool] | None:
        """Start to record and send a new message, unless it has to wait. The future tells whether it was recorded."""
        worker = self._workers.get(changeset.after.intent.channel)
        return None if worker is None else worker.fast_path.try_start(changeset)

    async def send_directly(self, state: Outbound, blobs_by_digest: Mapping[str, bytes]) -> Outbound:
        """Deliver a message by the same decisions, with nothing recorded."""
        worker, store = self._get_worker(state), InMemoryDeliveryStore(blobs_by_digest)
        executor = OutboundExecutor(worker.channel, store, worker.hook_runner, self.worker_id, self._journal)
        while state.job.state != "done":
            state = await executor.run(state, JobContext())
        return state

    async def render(self, state: Outbound) -> Outbound:
        """Record the batch of a reserved message, unless it requires hooks that this process lacks."""
        worker = self._get_worker(state)
        has_hooks = worker.hook_runner.satisfies(state.intent.required_hooks)
        while has_hooks and state.status == "pending" and not state.is_rendered:
            event = await worker.executor.planner.plan(state)
            state = await self._store.append_or_reload(Changeset(state, [event]))
        return state

    def start_previewer(self, state: Outbound, buffer: TextBuffer, *, plain: bool) -> Previewer:
        worker = self._get_worker(state)
        channel, hooks = worker.channel, worker.hook_runner

        async def apply_hooks(text: str) -> str:
            """A hook that filters what is sent must see what is previewed too."""
            body = await hooks.apply_before_send_hooks(replace(state.message, body=Body(text, plain)))
            return "" if body is None else body.text

        rewrite = apply_hooks if hooks.has_hooks("before_send") else None
        paginator = PreviewPaginator(
            buffer, channel.adapter.preview_renderer, rewrite, channel.options.silent_marker, plain=plain
        )
        return Previewer(state, buffer, paginator, channel, worker.executor, self._store)

    async def wait_for_result(
        self, state: Outbound, timeout: float, until: Callable[[Outbound], bool] = is_finished
    ) -> SendResult:
        """Wait up to `timeout` seconds until `until` holds for the message, whichever worker sends it.

        The removal of its channel ends the wait, and a replacement does not.
        """
        if (name := state.intent.channel) not in self._workers and name in self._pool.removed_names:
            return build_send_result(state)
        worker = self._get_worker(state)
        channel = worker.channel
        if IN_POST_SEND_HOOK.get():
            until = is_posted_or_finished
        is_due_later = state.job.is_scheduled and (state.intent.send_at or 0) > self._now() + timeout
        if not (until(state) or is_due_later or channel.recorded_blocking_failure):
            deadline = self._store.runtime.read_monotonic() + timeout
            subscription = await channel.wait_for_result(state, until, timeout)
            state = subscription.state
            if subscription.erased is not None:
                state = subscription.erased.as_cancelled_state(state)
            elif self._workers.get(name) is not worker:
                return await self.wait_for_result(state, max(0, deadline - self._store.runtime.read_monotonic()), until)
        result = build_send_result(state)
        if result.status == "queued" and (failure := channel.recorded_blocking_failure):
            return replace(result, failure=failure)
        return result

    def get_inbound_channel(self, name: str) -> InboundChannel:
        if (worker := self._workers.get(name)) is None or worker.inbound is None:
            names = sorted(name for name, worker in self._workers.items() if worker.inbound)
            raise InvalidMessage(f"channel must be one that can receive, {names}, got {name!r}")
        return worker.inbound

    async def ingest(self, channel: str, payload: Json | Incoming) -> list[Inbound]:
        ingress = self.get_inbound_channel(channel).ingress
        return (await ingress.ingest(await ingress.translate(payload)))[0]

    async def try_show_toast(self, click: Inbound, text: str) -> bool:
        return await self.get_inbound_channel(click.envelope.channel).ingress.clicks.try_show_toast(click.id, text)

    async def open_dispatch(self, channel: str, payload: Json | Incoming) -> ManualDispatch:
        inbound = self.get_inbound_channel(channel)
        ingress = inbound.ingress
        if len(events := await ingress.translate(payload)) != 1:
            raise InvalidMessage(f"a receive context takes one event, and this payload contains {len(events)}")
        return ManualDispatch(ingress.ingestor, inbound.handler_runner, await ingress.get_account(), events[0])

    async def serve_webhook(
        self, channel: str, request: WebhookRequest, read_body: Callable[[], Awaitable[bytes]]
    ) -> WebhookResponse:
        return await self._endpoints.serve_webhook(channel, request, read_body)

    async def serve_media(self, channel: str, signed_token: str, name: str) -> WebhookResponse:
        return await self._endpoints.serve_media(channel, signed_token, name)

    @property
    def webhook_port(self) -> int | None:
        return None if self._inbound.server is None else self._inbound.server.port

    def _get_worker(self, state: Outbound) -> ChannelWorker:
        if (worker := self._workers.get(state.intent.channel)) is None:
            raise InvalidInput(f"{state.id} needs the channel {state.intent.channel!r}, which is not configured")
        return worker

    def _has_work(self, workers: Collection[ChannelWorker], session: SqlSession) -> bool:
        now = self._now()

        def has_outbound_work(channel: str) -> bool:
            if not job_queue.has_work(session, get_send_queue(channel), now):
                return False
            unavailable = list_unavailable_hooks(session, channel, self._lease_manager.list_workers(session))
            return not unavailable or job_queue.has_work(session, get_send_queue(channel), now, unavailable)

        channels = [worker.name for worker in workers if not worker.channel.breaker.blocking_failure]
        # In separate snapshots, a job could finish in one queue after adding a job to a queue that was filtered out.
        with session.backend.read_snapshot(session):
            due_queues = {queue for queue, due_at in job_queue.read_due_times(session).items() if due_at <= now}
            receive_queues = due_queues.intersection(worker.inbound.queue for worker in workers if worker.inbound)
            return (
                outbox.has_messages(session)
                or any(job_queue.has_work(session, queue, now) for queue in receive_queues)
                or any(has_outbound_work(channel) for channel in channels if get_send_queue(channel) in due_queues)
            )
