"""The reducers of the outbound aggregate: pure functions from a state and an event to the next state.

`REDUCERS` maps each event type to its reducer. An event without one changes only the status. A reducer never sets the
status, the job state or the version: `Outbound.apply` derives those afterwards. It raises `IllegalMove` for a
precondition that depends on the event's fields, which the transition table cannot express.

Two invariants hold for every reducer:

- `unknown_outcome` is cleared only by a receipt, a proof of absence, a resend decision or abandoned previews.
- The index of an attempted unit is never reused, because the index is part of the unit's idempotency key.
"""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ..batch import Unit
from ..clock import Backoff
from ..errors import IllegalMove
from ..event import Event
from ..failure import RESTORED, Failure
from ..live import events as live
from ..live.state import Live
from ..value import Value
from . import events as e
lazy from .state import Outbound

type Reducer[E: Event] = Callable[[Outbound, E], Outbound]


class UnknownOutcome(Value, frozen=True):
    """The current unit may have been posted."""

    first_attempt: e.AttemptStarted
    """The earliest attempt that may have posted it. The idempotency window starts there."""
    is_retryable: bool = True
    check_count: int = 0
    is_reconcilable: bool = True


class CheckProgress(Value, frozen=True):
    """The state of the search for one unit or preview. It ends with a verdict, or with a change of status."""

    has_checked_early: bool = False
    """A check before the end of the late-arrival window has found nothing."""
    needs_placeholder: bool = False
    placeholder_count: int = 0
    unconfirmed_placeholders: tuple[e.PlaceholderStarted, ...] = ()
    """The placeholders that may be in the chat."""


def _resume_restore(state: Outbound) -> Outbound:
    if state.deferred_restore is None:
        return state
    return replace(state, restored=state.deferred_restore, deferred_restore=None, may_have_posted_fallback=False)


def _clear_failure_counts(state: Outbound, **fields: object) -> Outbound:
    return replace(state, consecutive_failures=0, counted_failures=0, crashes=0, backoff=None, **fields)


def _advance_unit(state: Outbound) -> Outbound:
    state = _resume_restore(state)
    if state.consecutive_failures or state.unknown_outcome or state.resends:
        state = _clear_failure_counts(state, unknown_outcome=None, resends=0, needs_label=False)
    return replace(state, next_unit_index=state.next_unit_index + 1, failure=state.failure if state.skipped else None)


def _record_parts(state: Outbound, event: e.PartRecorded | e.Found | e.LateReceiptRecorded) -> Outbound:
    posted_at, attempt = event.at, state.attempt
    # A lookup, an operator or a recovered journal can confirm a post long after it was made.
    if attempt is not None and (posted_at > attempt.deadline or isinstance(event, e.Found)):
        posted_at = attempt.at
    return _advance_unit(replace(state, parts=state.parts + event.parts, posted_at=posted_at))


def _record_failure(state: Outbound, failure: Failure, **fields: object) -> Outbound:
    consecutive, counted = state.consecutive_failures + 1, state.counted_failures + failure.counts_as_attempt
    return replace(state, failure=failure, consecutive_failures=consecutive, counted_failures=counted, **fields)


def _reset_retry_budget(state: Outbound, at: float, **fields: object) -> Outbound:
    """Restart the message's lifetime at `at`, and its count of attempts."""
    return _clear_failure_counts(state, expires_at=max(state.expires_at, at + state.intent.expire_after), **fields)


def _update_job(state: Outbound, **fields: object) -> Outbound:
    return replace(state, job=replace(state.job, **fields))


def _enqueue(state: Outbound, at: float, **job_fields: object) -> Outbound:
    if state.live is not None and state.live.is_open:
        raise IllegalMove(f"live message {state.id} cannot be queued before its final is recorded")
    # A message that is submitted after its due time must not overtake those that were queued in the meantime.
    is_scheduled = state.job.is_scheduled and (state.job.is_queued or at < (state.intent.send_at or at))
    return _update_job(state, is_queued=True, is_scheduled=is_scheduled, **job_fields)


def _apply_became_due(state: Outbound, event: e.BecameDue) -> Outbound:
    return _update_job(state, is_scheduled=False, due_version=state.version + 1, after_position=event.after_position)


def _apply_deferred(state: Outbound, event: e.Deferred) -> Outbound:
    if not (state.intent.target_message_id or state.intent.reaction) or state.is_rendered:
        raise IllegalMove(f"deferred requires an unrendered revision or reaction, and {state.id} is not one")
    return _update_job(replace(state, deferral=event), is_deferred=True)


def _mark_restored_units(state: Outbound, units: tuple[Unit, ...]) -> tuple[Unit, ...]:
    """Give the units new idempotency keys, since their rendering depends on previews that a restore may have lost."""
    if state.live is None or not state.live.is_restored:
        return units
    return tuple(replace(unit, is_restored=True) for unit in units)


def _apply_batch_rendered(state: Outbound, event: e.BatchRendered) -> Outbound:
    if state.is_rendered:
        raise IllegalMove(f"message {state.id} is already rendered")
    units = state.units + _mark_restored_units(state, event.units)
    return replace(state, units=units, baseline=event.baseline, is_rendered=True)


def _apply_unit_prepared(state: Outbound, event: e.UnitPrepared) -> Outbound:
    index, unit = state.next_unit_index, replace(state.unit, prepared=event.prepared)
    return replace(state, units=(*state.units[:index], unit, *state.units[index + 1 :]))


def _apply_unit_replaced(state: Outbound, event: e.UnitReplaced) -> Outbound:
    if event.reason == "fallback":
        if state.unknown_outcome:
            raise IllegalMove(f"a fallback requires a known outcome, and message {state.id} may have been posted")
        state = _resume_restore(state)
    replacements = _mark_restored_units(state, event.units) if state.unit.is_restored else event.units
    remaining = enumerate(replacements + state.units[state.next_unit_index + 1 :], state.unit.index)
    units = state.units[: state.next_unit_index] + tuple(replace(unit, index=index) for index, unit in remaining)
    return replace(state, units=units, needs_label=False)


def _apply_attempt_started(state: Outbound, event: e.AttemptStarted) -> Outbound:
    may_be_overtaken = state.may_be_overtaken and state.unit.action != "send"
    return replace(state, attempt=event, backoff=None, may_be_overtaken=may_be_overtaken)


def _apply_unit_skipped(state: Outbound, event: e.UnitSkipped) -> Outbound:
    if state.unit.required or state.unknown_outcome:
        raise IllegalMove(f"unit_skipped requires an optional unit with a known outcome, in message {state.id}")
    return _advance_unit(replace(state, skipped=(*state.skipped, state.next_unit_index), failure=event.failure))


def _set_terminal_failure(state: Outbound, failure: Failure) -> Outbound:
    return replace(state, failure=replace(failure, not_posted=False) if state.may_have_lost_post else failure)


def _apply_failed(state: Outbound, event: e.Failed) -> Outbound:
    return _update_job(_set_terminal_failure(state, event.failure), is_scheduled=False, is_queued=True)


def _apply_attempt_recovered(state: Outbound, event: e.AttemptRecovered) -> Outbound:
    """Count a crash before the write, so that a message which causes it is not retried without limit."""
    return state if event.is_written else replace(state, crashes=state.crashes + 1)


def _apply_retry_scheduled(state: Outbound, event: e.RetryScheduled) -> Outbound:
    return _record_failure(state, event.failure, backoff=Backoff(event.at, event.delay))


def _track_unconfirmed_edit(state: Outbound) -> Outbound:
    is_unconfirmed_edit = state.unknown_outcome is not None and state.unit.action not in ("send", "delete")
    return replace(state, unconfirmed_edit=state.attempt) if is_unconfirmed_edit else state


def _is_placeholder(unit: Unit) -> bool:
    """After a restore, a placeholder may have been edited into the message, so neither a retry nor a search is safe."""
    return unit.action == "send" and unit.is_idempotent


def _apply_outcome_unknown(state: Outbound, event: e.OutcomeUnknown) -> Outbound:
    assert state.attempt is not None
    unknown_outcome = state.unknown_outcome or UnknownOutcome(state.attempt)
    after = _track_unconfirmed_edit(_record_failure(state, event.failure, unknown_outcome=unknown_outcome))
    if event.failure.code == "worker_crashed":
        return replace(after, counted_failures=state.counted_failures, crashes=state.crashes + 1)
    return after


def _apply_restored(state: Outbound, event: e.Restored) -> Outbound:
    """Move the latest attempt to the time of the restore: a retry of it may have been in flight until then."""
    state = _resume_restore(state)
    if (attempt := state.attempt) is not None:
        attempt = replace(attempt, at=event.at, deadline=event.at + attempt.deadline - attempt.at)
        attempt = replace(attempt, monotonic_time=event.monotonic_time, boot_id=event.boot_id)
    backup_at = event.backup_at if state.restored is None else min(event.backup_at, state.restored.backup_at)
    # A rendered batch that edits no preview cannot have turned one into the final.
    if state.live is not None and (state.live.reused_preview_count or not state.is_rendered):
        state = replace(state, live=replace(state.live, is_restored=True))
    if state.unknown_outcome is not None and _is_placeholder(state.unit):
        unknown_outcome = replace(state.unknown_outcome, is_retryable=False, is_reconcilable=False)
        state = replace(state, unknown_outcome=unknown_outcome)
    return _track_unconfirmed_edit(replace(state, restored=replace(event, backup_at=backup_at), attempt=attempt))


def _apply_possibly_sent(state: Outbound, event: e.PossiblySent) -> Outbound:
    """Synthesize the attempts that the ledger has lost: the first at the backup, the last at the restore."""
    if (restored := state.restored) is None or state.unknown_outcome is not None:
        raise IllegalMove(f"possibly_sent requires a restored message with a known outcome, and {state.id} is not one")
    at, unit, index = restored.at, state.unit, state.next_unit_index
    # An operator's decision names an attempt, so two units must not share its number.
    number = state.attempts + (state.attempt is not None and state.attempt.unit != index)
    last = e.AttemptStarted(at, number, index, event.deadline, "", restored.monotonic_time, restored.boot_id)
    # An empty boot id matches no reading, so the idempotency window is measured by the wall clock.
    first_at = min(max(restored.backup_at, state.intent.send_at or 0), at)
    first = replace(last, at=first_at, deadline=first_at + event.deadline - at, boot_id="")
    # Like a placeholder, a preview may have become the message.
    is_traceable = not _is_placeholder(unit) and (unit.action != "send" or state.live is None)
    # If the wall clock was set back past the backup, the idempotency window may have closed.
    is_age_known = unit.action != "send" or restored.backup_at <= at
    unknown_outcome = UnknownOutcome(first, is_retryable=is_traceable and is_age_known, is_reconcilable=is_traceable)
    after = replace(state, attempt=last, unknown_outcome=unknown_outcome, failure=RESTORED, backoff=None)
    return _track_unconfirmed_edit(after)


def _apply_repeat_ruled_out(state: Outbound, event: e.RepeatRuledOut) -> Outbound:
    if state.unknown_outcome is None and state.deferred_restore is not None and state.attempt is not None:
        # The unit's fallback may have been posted, and a lookup of the unit itself does not find that.
        state = replace(_resume_restore(state), unknown_outcome=UnknownOutcome(state.attempt, is_reconcilable=False))
    unknown_outcome = state.unknown_outcome and replace(state.unknown_outcome, is_retryable=False)
    return replace(state, failure=event.failure, unknown_outcome=unknown_outcome, backoff=None)


def _apply_found(state: Outbound, event: e.Found) -> Outbound:
    if event.by is None:
        return _record_parts(state, event)
    after = _record_parts(_reset_retry_budget(state, event.at), event)
    return replace(after, needs_success_hook=after.is_complete and state.job.owner_worker_id is None)


def _apply_proved_not_sent(state: Outbound, event: e.ProvedNotSent) -> Outbound:
    deferred_restore = state.restored or state.deferred_restore
    state = replace(state, may_have_posted_fallback=state.may_have_posted_fallback or event.has_fallback)
    return replace(state, unknown_outcome=None, backoff=None, restored=None, deferred_restore=deferred_restore)


def _apply_check_unresolved(state: Outbound, event: e.CheckUnresolved) -> Outbound:
    assert state.unknown_outcome is not None
    check_count = state.unknown_outcome.check_count + 1
    unknown_outcome = replace(state.unknown_outcome, check_count=check_count, is_reconcilable=not event.is_final)
    return replace(state, unknown_outcome=unknown_outcome, backoff=Backoff(event.at, event.delay))


def _apply_check_deferred(state: Outbound, event: e.CheckDeferred) -> Outbound:
    progress = replace(state.check_progress or CheckProgress(), needs_placeholder=event.needs_placeholder)
    has_checked_early = progress.has_checked_early or not event.needs_placeholder
    return replace(state, check_progress=replace(progress, has_checked_early=has_checked_early))


def _apply_placeholder_started(state: Outbound, event: e.PlaceholderStarted) -> Outbound:
    if (progress := state.check_progress) is None or not progress.needs_placeholder:
        raise IllegalMove(f"no check of message {state.id} has asked for a placeholder")
    placeholders = (*progress.unconfirmed_placeholders, event)
    progress = CheckProgress(progress.has_checked_early, False, progress.placeholder_count + 1, placeholders)
    return replace(state, check_progress=progress)


def _apply_placeholder_removed(state: Outbound, event: e.PlaceholderRemoved) -> Outbound:
    if (progress := state.check_progress) is None or not progress.unconfirmed_placeholders:
        raise IllegalMove(f"message {state.id} has no placeholder to remove")
    placeholders = progress.unconfirmed_placeholders[:-1]
    return replace(state, check_progress=replace(progress, unconfirmed_placeholders=placeholders))


def _apply_held(state: Outbound, event: e.Held) -> Outbound:
    return _update_job(replace(state, may_be_overtaken=True), is_held=True, blocks_partition=event.blocks_partition)


def _apply_resend_chosen(state: Outbound, event: e.ResendChosen) -> Outbound:
    has_lost_attempts = state.has_lost_attempts or state.restored is not None
    state = replace(state, unknown_outcome=None, restored=None, backoff=None, has_lost_attempts=has_lost_attempts)
    if event.by:
        return _reset_retry_budget(state, event.at)
    return replace(state, resends=state.resends + 1, needs_label=True)


def _apply_late_receipt(state: Outbound, event: e.LateReceiptRecorded) -> Outbound:
    if (index := event.parts[0].index) != state.unit.index:
        raise IllegalMove(f"a late receipt must be for the current unit {state.unit.index}, got unit {index}")
    after = _record_parts(state, event)
    if state.status == "failed":
        # The message had left its partition, and now returns to the back of it.
        return replace(after, may_be_overtaken=True)
    # The remaining units of a cancelled message stay unsent, so its result keeps the reason.
    return replace(after, failure=state.failure) if state.status == "cancelled" and not after.is_complete else after


def _apply_receipt_amended(state: Outbound, event: e.ReceiptAmended) -> Outbound:
    amended_index = event.parts[0].index
    other_parts = tuple(part for part in state.parts if part.index != amended_index)
    parts = tuple(sorted(other_parts + event.parts, key=lambda part: part.index))
    skipped = tuple(index for index in state.skipped if index != amended_index)
    failure = state.failure if skipped or not state.is_complete else None
    return replace(state, parts=parts, skipped=skipped, failure=failure, posted_at=state.posted_at or event.at)


def _apply_cancelled(state: Outbound, event: e.Cancelled) -> Outbound:
    failure = Failure("cancelled", f"cancelled by {event.by}", not_posted=state.has_known_outcome)
    return _set_terminal_failure(state, failure)


def _apply_delivery_reported(state: Outbound, event: e.DeliveryReported) -> Outbound:
    deliveries, get_rank = dict(state.deliveries), e.DELIVERY_RANK.__getitem__
    deliveries[event.platform_id] = max(event.delivery, deliveries.get(event.platform_id, event.delivery), key=get_rank)
    if event.delivery == "undeliverable":
        state = replace(state, undeliverable_reason=event.detail)
    return replace(state, deliveries=tuple(deliveries.items()), delivery=min(deliveries.values(), key=get_rank))


def _apply_live_opened(state: Outbound, event: live.LiveOpened) -> Outbound:
    if state.live is not None:
        raise IllegalMove(f"message {state.id} is already live")
    return replace(state, live=Live(event.mode, event.has_final_content, is_restored=state.restored is not None))


def _apply_live_taken_over(state: Outbound, event: live.LiveTakenOver) -> Outbound:
    return _update_job(replace(state, failure=None), owner_worker_id=event.owner_worker_id, is_queued=False)


def _apply_previews_abandoned(state: Outbound, event: live.PreviewsAbandoned) -> Outbound:
    # The old units keep their indexes, so that no new unit gets the idempotency key of an old one.
    return replace(_advance_unit(state), units=state.units[: state.next_unit_index + 1], parts=(), is_rendered=False)


def _apply_live_interrupted(state: Outbound, event: live.LiveInterrupted) -> Outbound:
    failure = Failure("cancelled", f"interrupted: {event.reason}", not_posted=True)
    return _update_job(_set_terminal_failure(state, failure), owner_worker_id=None)


def _register[E: Event](event_type: type[E], reducer: Reducer[E]) -> None:
    REDUCERS[event_type] = reducer


REDUCERS: dict[type[Event], Reducer[Any]] = {}
_register(e.Queued, lambda state, event: _enqueue(state, event.at))
_register(e.Released, lambda state, event: _enqueue(state, event.at, owner_worker_id=None))
_register(e.BecameDue, _apply_became_due)
_register(e.Deferred, _apply_deferred)
_register(e.DeferralEnded, lambda state, _: _update_job(state, is_deferred=False))
_register(e.BatchRendered, _apply_batch_rendered)
_register(e.UnitPrepared, _apply_unit_prepared)
_register(e.UnitReplaced, _apply_unit_replaced)
_register(e.Rerouted, lambda state, event: replace(state, target=event.target))
_register(e.AttemptStarted, _apply_attempt_started)
_register(e.AttemptRecovered, _apply_attempt_recovered)
_register(e.PartRecorded, _record_parts)
_register(e.UnitSkipped, _apply_unit_skipped)
_register(e.RetryScheduled, _apply_retry_scheduled)
_register(e.Failed, _apply_failed)
_register(e.OutcomeUnknown, _apply_outcome_unknown)
_register(e.Restored, _apply_restored)
_register(e.PossiblySent, _apply_possibly_sent)
_register(e.RepeatRuledOut, _apply_repeat_ruled_out)
_register(e.RepeatAllowed, lambda state, event: replace(state, backoff=Backoff(event.at, event.delay)))
_register(e.Found, _apply_found)
_register(e.ProvedNotSent, _apply_proved_not_sent)
_register(e.CheckUnresolved, _apply_check_unresolved)
_register(e.CheckDeferred, _apply_check_deferred)
_register(e.PlaceholderStarted, _apply_placeholder_started)
_register(e.PlaceholderRemoved, _apply_placeholder_removed)
_register(e.Held, _apply_held)
_register(e.LateArrivalWindowEnded, lambda state, _: _update_job(state, blocks_partition=False))
_register(e.Overtaken, lambda state, _: replace(state, may_be_overtaken=False))
_register(e.ResendChosen, _apply_resend_chosen)
_register(e.LateReceiptRecorded, _apply_late_receipt)
_register(e.ReceiptAmended, _apply_receipt_amended)
_register(e.DuplicateRecorded, lambda state, event: replace(state, duplicates=state.duplicates + event.parts))
_register(e.Suppressed, lambda state, _: replace(state, is_suppressed=True))
_register(e.CancellationRequested, lambda state, event: replace(state, cancellation_requested_by=event.by))
_register(e.Cancelled, _apply_cancelled)
_register(e.Retried, lambda state, event: _reset_retry_budget(state, event.at, failure=None))
_register(e.DeliveryReported, _apply_delivery_reported)
_register(e.UndeliverableDismissed, lambda state, event: replace(state, undeliverable_dismissed_by=event.by))
_register(e.Acked, lambda state, _: replace(state, job=replace(state.job, is_acked=True), needs_success_hook=False))
_register(live.LiveOpened, _apply_live_opened)
_register(live.LiveTakenOver, _apply_live_taken_over)
_register(live.FinalRecorded, lambda state, event: _reset_retry_budget(state, event.at, intent=event.intent))
_register(live.PreviewsAbandoned, _apply_previews_abandoned)
_register(live.PreviewSought, lambda state, _: replace(state, check_progress=None))
_register(live.LiveInterrupted, _apply_live_interrupted)
