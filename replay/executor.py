"""Performs the deciders' actions.

`JobExecutor.run` is the one job loop: ask the decider, perform its action, repeat until the job's state changes.
The fast path enters at `render_and_send`, which is the first step of that loop for a new message.

Nothing here chooses a message's next step. `OutboundExecutor.call_platform` is the one place where a
message causes a platform call, be it a send, a reconciliation, a preview or a cleanup:

    acquire a permit, record the start, call, record the result, release the permit

The start is recorded under the job's lease, so a worker that was replaced cannot begin a call. The result is recorded
without a lease and retried without limit, because only this process knows it. Between the two commits, the call
journal keeps the call's progress for the worker that takes over after a crash.

An event that changes the job's state enqueues a new job, usually in another partition. No call is made for that job
here, because its own partition would make the same call concurrently.

Two events never need a commit of their own. A rendered batch is committed with the attempt that follows it, and where
no hook has to run, a message is finalized in the commit that ends it.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from ..domain.actions import (
    BROADCAST,
    Action,
    Append,
    CallPlatform,
    Done,
    Fact,
    Observation,
    Policy,
    Query,
    Render,
    RunHooks,
    Sleep,
)
from ..domain.errors import InvalidMessage, MessageErased, StoreError, WriteUncertain
from ..domain.failure import Failure
from ..domain.inbound.questions import is_undeliverable_question
from ..domain.inbound.state import Inbound
from ..domain.job import JobAggregate, is_same_job
from ..domain.live.decider import get_live
from ..domain.outbound import decider
from ..domain.outbound.events import Failed, Held
from ..domain.outbound.state import Outbound
from ..domain.receipt import Verdict
from ..store.call_journal.writer import JournalEntry
from ..store.changeset import Changeset, commit_with_retry
from .adapter_client import AdapterClient
from .channel.admission import Permit
from .channel.runtime import ChannelRuntime
from .delivery_store import DeliveryStore
from .hooks import HookRunner
from .outbound.batch_planner import BatchPlanner
from .outbound.overtaking import find_overtaking_message_id
from .outbound.revision_history import read_attempted_revisions
from .outbound.undeliverable_questions import close_question
from .queue.job_context import JobContext
from .redacted_logging import format_error, format_redacted_traceback, get_message_logger
from .retry import retry_write
from .tracing import get_tracer
from .worker_journal import NO_ENTRY, WorkerJournal

SLEEP_MARGIN_SECONDS = 0.001
"""Added to each sleep, since the event loop's clock is not the one that the decider reads."""

NOT_CALLED = Failure("cancelled", "not attempted, because the message or its queue position changed", not_posted=True)

_NO_FACTS: Mapping[Fact, Any] = {}

type Refresh = Callable[[Outbound, JobContext], Awaitable[Action | None]]
"""Decides again for a state, after a wait that may have outdated the earlier decision."""


class JobExecutor[S: JobAggregate](ABC):
    def __init__(self, channel: ChannelRuntime, store: DeliveryStore, hooks: HookRunner, worker_id: str) -> None:
        adapter = channel.adapter
        self.policy = Policy(worker_id, adapter.options, adapter.capabilities, adapter, hooks)
        self._channel = channel
        self._runtime = channel.runtime
        self._store = store

    async def run(self, state: S, job: JobContext) -> S:
        """Process a job until its job state changes, or `job` is stopping. Returns the message's latest state."""
        initial_state, job.observation = state, None
        while is_same_job(state, initial_state) and not job.is_stopping:
            try:
                match action := await self._get_next_action(state, job):
                    case Done():
                        break
                    case Sleep():
                        state = await self._store.wait_for_change(state, action.seconds + SLEEP_MARGIN_SECONDS)
                    case Append():
                        state = await self._commit(Changeset(state, action.events, job.lease), job)
                    case _:
                        state = await self._perform(state, action, job)
            except StoreError, MessageErased:
                raise
            except Exception as error:
                state = await self._handle_error(state, error, job)
        return state

    def observe(self, state: S, job: JobContext, facts: Mapping[Fact, Any] = _NO_FACTS) -> Observation:
        now = first_seen_at = version_seen_at = self._runtime.read_clock()
        if (previous := job.observation) is not None:
            first_seen_at = previous.first_seen_at
            if job.observed_version == state.version:
                version_seen_at = previous.version_seen_at
        jitter, is_durable = self._runtime.jitter(), self._store.is_durable
        abort_failure = None if is_durable else self._channel.breaker.blocking_failure
        job.observation = Observation(now, jitter, first_seen_at, version_seen_at, facts, abort_failure, is_durable)
        job.observed_version = state.version
        return job.observation

    async def _get_next_action(self, state: S, job: JobContext) -> Action:
        facts = _NO_FACTS
        while isinstance(action := self._decide(state, self.observe(state, job, facts)), Query):
            facts = {**facts, action.fact: await self._read_fact(action.fact, state, job)}
        return action

    def _commit(self, changeset: Changeset[S], job: JobContext) -> Awaitable[S]:
        return self._store.commit(changeset)

    def _continue_trace[T](self, work: Awaitable[T], state: Inbound | Outbound) -> Awaitable[T]:
        """Add the spans of `work`, such as those of a hook or of a message that it sends, to the trace of `state`."""
        return work if state.trace_context is None else get_tracer(self._runtime).continue_trace(work, state)

    async def _handle_error(self, state: S, error: Exception, job: JobContext) -> S:
        raise error

    @abstractmethod
    def _decide(self, state: S, observation: Observation) -> Action: ...

    @abstractmethod
    async def _read_fact(self, fact: Fact, state: S, job: JobContext) -> object: ...

    @abstractmethod
    def _perform(self, state: S, action: Action, job: JobContext) -> Awaitable[S]: ...


class OutboundExecutor(JobExecutor[Outbound]):
    def __init__(
        self, channel: ChannelRuntime, store: DeliveryStore, hooks: HookRunner, worker_id: str, journal: WorkerJournal
    ) -> None:
        super().__init__(channel, store, hooks, worker_id)
        self._journal = journal
        self.planner = BatchPlanner(channel, store, hooks)
        self._client = AdapterClient(channel, store)
        self._hooks = hooks

    async def render_and_send(self, changeset: Changeset[Outbound], job: JobContext) -> Outbound:
        """Add the batch to `changeset` and commit it, together with the first attempt if that is the next action."""
        unrendered = changeset.after
        state = changeset.add(await self._continue_trace(self.planner.plan(unrendered), unrendered)).after
        action = self._decide(state, self.observe(state, job))
        if isinstance(action, CallPlatform) and is_same_job(state, unrendered):
            return (await self.call_platform(changeset, action, job))[0]
        return await self._commit(changeset, job)

    async def call_platform(
        self, changeset: Changeset[Outbound], action: CallPlatform, job: JobContext, refresh: Refresh | None = None
    ) -> tuple[Outbound, object]:
        """Perform `action` for `changeset.after`. Returns the latest state, and the call's result or `NOT_CALLED`.

        The events already in `changeset` are committed with the start of the call, or dropped if none is made.
        """
        state, result = changeset.before or changeset.after, NOT_CALLED
        refresh = refresh or self._get_next_action
        permit = self._channel.try_acquire_permit(state.target, action)
        has_waited = permit is None
        if permit is None and (permit := await self._wait_for_permit(state, action, job)) is None:
            events = decider.decide_on_permit_timeout(state, action, self.observe(state, job), self.policy)
            return await self._commit(Changeset(state, events, job.lease), job) if events else state, result
        job.is_uninterruptible = True
        try:
            next_action = await refresh(changeset.after, job) if has_waited else action
            while isinstance(next_action, CallPlatform):
                start_event = next_action.start_event
                with self._journal.create_entry(state.id, start_event) if self._store.is_durable else NO_ENTRY as entry:
                    state, result = await self._record_and_call(changeset, next_action, permit, job, entry)
                # One permit serves a unit's preparation and its send, or the unit would count twice in the rate limit.
                is_prepared = next_action.operation == "prepare" and not isinstance(result, Failure)
                can_send = is_prepared and is_same_job(state, changeset.after) and not job.is_stopping
                if not can_send or not self._channel.breaker.accepts(permit.is_trial):
                    break
                changeset = Changeset(state, lease=job.lease)
                next_action = await refresh(state, job)
            return state, result
        finally:
            job.is_uninterruptible = False
            permit.release()

    async def _wait_for_permit(self, state: Outbound, action: CallPlatform, job: JobContext) -> Permit | None:
        if (priority := min(action.priority, job.priority)) == BROADCAST:
            job.on_priority_raised = partial(self._channel.admission.raise_priority, state.target.id)
        try:
            return await self._channel.acquire_permit(state.target, action, priority)
        finally:
            job.on_priority_raised = None

    async def _record_and_call(
        self,
        changeset: Changeset[Outbound],
        action: CallPlatform,
        permit: Permit,
        job: JobContext,
        entry: JournalEntry | None,
    ) -> tuple[Outbound, Any]:
        if action.start_event is not None:
            changeset.add(action.start_event)
        try:
            state = await self._commit(changeset, job) if changeset.events else changeset.after
        except WriteUncertain:
            state = await retry_write(changeset.after.id, self._commit, changeset, job)
        if state is not changeset.after and not decider.has_started(state, action):
            return state, NOT_CALLED
        is_in_order = job.eager_attempt is None or await job.eager_attempt.is_first_in_partition(state)
        result = await self._client.call(state, action, permit, entry) if is_in_order else NOT_CALLED
        try:
            return await self._record_result(state, action, result, job), result
        except InvalidMessage as error:
            if action.operation not in ("send", "reconcile") or isinstance(result, Failure):
                raise
            # The unit is posted, whatever is wrong with the adapter's receipt.
            get_message_logger(state.id).error("%s: its receipt %s", state.id, error)
            without_receipt = Verdict(result.outcome) if isinstance(result, Verdict) else ()
            return await self._record_result(state, action, without_receipt, job), result

    def _record_result(
        self, state: Outbound, action: CallPlatform, result: object, job: JobContext
    ) -> Awaitable[Outbound]:
        def create_changeset(latest: Outbound) -> Changeset[Outbound]:
            return Changeset(
                latest, decider.decide_on_result(latest, action, result, self.observe(latest, job), self.policy)
            )

        return commit_with_retry(
            state, create_changeset, lambda changeset: retry_write(state.id, self._commit, changeset, job)
        )

    def _commit(self, changeset: Changeset[Outbound], job: JobContext) -> Awaitable[Outbound]:
        before = changeset.before
        if changeset.after.job.state == "finalizing" and (before is None or before.job.state != "finalizing"):
            self._finalize_if_no_hooks(changeset, job)
        store = job.eager_attempt if before is None and job.eager_attempt is not None else self._store
        commit: Awaitable[Outbound] = store.commit(changeset)
        if changeset.after.trace_context is not None:
            commit = get_tracer(self._runtime).trace_commit(commit, changeset)
        return commit if changeset.after.failure is None else _log_if_unsent(commit, changeset)

    def _finalize_if_no_hooks(self, changeset: Changeset[Outbound], job: JobContext) -> None:
        """If `changeset` ends a message that has no hook to run, add its `receipt_committed` and `acked` events."""
        assert job.observation is not None
        while changeset.after.job.state == "finalizing":
            if not isinstance(action := self._decide(changeset.after, job.observation), Append):
                return
            changeset.add(*action.events)

    def _decide(self, state: Outbound, observation: Observation) -> Action:
        return decider.decide_next_action(state, observation, self.policy)

    async def _read_fact(self, fact: Fact, state: Outbound, job: JobContext) -> object:
        if fact == "overtaking_message_id":
            return await self._store.read(partial(find_overtaking_message_id, state=state))
        if fact == "attempt_result":
            assert state.attempt is not None
            return await self._journal.find_result(state.id, state.attempt)
        if fact == "preview_result":
            return await self._journal.find_result(state.id, get_live(state).unconfirmed_posts[0])
        assert fact == "revisions"
        return await self._store.read(partial(read_attempted_revisions, message_id=state.id)) or []

    def _perform(self, state: Outbound, action: Action, job: JobContext) -> Awaitable[Outbound]:
        if isinstance(action, Render):
            return self.render_and_send(Changeset(state, (), job.lease), job)
        if isinstance(action, CallPlatform):
            return self._send(state, action, job)
        assert isinstance(action, RunHooks)
        return self._continue_trace(self._run_hooks(state, action, job), state)

    async def _send(self, state: Outbound, action: CallPlatform, job: JobContext) -> Outbound:
        return (await self.call_platform(Changeset(state, (), job.lease), action, job))[0]

    async def _run_hooks(self, state: Outbound, action: RunHooks, job: JobContext) -> Outbound:
        if is_undeliverable_question(state):
            await close_question(self._store, state, self._runtime.now())
        errors = await self._hooks.run_post_send_hooks(action.kinds, state, is_durable=self._store.is_durable)

        def create_changeset(latest: Outbound) -> Changeset[Outbound]:
            is_current = latest.status == state.status and is_same_job(latest, state)
            events = [decider.decide_on_hook_results(latest, errors, self._runtime.now())] if is_current else []
            return Changeset(latest, events, job.lease)

        return await commit_with_retry(state, create_changeset, self._store.commit)

    async def _handle_error(self, state: Outbound, error: Exception, job: JobContext) -> Outbound:
        events = decider.decide_on_error(state, format_error(error), self._runtime.now())
        if not events or not self._store.is_durable:
            raise error
        get_message_logger(state.id).error("%s: cannot be sent\n%s", state.id, format_redacted_traceback(error))
        # If an attempt was recorded before the error, this append meets a version conflict.
        return await self._commit(Changeset(state, events, job.lease), job)


async def _log_if_unsent(commit: Awaitable[Outbound], changeset: Changeset[Outbound]) -> Outbound:
    if (state := await commit) is not changeset.after:
        return state
    address, log = state.intent.address, get_message_logger(state.id)
    for event in changeset.events:
        if isinstance(event, Held):
            advice = f"check the chat, then run `sendledger resolve {state.id} --sent` or `--resend`"
            log.warning("%s to %s may or may not have been posted (%s); %s", state.id, address, state.failure, advice)
        elif isinstance(event, Failed):
            log.warning("%s to %s failed (%s)", state.id, address, state.failure)
    return state
