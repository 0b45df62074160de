"""`ReceiveContext`: an inbound event whose steps the caller runs explicitly."""

from collections.abc import Callable
from typing import Self

from ...domain.event import Event
from ...domain.inbound import commands
from ...domain.inbound.events import Dropped, Handled
from ...domain.inbound.incoming import Incoming
from ...domain.inbound.state import Inbound
from ...replay.inbound.ingestion import RoutingDecision
from ...replay.inbound.manual_dispatch import ManualDispatch
from ...replay.redacted_logging import sanitize_error_text
from ..construction import EngineCreated
from ..engine import Engine
from .handlers import HandlerTable, UserHandler

type Decide = Callable[[Inbound, float], list[Event]]


class ReceiveContext(EngineCreated):
    """Each step first runs the earlier steps that have not run, and raises `StoreError` if the database fails.

    The caller decides when the handler runs, and so is responsible for the conversation's order. Once the event is
    recorded, the registered handlers get whatever the block or a crash leaves unfinished.
    """

    id: str
    """The id that the event is recorded under."""
    event: Incoming
    """The parsed event."""

    def _initialize(self, engine: Engine, handlers: HandlerTable, dispatch: ManualDispatch) -> Self:
        self.id, self.event = dispatch.id, dispatch.event
        self._replayer, self._store = engine.running, engine.store
        self._handlers = handlers
        self._dispatch = dispatch
        self._state: Inbound | None = None
        self._is_new = self._needs_commit = False
        return self

    async def dedupe(self) -> bool:
        """Return False if the event was recorded before this context, and otherwise True."""
        return self._is_new or self.id not in await self._store.load([self.id])

    async def resolve(self) -> RoutingDecision:
        """Apply the filters and the route hook, and return the event's session or the reason to drop it."""
        return await self._dispatch.resolve()

    async def record(self) -> Inbound:
        """Record the event once and return its state. Raises `MessageErased` for a redelivery of an erased event."""
        if self._state is None:
            with self._replayer.release_on_error(self.id):
                state, self._is_new = await self._dispatch.record(self._replayer.worker_id)
            self._state = state or await self._store.get(self.id, Inbound)
        return self._state

    async def dispatch(self, handler: UserHandler | None = None) -> bool:
        """Run `handler`, or the registered one. Return False if it failed, or the event is a duplicate or dropped."""
        state = await self.record()
        if not (self._is_new and state.status == "received"):
            return False
        bound_handler = self._handlers.find(state) if handler is None else self._handlers.bind(handler)
        if (reason := await self._dispatch.get_drop_reason(state)) or bound_handler is None:
            await self._update(lambda latest, at: commands.finish(latest, Dropped(at, reason or "no_handler")))
            return False
        self._state, self._needs_commit = await self._dispatch.run_handler(state, bound_handler)
        return self._needs_commit

    async def commit(self) -> None:
        """Mark the event as handled, whether by `dispatch` or by the caller's own code."""
        await self._record_outcome(lambda state, at: commands.finish(state, Handled(at)))

    async def fail(self, error: object) -> None:
        """Record `error` as a failed attempt. The registered handlers make the next attempt."""
        detail = sanitize_error_text(error)
        await self._record_outcome(lambda state, _: [self._dispatch.create_failure_event(state, detail)])

    async def ack(self) -> None:
        """Allow the event to be acknowledged to the platform. A second call does nothing."""
        await self._update(commands.ack)

    async def nack(self, error: object) -> None:
        """Record `error` and ask the platform to redeliver the event. Does nothing after an ack."""
        await self._update(lambda state, at: commands.nack(state, at, sanitize_error_text(error)))

    async def release(self, error: BaseException | None = None) -> None:
        """End the context. Commits a successful dispatch, unless the block raised `error`."""
        if not self._is_new:
            return
        state = await self.record()
        has_failed = state.status == "received" and state.counted_failures > 0
        with self._replayer.release_on_error(self.id):
            if isinstance(error, Exception) and not has_failed:
                await self.fail(f"{type(error).__name__}: {error}")
            elif self._needs_commit:
                await self.commit()
            await self._update(commands.release)

    async def _record_outcome(self, decide: Decide) -> None:
        def decide_with_start(state: Inbound, at: float) -> list[Event]:
            if state.job.state != "reserved" or not self._is_new:
                return []
            if state.status != "received":
                return decide(state, at)
            started = commands.start_handler(state, at, self._replayer.worker_id)
            return [started, *decide(state.apply(started), at)]

        self._needs_commit = False
        await self._update(decide_with_start)

    async def _update(self, decide: Decide) -> None:
        self._state = await self._replayer.update(await self.record(), decide)
