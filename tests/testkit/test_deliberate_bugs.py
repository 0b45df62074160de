"""Each bug is patched into the engine, and the simulator must report the invariant that it violates."""

import asyncio
from contextlib import suppress
from random import Random

import pytest
from msgspec.structs import replace

from sendledger.adapters.support.redaction import Secrets
from sendledger.domain.channel import Paused
from sendledger.domain.clock import ClockReading
from sendledger.domain.failure import CRASHED_BEFORE_WRITE
from sendledger.domain.inbound import questions, steps
from sendledger.domain.inbound.events import ReplySuperseded
from sendledger.domain.live.state import Live
from sendledger.domain.outbound import decider, events, reconciliation, retry_policy, unknown_outcome_policy
from sendledger.domain.outbound.reducers import REDUCERS
from sendledger.domain.outbound.state import Outbound
from sendledger.messages.inbound import replies
from sendledger.messages.inbound.corrections import Corrections
from sendledger.messages.inbound.replies import Replies
from sendledger.messages.inbound.steps import StepRun
from sendledger.messages.validation import DraftBuilder
from sendledger.projections.message_index import MessageIndex
from sendledger.replay import executor, restore
from sendledger.replay.channel import cooldowns
from sendledger.replay.channel.chat_circuits import ChatCircuits
from sendledger.replay.channel.circuit_breaker import CircuitBreaker
from sendledger.replay.executor import OutboundExecutor
from sendledger.replay.hooks import HookRunner
from sendledger.replay.inbound.handler_context import HandlerContext
from sendledger.replay.inbound.listener import Listener
from sendledger.replay.outbound import batch_planner
from sendledger.replay.queue.consumer import QueueConsumer
from sendledger.store.append import AppendTransaction
from sendledger.store.call_journal import reader
from sendledger.store.call_journal.writer import JournalEntry
from sendledger.testkit.simulation import agent_workload, simulate, turn_races
from sendledger.testkit.simulation.fake_platform import FakePlatform

BUGS = []


def violates(*invariants, seeds=range(240), first_seed=None):
    """`first_seed` is known to detect the bug. It only saves time: if it no longer does, the other seeds are tried."""
    seeds = sorted(seeds, key=lambda seed: seed != first_seed)

    def register(bug):
        BUGS.append(pytest.param(bug, invariants, seeds, id=bug.__name__))
        return bug

    return register


def sort_seeds_by_scenario(scenario):
    """Return all the fixed seeds, starting with those whose random draw selects `scenario`."""
    return sorted(range(240), key=lambda seed: Random(f"{seed}:{scenario}").random())


def wrap(patch, owner, name, wrapper):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments: wrapper(original, *arguments))


def force_late_sends(patch):
    """Make every send in the fault phase arrive late, so that the bugs that need it show in fewer seeds."""

    def choose_fault(original, platform, method):
        fault = original(platform, method)
        return "late" if platform.fault_probabilities and method == "send" else fault

    wrap(patch, FakePlatform, "_choose_fault", choose_fault)


@violates("P1")
def call_before_commit(patch):
    async def commit(original, self, changeset, job):
        if changeset.before is None or not isinstance(changeset.events[-1], events.AttemptStarted):
            return await original(self, changeset, job)
        asyncio.ensure_future(original(self, changeset, job)).add_done_callback(
            lambda task: task.cancelled() or task.exception()
        )
        return changeset.after

    wrap(patch, OutboundExecutor, "_commit", commit)


@violates("P2")
def treat_unknown_outcome_as_failed(patch):
    def decide_on_failure(original, state, attempt, failure, *rest):
        return original(state, attempt, replace(failure, kind="permission", not_posted=True), *rest)

    wrap(patch, retry_policy, "decide_on_failure", decide_on_failure)


@violates("P2")
def keep_reservations_of_dead_workers(patch):
    patch.setattr(QueueConsumer, "run_maintenance", lambda self, live_workers: asyncio.sleep(0))


@violates("P2")
def skip_post_send_hooks(patch):
    patch.setattr(HookRunner, "run_post_send_hooks", lambda *_, **__: asyncio.sleep(0, ()))


@violates("P3")
def resend_instead_of_holding(patch):
    wrap(
        patch,
        unknown_outcome_policy,
        "choose_recovery_action",
        lambda original, *arguments: original(*arguments).replace("hold", "resend"),
    )


@violates("P3")
def retry_from_first_unit(patch):
    retry = REDUCERS[events.RetryScheduled]
    patch.setitem(REDUCERS, events.RetryScheduled, lambda state, event: replace(retry(state, event), next_unit_index=0))


@violates("P2", "P3", "P4", first_seed=24)
def discard_unknown_outcome(patch):
    force_late_sends(patch)
    patch.setitem(REDUCERS, events.RepeatAllowed, lambda state, event: replace(state, unknown_outcome=None))


@violates("P4", first_seed=46)
def reconcile_inside_late_arrival_window(patch):
    force_late_sends(patch)
    patch.setattr(reconciliation, "get_remaining_late_arrival_wait", lambda *_: 0.0)


@violates("P4", first_seed=14)
def retry_after_idempotency_window(patch):
    force_late_sends(patch)
    patch.setattr(
        unknown_outcome_policy,
        "is_within_idempotency_window",
        lambda first, now, capabilities, options: capabilities.idempotency_window > 0,
    )


@violates("P3", "P4", first_seed=19)
def keep_not_written_record_after_write(patch):
    patch.setattr(JournalEntry, "try_mark_written", lambda self: True)


@violates("P3", "P4")
def treat_missing_journal_record_as_not_written(patch):
    wrap(patch, reader, "find_call_result", lambda original, *arguments: original(*arguments) or CRASHED_BEFORE_WRITE)


@violates("P5")
def use_one_partition_per_message(patch):
    def get_placement(original, state):
        return replace(original(state), partition=state.id) if state.job.state == "ready" else original(state)

    wrap(patch, Outbound, "get_queue_placement", get_placement)


@violates("P5: a late edit", first_seed=21)
def skip_deferral_of_later_edit(patch):
    def choose_fault(original, platform, method):
        return "ok" if platform.fault_probabilities and not platform.scripted_faults else original(platform, method)

    def request(original, platform, method, call, perform):
        """Only the first attempt at a message's first edit is late, so that the second edit is made in its window."""
        if method == "edit" and "e1p0" in call.unit.text.lower() and not call.is_possibly_sent:
            platform.scripted_faults = ["late"]
        return original(platform, method, call, perform)

    wrap(patch, FakePlatform, "_choose_fault", choose_fault)
    wrap(patch, FakePlatform, "request", request)
    patch.setattr(batch_planner, "decide_on_deferral", lambda *_: None)


@violates("P5")
def omit_overtaken_event(patch):
    patch.setattr(executor, "find_overtaking_message_id", lambda *_, **__: None)


@violates("P5", first_seed=50)
def ignore_late_arrival_window_at_hold(patch):
    force_late_sends(patch)
    patch.setattr(
        decider, "_create_hold_events", lambda state, _, observation, policy: [events.Held(observation.now.wall)]
    )


@violates("P5")
def skip_lease_check(patch):
    wrap(
        patch,
        AppendTransaction,
        "_find_rejections",
        lambda original, self, session, _: original(self, session, {changeset.lease for changeset in self._changesets}),
    )


@violates("P6")
def advance_cursor_before_recording(patch):
    async def deliver(original, self, received, cursor=None):
        self._add_checkpoint(cursor, self._runtime.now())
        await self._commit_checkpoints()
        await original(self, received, cursor)

    wrap(patch, Listener, "deliver", deliver)


@violates("P6")
def include_attempt_in_reply_key(patch):
    def allocate_name(original, self, name):
        return f"{original(self, name)}:{self._context.attempt}"

    wrap(patch, Replies, "_allocate_name", allocate_name)


@violates("P7", first_seed=6)
def omit_interrupted_marker(patch):
    patch.setattr(Live, "_mark_interrupted", lambda self: self)


@violates("P7", first_seed=6)
def delete_interrupted_preview(patch):
    patch.setattr(Live, "_mark_interrupted", lambda self: self._retain_previews(0))


@violates("P8")
def project_only_first_commit(patch):
    wrap(
        patch,
        MessageIndex,
        "apply",
        lambda original, self, rows, changes: original(
            self, rows, [changeset for changeset in changes if changeset.before is None]
        ),
    )


@violates("P9")
def skip_redaction(patch):
    patch.setattr(Secrets, "redact", lambda self, text: text)


@violates("P10", seeds=sort_seeds_by_scenario("mixed hooks"))
def omit_required_hooks(patch):
    def build_draft_for(original, *arguments):
        draft = original(*arguments)
        return draft._replace(intent=replace(draft.intent, required_hooks=()))

    wrap(patch, DraftBuilder, "build_draft_for", build_draft_for)


@violates("P10")
def finalize_without_required_hooks(patch):
    def decide(original, state, *arguments):
        if state.job.state == "finalizing":
            state = replace(state, intent=replace(state.intent, required_hooks=()))
        return original(state, *arguments)

    wrap(patch, decider, "decide_next_action", decide)


@violates("P3", "P4", first_seed=14)
def skip_marking_restored_messages(patch):
    patch.setattr(restore, "_mark_page", lambda *_: 0)


@violates("P3", "P4", first_seed=5)
def skip_marking_restored_replies(patch):
    patch.setattr(replies, "get_restore_event", lambda *_: None)


@violates("P2", seeds=sort_seeds_by_scenario("clock step"))
def expire_by_wall_clock(patch):
    patch.setattr(ClockReading, "get_steady_time", lambda self, anchor=None: self.wall)


@violates("error")
def raise_in_supervised_task(patch):
    async def run_maintenance(original, *arguments):
        await original(*arguments)
        raise ZeroDivisionError

    wrap(patch, QueueConsumer, "run_maintenance", run_maintenance)


@violates("P11", seeds=sort_seeds_by_scenario("faulty chat"), first_seed=38)
def pause_channel_for_one_chat(patch):
    def record_failure(self, failure, chat, generation, at, *, is_repeated):
        self.set_pause(self.pause or Paused(at, "outage", failure))

    patch.setattr(CircuitBreaker, "record_failure", record_failure)
    patch.setattr(ChatCircuits, "get_circuit", lambda *_: None)


@violates("P11", seeds=sort_seeds_by_scenario("faulty chat"))
def apply_chat_cooldown_to_account(patch):
    patch.setattr(cooldowns, "WIDENING_CHAT_COUNT", 1)


def force_agent_turns(patch):
    """Start the turns in every unscripted seed, so that their bugs show in fewer seeds."""
    patch.setattr("sendledger.testkit.simulation.run.AGENT_PROBABILITY", 1.0)


@violates("P12: the completed step")
def call_completed_step_again(patch):
    async def run(original, self):
        if self._request.is_idempotent and self._is_completed(self._context.state):
            with suppress(Exception):
                await self._request.function(*self._request.arguments)
        return await original(self)

    force_agent_turns(patch)
    wrap(patch, StepRun, "run", run)


@violates("P12: a step that is not idempotent")
def rerun_step_with_unknown_outcome(patch):
    choose_step_action = steps.choose_step_action
    force_agent_turns(patch)
    patch.setattr(
        steps,
        "choose_step_action",
        lambda *args, **options: choose_step_action(*args, **options).replace("reconcile", "run"),
    )


@violates("P12: a step that is not idempotent", first_seed=4)
def clear_step_inside_late_arrival_window(patch):
    force_agent_turns(patch)
    patch.setattr(agent_workload, "REFUND_FAULTS", ("slow",))
    patch.setattr(agent_workload, "DIALOGUES", ("none",))
    patch.setattr(StepRun, "_wait_for_late_effect", lambda *_: asyncio.sleep(0))


@violates("P12: an unapproved amount", first_seed=24)
def reuse_approval_of_other_wording(patch):
    def find_reusable_question(state, candidate, **_):
        same_name = (question for question in state.questions if question.opened.name == candidate.name)
        return next((question for question in same_name if not question.is_withdrawn), None)

    force_agent_turns(patch)
    patch.setattr(questions, "find_reusable_question", find_reusable_question)


@violates(
    "P12: the cancelled turn", seeds=[seed for seed in range(240) if turn_races.select_race(seed)], first_seed=137
)
def start_step_of_cancelled_turn(patch):
    def initialize(original, self, *arguments):
        original(self, *arguments)
        self._is_within_running_step = True

    wrap(patch, StepRun, "__init__", initialize)
    patch.setattr(HandlerContext, "interrupt", lambda *_: None)


@violates("P13: the answer")
def drop_differing_reply(patch):
    force_agent_turns(patch)
    patch.setattr(Corrections, "_deliver", lambda *_: asyncio.sleep(0))


@violates("P13: the history", first_seed=14)
def omit_superseded_event(patch):
    def record(original, self, decide):
        return original(
            self, lambda *arguments: [event for event in decide(*arguments) if not isinstance(event, ReplySuperseded)]
        )

    force_agent_turns(patch)
    wrap(patch, HandlerContext, "record", record)


@pytest.mark.parametrize(("bug", "invariants", "seeds"), BUGS)
def test_simulator_detects_bug(bug, invariants, seeds, monkeypatch):
    bug(monkeypatch)
    violations = (violation for seed in seeds for violation in simulate(seed).broken)
    assert any(violation.startswith(invariants) for violation in violations)
