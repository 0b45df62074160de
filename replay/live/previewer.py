"""Keeps a live message's previews up to date with its text buffer, at the platform's rate.

It runs in the producer's process, in a task of its own, so that writing text never waits for the platform.
"""

import asyncio

from msgspec.structs import replace

from ...adapters.support.previews import PLACEHOLDER
from ...domain.actions import PREVIEW, CallPlatform
from ...domain.errors import MessageErased, NotRunning, StoreError
from ...domain.failure import Failure
from ...domain.live.decider import PreviewUpdate, create_preview_call, get_live
from ...domain.outbound.state import Outbound
from ...projections.job_queue import list_first_partition_jobs
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Changeset
from ..channel.runtime import ChannelRuntime
from ..executor import OutboundExecutor
from ..hooks import HookFailed
from ..queue.job_context import JobContext
from .pagination import PreviewPaginator
from .preview_planner import PreviewPlanner
from .text_buffer import TextBuffer

FIRST_PREVIEW_DELAY_SECONDS = 0.25
"""An answer that is complete sooner is sent as one message."""
LAST_CALL_TIMEOUT_SECONDS = 2.0
"""How long a final waits for a preview call in flight, before that call's outcome counts as unknown."""
PERMIT_TIMEOUT_SECONDS = 60.0


class Previewer:
    def __init__(
        self,
        state: Outbound,
        buffer: TextBuffer,
        paginator: PreviewPaginator,
        channel: ChannelRuntime,
        executor: OutboundExecutor,
        store: AsyncEventStore,
    ) -> None:
        self.state = state
        self._buffer = buffer
        self._paginator = paginator
        self._adapter = channel.adapter
        self._executor = executor
        self._store = store
        self._planner = PreviewPlanner(channel.adapter, get_live(state))
        self._interval = channel.options.preview_interval or channel.adapter.preview_interval
        self._context = JobContext()
        self._update: PreviewUpdate | None = None
        self._planned_at = 0.0
        self._task = channel.tasks.spawn(f"{state.id} previews", self._run())

    async def stop(self) -> None:
        self._planner.stop()
        if self._context.is_uninterruptible:
            await asyncio.wait([self._task], timeout=LAST_CALL_TIMEOUT_SECONDS)
        else:
            self._task.cancel()

    async def _run(self) -> None:
        await self._buffer.changed.wait()
        delay = min(self._interval, FIRST_PREVIEW_DELAY_SECONDS)
        while self._planner.is_active(get_live(self.state)):
            await asyncio.sleep(delay)
            await self._buffer.changed.wait()
            try:
                delay = await self._update_preview()
            except StoreError:
                delay = self._interval
            except NotRunning, MessageErased, HookFailed:
                return

    async def _update_preview(self) -> float:
        """Make at most one call. Returns the seconds to wait before the next."""
        if (action := await self._plan_call(self.state)) is None:
            return self._interval / 4
        self.state, result = await self._executor.call_platform(
            Changeset(self.state), action, self._context, lambda state, _: self._plan_call(state)
        )
        if (update := self._update) is None:
            return self._interval / 4
        failure = result if isinstance(result, Failure) else None
        self._planner.record_result(get_live(self.state), update, failure)
        if failure is not None:
            return max(self._interval, failure.retry_after or 0.0)
        elapsed = self._store.runtime.read_monotonic() - self._planned_at
        return 0.0 if update.unit.text == PLACEHOLDER else self._interval - elapsed

    async def _plan_call(self, state: Outbound) -> CallPlatform | None:
        live, stream, self._update = get_live(state), self._planner.stream, None
        self._buffer.changed.clear()
        snapshot = await self._paginator.take_snapshot(
            with_text=live.mode != "progress",
            append_only=stream is not None and stream.append_only,
            has_native_progress=stream is not None and self._adapter.capabilities.progress,
        )
        if (update := self._planner.plan_update(live, snapshot)) is None:
            return None
        # Another update may be needed, whether this one succeeds or fails.
        self._buffer.changed.set()
        if not live.previews and await self._has_earlier_message(state):
            return None
        observation = self._executor.observe(state, self._context)
        self._update, self._planned_at = update, observation.now.monotonic_time
        action = create_preview_call(state, update, observation, self._executor.policy)
        return replace(action, priority=PREVIEW, permit_timeout=PERMIT_TIMEOUT_SECONDS)

    async def _has_earlier_message(self, state: Outbound) -> bool:
        """Messages that were accepted earlier must appear before the first preview."""
        placement = state.get_queue_placement()
        return bool(
            await self._store.read(
                lambda session: list_first_partition_jobs(session, placement.queue, placement.partition, 1)
            )
        )
