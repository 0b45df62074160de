"""Performs the inbound decider's actions: reads its facts, and starts, resumes and ends handler attempts."""

import asyncio
import operator
from collections.abc import Awaitable
from typing import Protocol

from ...domain.actions import Action, EndTurn, Fact, MoveToDeadLetter, Observation, ResumeHandler, RunHandler
from ...domain.event import Event
from ...domain.inbound import commands, decider
from ...domain.inbound import events as e
from ...domain.inbound.state import Inbound
from ...domain.outbound.state import Outbound
from ...projections import message_index
from ...projections.search import Search, search
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Changeset
from ...store.subscriptions import Subscription
from ...store.timeouts import TimeoutSet
from ..channel.runtime import ChannelRuntime
from ..delivery_store import DurableDeliveryStore
from ..executor import JobExecutor
from ..hooks import HookRunner
from ..queue.job_context import JobContext
from ..redacted_logging import get_message_logger
from ..shutdown import Shutdown
from . import answers, debounce, echo_detection
from .handler_context import HandlerContext, Timers
from .handler_supervisor import Handler, HandlerSupervisor, log_abandoned_steps
from .rerun_lock import RerunLock, get_rerun_group

MAX_AWAITED_WINDOWS = 3
"""How many late-arrival windows a rerun waits for the replies of the run that crashed."""


class Handlers(Protocol):
    """The user's handlers, passed in by the layer above."""

    def find(self, state: Inbound) -> Handler | None: ...

    async def send_failure_notice(self, state: Inbound) -> None:
        """Enqueue the failure notice. A second call adds none."""

    async def remove_buttons(self, state: Inbound) -> None:
        """Enqueue the edits that remove the buttons of the event's questions. A second call adds none."""


def log_dead_letter(state: Inbound) -> None:
    advice = f"`sendledger retry {state.id}` runs it again"
    if state.held_step is not None:
        advice = f"check its effect, then run `sendledger resolve {state.id} --completed` or `--rerun`"
    get_message_logger(state.id).error("%s is a dead letter (%s); %s", state.id, state.error, advice)


class HandlerRunner(JobExecutor[Inbound]):
    def __init__(
        self,
        channel: ChannelRuntime,
        store: AsyncEventStore,
        hooks: HookRunner,
        handlers: Handlers,
        rerun_lock: RerunLock,
        shutdown: Shutdown,
        worker_id: str,
    ) -> None:
        super().__init__(channel, DurableDeliveryStore(store), hooks, worker_id)
        self._event_store = store
        self._options = channel.options
        self._handlers = handlers
        self._rerun_lock = rerun_lock
        self._timers: Timers = TimeoutSet(operator.call)
        self.supervisor = HandlerSupervisor(channel, store, shutdown, handlers.remove_buttons)

    async def get_drop_reason(self, state: Inbound) -> e.DropReason | None:
        """Apply the filters that depend on what has happened since the event was recorded."""
        if reason := await echo_detection.detect_echo(self._event_store, self._channel, state):
            return reason
        is_loop = not state.attempts and state.envelope.incoming.from_bot and await self._exceeds_bot_budget(state)
        return "bot_loop" if is_loop else None

    def find_immediate_handler(self, state: Inbound) -> Handler | None:
        """Return the handler of a new event, if running it is the next action and deciding that needs no read."""
        incoming = state.envelope.incoming
        if incoming.from_bot or echo_detection.may_be_echo(incoming, self._channel):
            return None  # `get_drop_reason` reads the history.
        handler = self._handlers.find(state)
        observation = self.observe(state, JobContext(), {"screening": decider.Screening(None, handler is not None)})
        return handler if isinstance(self._decide(state, observation), RunHandler) else None

    async def run_started_handler(self, state: Inbound, handler: Handler, job: JobContext) -> Inbound:
        """Run the first attempt, whose start is recorded in `state`."""
        return await self._run_handler(self._create_context(state, []), handler, job)

    async def start_attempt(
        self, state: Inbound, collected: list[Inbound], job: JobContext
    ) -> HandlerContext | Inbound:
        """Record the start of a handler and return its context. After a version conflict, return the newer state."""
        event = commands.start_handler(state, self._runtime.now(), self.policy.worker_id)
        changeset = Changeset(state, [event], job.lease)
        if (state := await self._commit(changeset, job)) is not changeset.after:
            return state
        return self._create_context(state, collected)

    def _create_context(self, state: Inbound, collected: list[Inbound]) -> HandlerContext:
        return HandlerContext(state, collected, self._channel, self._event_store, self._timers)

    def _run_handler(self, context: HandlerContext, handler: Handler, job: JobContext) -> Awaitable[Inbound]:
        self.supervisor.suspended.evict(context.state.id)
        self.supervisor.start_task(context, handler)
        return self.supervisor.supervise(context, job)

    def _decide(self, state: Inbound, observation: Observation) -> Action:
        return decider.decide_next_action(state, observation, self.policy)

    async def _read_fact(self, fact: Fact, state: Inbound, job: JobContext) -> object:
        if fact == "screening":
            handler = self._handlers.find(state.select_handled_event(await self._load_collected(state)))
            return decider.Screening(await self.get_drop_reason(state), handler is not None)
        if fact == "newer_message_id":
            return await debounce.find_newer_message_id(self._event_store, self._channel, state)
        return await debounce.collect_batch(self._event_store, self._channel, state, job)

    async def _perform(self, state: Inbound, action: Action, job: JobContext) -> Inbound:
        if isinstance(action, EndTurn):
            return await self._continue_trace(self._end_turn(state, action, job), state)
        if isinstance(action, ResumeHandler):
            return await self._resume(state, job)
        assert isinstance(action, RunHandler)
        if state.is_last_failure_crash:
            await self._wait_for_replies(state)
        collected = await self._merge_collected(state) if state.collected else []
        if (handler := self._handlers.find(state.select_handled_event(collected))) is None:
            return state  # The album's command was cancelled after the screening.
        if self._options.dispatch == "interrupt" and state.envelope.incoming.is_album_item and not state.attempts:
            await answers.interrupt_waiting_turns(self._event_store, state)
        async with self._rerun_lock.hold(get_rerun_group(state, is_isolated=action.is_isolated)):
            with job.defer_cancellation():
                if not isinstance(context := await self.start_attempt(state, collected, job), HandlerContext):
                    return context
                return await self._run_handler(context, handler, job)

    async def _wait_for_replies(self, state: Inbound) -> None:
        """Delay a rerun while an interrupted reply is reconciled. It would only wait, and count each further crash."""

        def is_unblocked(reply: Outbound) -> bool:
            return reply.job.state != "ready" or reply.intent.reaction is not None

        replies = await self._event_store.read(lambda session: message_index.load_caused_messages(session, state.id))
        timeout = MAX_AWAITED_WINDOWS * (self._options.timeout + self._options.settle)
        subscriptions = [Subscription(reply, is_unblocked) for reply in replies if not is_unblocked(reply)]
        await asyncio.gather(*(self._event_store.wait(subscription, timeout) for subscription in subscriptions))

    async def _end_turn(self, state: Inbound, action: EndTurn, job: JobContext) -> Inbound:
        is_dead_letter = isinstance(action, MoveToDeadLetter)
        if state.cancelled_by is not None:
            await self.supervisor.suspended.interrupt(state.id, state.cancelled_by)
        self.supervisor.suspended.evict(state.id)
        # The conversation's next event may crash the process too, so the other suspects run before it.
        async with self._rerun_lock.hold(get_rerun_group(state, is_isolated=True) if is_dead_letter else None):
            await self._handlers.remove_buttons(state)
            if is_dead_letter:
                await self._handlers.send_failure_notice(state)
                log_dead_letter(state)
            state = await self._commit(Changeset(state, action.events, job.lease), job)
        log_abandoned_steps(state)
        return state

    async def _resume(self, state: Inbound, job: JobContext) -> Inbound:
        context = self.supervisor.suspended.take(state.id)
        is_resumable = context is not None and context.attempt == state.attempts
        event = e.WaitEnded if is_resumable else e.HandedOver
        changeset, latest = Changeset(state, [event(self._runtime.now())], job.lease), None
        with job.defer_cancellation():
            try:
                latest = await self._commit(changeset, job)
            finally:
                if context is not None and not (is_resumable and latest is changeset.after):
                    self.supervisor.suspended.add(context)
            if context is None or not is_resumable or latest is not changeset.after:
                return latest
            context.resume(latest)
            return await self.supervisor.supervise(context, job)

    async def _exceeds_bot_budget(self, state: Inbound) -> bool:
        """A dead letter counts too, since its failure notice can keep a loop going."""
        envelope, budget = state.envelope, self._options.bot_budget
        assert envelope.incoming.sender is not None
        sender = envelope.incoming.sender.id
        queries = [
            Search(session=envelope.session, sender=sender, status=status, newest_first=True, limit=budget)
            for status in ("handled", "dead_letter", "handling", "waiting")
        ]
        rows = await self._event_store.read(
            lambda session: [row for query in queries for row in search(session, query)]
        )
        return sum(row.accepted_at > state.accepted_at - self._options.bot_window for row in rows) >= budget

    async def _load_collected(self, head: Inbound) -> list[Inbound]:
        """Return the collected events that are merged into `head`, or still can be."""
        states = await self._event_store.load(head.collected) if head.collected else {}
        members = [state for id in head.collected if isinstance(state := states.get(id), Inbound)]
        return [member for member in members if member.status == "received" or member.merged_into == head.id]

    async def _merge_collected(self, head: Inbound) -> list[Inbound]:
        def decide(member: Inbound) -> list[Event]:
            return (
                commands.finish(member, e.Merged(self._runtime.now(), head.id)) if member.status == "received" else []
            )

        members = await self._load_collected(head)
        merged = await asyncio.gather(*(self._event_store.update_with_retry(member, decide) for member in members))
        return [member for member in merged if member.merged_into == head.id]
