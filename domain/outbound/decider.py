"""Decides an outbound message's next action, and what the result of an action means.

    ready, pending    render, prepare and send each unit in order
    ready, sending    the worker that made the attempt has stopped: the outcome is in its journal, or unknown
    ready, unknown    retry, reconcile, resend or hold, as `unknown_outcome_policy` chooses
    deferred          wait for an unconfirmed edit of the same message: see `deferral`
    cleanup           delete or correct previews: see `live.decider`
    finalizing        close an undeliverable question, run the hooks of the status, then commit the receipt or ack

A cancellation that was requested during an attempt precedes all of these, once that attempt's result is recorded.

The executor never asks while its own attempt is in flight, which is why `sending` implies a crash.
"""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from .. import actions
from ..actions import Action, Append, CallPlatform, Done, HookKind, Observation, Policy, Query, Render, RunHooks, Sleep
from ..batch import Unit
from ..event import Event
from ..failure import CRASHED_BEFORE_WRITE, WORKER_CRASHED, Failure
from ..inbound.questions import is_undeliverable_question
from ..live import decider as live_decider
from ..receipt import Verdict
from . import deferral, operator_commands, reconciliation, retry_policy, unknown_outcome_policy
from . import events as e
from .state import Outbound
from .transitions import CANCELLABLE

HOOK_RECHECK_SECONDS = 5.0
"""How often a message that needs other hooks checks whether this process has registered them since."""

_HOOKS_BY_STATUS: dict[str, tuple[HookKind, ...]] = {
    "committing": ("after_send_success",),
    "sent": ("after_commit",),
    "failed": ("on_failed",),
    "unknown_after_send": ("on_unknown",),
    "cancelled": (),
}


def decide_next_action(state: Outbound, observation: Observation, policy: Policy) -> Action:
    if state.cancellation_requested_by is not None and state.status in CANCELLABLE:
        return Append(operator_commands.cancel(state, observation.now.wall, state.cancellation_requested_by))
    job_state = state.job.state
    if job_state == "deferred":
        return deferral.decide_next_action(state, observation)
    if state.intent.required_hooks and not policy.hooks.satisfies(state.intent.required_hooks):
        # A ready job stays at the head of its partition, so that later messages keep their order.
        return Sleep(HOOK_RECHECK_SECONDS) if job_state == "ready" else Done()
    if job_state == "finalizing":
        return _decide_finalization(state, observation, policy)
    if job_state == "cleanup":
        return live_decider.decide_next_action(state, observation, policy)
    if job_state != "ready":
        return Done()
    if state.status == "sending":
        return _decide_after_crash(state, observation, policy)
    if state.status == "pending":
        return _decide_attempt(state, observation, policy)
    return _decide_recovery(state, observation, policy)


def decide_on_result(
    state: Outbound, action: CallPlatform, result: Any, observation: Observation, policy: Policy
) -> list[Event]:
    """Return the events that record a call's `result`: a `Failure`, or what the operation returns.

    `state` is the latest one, which another worker or an operator may have changed during the call.
    """
    if action.operation == "send":
        return _decide_on_send_result(state, action, result, observation, policy)
    if action.operation == "prepare":
        return _decide_on_prepare_result(state, result, observation, policy) if state.version == action.version else []
    if action.check is None:
        return live_decider.decide_on_result(state, action, result, observation, policy)
    events, verdict = reconciliation.decide_on_result(state, action, result, observation.now.wall)
    if verdict is None:
        return events
    if action.operation == "reconcile":
        return [*events, _decide_on_verdict(state, verdict, observation, policy)]
    return [*events, *live_decider.decide_on_result(state, action, verdict, observation, policy)]


def decide_on_permit_timeout(
    state: Outbound, action: CallPlatform, observation: Observation, policy: Policy
) -> list[Event]:
    """Count a reconciliation that got no permit as a check, so that a paused channel cannot delay a hold for ever."""
    if action.operation != "reconcile":
        return []
    return [_decide_on_verdict(state, Verdict("unresolved", detail="the channel is paused"), observation, policy)]


def decide_on_hook_results(state: Outbound, hook_errors: tuple[str, ...], at: float) -> Event:
    return e.ReceiptCommitted(at, hook_errors) if state.status == "committing" else e.Acked(at, hook_errors)


def decide_on_error(state: Outbound, description: str, at: float) -> list[Event]:
    """Fail a pending message whose hook or adapter raised, or give up a recovery: a retry would raise again."""
    if state.status == "sending":
        return [e.OutcomeUnknown(at, WORKER_CRASHED)]
    failure = Failure("invalid_payload", description, not_posted=True)
    return [retry_policy.create_terminal_event(state, failure, at)] if state.status == "pending" else []


def has_started(state: Outbound, action: CallPlatform) -> bool:
    """Return whether the call in flight in `state` is that of `action`. Resolves a commit with an unknown outcome."""
    if isinstance(action.start_event, e.AttemptStarted):
        return state.status == "sending" and state.attempt == action.start_event
    if isinstance(action.start_event, e.PlaceholderStarted):
        return reconciliation.has_unconfirmed_placeholder(state, action.start_event)
    return action.start_event is not None and state.live is not None and state.live.in_flight_call == action.start_event


def _decide_after_crash(state: Outbound, observation: Observation, policy: Policy) -> Action:
    if "attempt_result" not in observation.facts:
        return Query("attempt_result")
    result, at = observation.facts["attempt_result"], observation.now.wall
    if result is None:
        return Append([e.OutcomeUnknown(at, WORKER_CRASHED)])
    action = CallPlatform("send", state.unit, state.version, 0.0, start_event=state.attempt)
    recovered = e.AttemptRecovered(at, is_written=result != CRASHED_BEFORE_WRITE)
    return Append([recovered, *_decide_on_send_result(state, action, result, observation, policy)])


def _decide_attempt(state: Outbound, observation: Observation, policy: Policy) -> Action:
    now, options = observation.now, policy.options
    if state.restored is not None and state.unknown_outcome is None:
        deadline = state.restored.at + options.timeout
        return Append([e.PossiblySent(now.wall, deadline)]) if state.is_rendered else Render()
    lifetime = state.get_remaining_lifetime(now)
    if state.backoff and (delay := min(observation.get_remaining_seconds(state.backoff), lifetime)) > 0:
        return Sleep(delay)
    failure = unknown_outcome_policy.get_blocking_failure(state, now, policy.capabilities, options)
    if failure := failure or observation.abort_failure:
        return Append([retry_policy.create_terminal_event(state, failure, now.wall)])
    if not state.is_rendered:
        return Render()
    if state.live is not None and (abandoned := live_decider.decide_on_discarded_previews(state, now.wall)):
        return Append([abandoned])
    unit = state.unit
    if state.may_be_overtaken and unit.action == "send":
        if "overtaking_message_id" not in observation.facts:
            return Query("overtaking_message_id")
        if later_message_id := observation.facts["overtaking_message_id"]:
            return Append([e.Overtaken(now.wall, later_message_id)])
    if state.needs_label and options.label_repeats and (units := _label_repeat(state, policy)):
        return Append([e.UnitReplaced(now.wall, "repeat_label", tuple(units))])
    priority = actions.BROADCAST if state.intent.relation_kind == "broadcast" else actions.FINAL
    if unit.prepared is None and state.intent.reaction is None and policy.unit_rules.needs_preparation(unit):
        return _create_call(state, "prepare", lifetime, priority)
    attempt = retry_policy.create_attempt_event(state, now, options.timeout, policy.worker_id)
    return _create_call(state, "send", lifetime, priority, attempt)


def _label_repeat(state: Outbound, policy: Policy) -> Sequence[Unit]:
    """A label in a unit of its own shifts the later units' indexes, and so must not give them keys that were used."""
    units = policy.unit_rules.label_repeat(state.unit)
    shifts_keys = len(units) > 1 and state.next_unit_index + 1 < len(state.units)
    return () if shifts_keys and state.has_lost_attempts and policy.capabilities.idempotency_window else units


def _decide_recovery(state: Outbound, observation: Observation, policy: Policy) -> Action:
    assert state.attempt is not None and state.failure is not None and state.unknown_outcome is not None
    now, options = observation.now, policy.options
    window_seconds = unknown_outcome_policy.get_remaining_late_arrival_wait(
        state.attempt, now, observation.first_seen_at, options
    )
    if state.is_held:
        return Sleep(window_seconds) if window_seconds > 0 else Append([e.LateArrivalWindowEnded(now.wall)])
    if (delay := observation.get_remaining_seconds(state.backoff)) > 0:
        return Sleep(delay)
    recovery = unknown_outcome_policy.choose_recovery_action(state, now, policy.capabilities, options)
    # A delivery report may still resolve the outcome before an operator has to.
    awaits_report = recovery == "hold" and policy.capabilities.delivery_reports
    must_wait = unknown_outcome_policy.requires_late_arrival_wait(state, recovery, is_durable=observation.is_durable)
    if (awaits_report or must_wait) and window_seconds > 0:
        return Sleep(window_seconds)
    match recovery:
        case "reconcile":
            action = _create_call(state, "reconcile", max(1.0, state.get_remaining_lifetime(now)), actions.RECOVERY)
            calls = (state.unknown_outcome.first_attempt, state.attempt)
            may_defer = state.unknown_outcome.check_count == 0 and options.max_checks > 1
            return reconciliation.decide_check(state, action, calls, may_defer, observation, policy)
        case "retry" if state.failure.code == "worker_crashed":
            return Append([e.RepeatAllowed(now.wall, 0.0)])
        case "retry":
            delay = retry_policy.compute_retry_delay(state, state.failure, options, observation.jitter)
            return Append([e.RepeatAllowed(now.wall, delay)])
        case "resend":
            return Append([e.ResendChosen(now.wall)])
        case "cancel":
            return Append([e.Cancelled(now.wall, "the retry limit")])
        case "hold":
            return Append(_create_hold_events(state, window_seconds, observation, policy))


def _create_hold_events(
    state: Outbound, window_seconds: float, observation: Observation, policy: Policy
) -> list[Event]:
    """Hold at once. Later messages wait for the remaining `window_seconds` only if that is at most `settle`."""
    at = observation.now.wall
    if window_seconds <= 0 or state.unit.action != "send" or not observation.is_durable:
        return [e.Held(at)]
    if window_seconds <= policy.options.settle:
        return [e.Held(at, blocks_partition=True)]
    return [e.Held(at), e.LateArrivalPossible(at)]


def _decide_finalization(state: Outbound, observation: Observation, policy: Policy) -> Action:
    kinds = _HOOKS_BY_STATUS[state.status]
    if state.needs_success_hook:
        kinds = ("after_send_success", *kinds)
    has_hooks = state.intent.reaction is None and any(map(policy.hooks.has_hooks, kinds))
    if has_hooks or is_undeliverable_question(state):
        return RunHooks(kinds)
    return Append([decide_on_hook_results(state, (), observation.now.wall)])


def _create_call(
    state: Outbound,
    operation: actions.Operation,
    timeout: float,
    priority: int = actions.FINAL,
    attempt: e.AttemptStarted | None = None,
) -> CallPlatform:
    version = state.version + (attempt is not None)
    first_attempt_at = None if state.unknown_outcome is None else state.unknown_outcome.first_attempt.at
    return CallPlatform(operation, state.unit, version, timeout, priority, attempt, state.shown_parts, first_attempt_at)


def _decide_on_send_result(
    state: Outbound, action: CallPlatform, result: Any, observation: Observation, policy: Policy
) -> list[Event]:
    attempt, unit, at = action.start_event, action.unit, observation.now.wall
    assert isinstance(attempt, e.AttemptStarted)
    if not isinstance(result, Failure):
        parts = retry_policy.annotate_receipt_parts(result, unit, attempt.number)
        return retry_policy.decide_on_success(state, parts, at)
    fallback = retry_policy.plan_replacement(unit, result, policy.unit_rules)
    return retry_policy.decide_on_failure(state, attempt, result, at, policy.options, observation.jitter, fallback)


def _decide_on_prepare_result(state: Outbound, result: Any, observation: Observation, policy: Policy) -> list[Event]:
    at = observation.now.wall
    if not isinstance(result, Failure):
        return [e.UnitPrepared(at, result)]
    # Preparing posts nothing, so even an ambiguous error leaves the outcome known.
    failure = replace(result, kind="transient", not_posted=True) if result.is_ambiguous else result
    fallback = retry_policy.plan_replacement(state.unit, failure, policy.unit_rules)
    return retry_policy.decide_on_rejection(state, failure, at, policy.options, observation.jitter, fallback)


def _decide_on_verdict(state: Outbound, verdict: Verdict | Failure, observation: Observation, policy: Policy) -> Event:
    assert state.unknown_outcome is not None
    at = observation.now.wall
    if isinstance(verdict, Verdict) and verdict.outcome == "sent":
        return e.Found(at, retry_policy.annotate_receipt_parts(verdict.parts, state.unit, state.attempts))
    if isinstance(verdict, Verdict) and verdict.outcome == "not_sent":
        return retry_policy.create_absence_event(state, at, policy.unit_rules)
    if isinstance(verdict, Verdict) and verdict.is_final:
        return e.CheckUnresolved(at, verdict.detail, 0.0, is_final=True)
    delay = policy.options.compute_backoff(state.unknown_outcome.check_count + 1, observation.jitter)
    return e.CheckUnresolved(at, verdict.detail, delay)
