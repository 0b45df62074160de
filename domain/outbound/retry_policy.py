"""The retry policy: converts the start and the result of a send attempt into events."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..actions import UnitRules
from ..batch import Unit
from ..clock import ClockReading
from ..event import Event
from ..failure import Failure
from ..live.events import PreviewsAbandoned
from ..options import ChannelOptions
from ..receipt import REACTION_ACTIONS, ReceiptPart
from . import events as e
from .state import Outbound

MAX_SPLIT_COUNT = 4
"""One split each for an album, a caption, URL buttons and other buttons."""


def create_batch_event(state: Outbound, units: Sequence[Unit], at: float) -> Event:
    """Return the event that fixes the list of units, before the first call."""
    if not units:
        return e.Suppressed(at, "nothing visible to send")
    if state.intent.atomicity == "best_effort_parts":
        # Previews are removed after the final, so none of the text that replaces them may be skipped.
        has_previews = state.live is not None and bool(state.live.previews)
        units = [replace(unit, required=unit.is_idempotent or (has_previews and bool(unit.text))) for unit in units]
    if len(units) > 1 or state.next_unit_index:
        units = [replace(unit, index=index) for index, unit in enumerate(units, state.next_unit_index)]
    return e.BatchRendered(at, tuple(units))


def create_attempt_event(state: Outbound, now: ClockReading, timeout: float, worker_id: str) -> e.AttemptStarted:
    number, index, deadline = state.attempts + 1, state.next_unit_index, now.wall + timeout
    return e.AttemptStarted(now.wall, number, index, deadline, worker_id, now.monotonic_time, now.boot_id)


def annotate_receipt_parts(parts: Sequence[ReceiptPart], unit: Unit, attempt: int) -> tuple[ReceiptPart, ...]:
    """Add the unit's fields and the attempt number to `parts`. Empty `parts` give one part without an id."""
    captioned = unit.kind in ("media", "voice") and bool(unit.text)
    is_link = unit.substitute_for == "attachment"
    has_controls = bool(unit.buttons or unit.native) and unit.kind != "text" and not (captioned or unit.poll)
    first, *others = (
        replace(
            part,
            kind=unit.kind,
            index=unit.index,
            attempt=attempt,
            action=unit.action,
            captioned=captioned,
            is_attachment_link=is_link,
            has_controls=has_controls,
        )
        for part in parts or [ReceiptPart()]
    )
    return first, *((replace(part, captioned=False) for part in others) if unit.album else others)


def decide_on_success(state: Outbound, parts: tuple[ReceiptPart, ...], at: float) -> list[Event]:
    """Return the events for a receipt. It is accepted in any status and from any worker."""
    index, attempt = parts[0].index, parts[0].attempt
    if state.status == "sending" and (state.attempts, state.next_unit_index) == (attempt, index):
        return [e.PartRecorded(at, parts)]
    if index == state.next_unit_index:
        return [e.LateReceiptRecorded(at, parts)]
    recorded_parts = [part for part in state.parts + state.duplicates if part.index == index]
    recorded_ids = {part.platform_id for part in recorded_parts} - {None}
    ids = {part.platform_id for part in parts} - {None}
    is_same_attempt = any(part.attempt == attempt for part in recorded_parts)
    if ids <= recorded_ids and (ids or is_same_attempt):
        return []
    if not recorded_parts or (is_same_attempt and not recorded_ids):
        return [e.ReceiptAmended(at, parts)]
    return [e.DuplicateRecorded(at, parts)]


def decide_on_failure(
    state: Outbound,
    attempt: e.AttemptStarted,
    failure: Failure,
    at: float,
    options: ChannelOptions,
    jitter: float,
    fallback: Sequence[Unit] = (),
) -> list[Event]:
    if state.status != "sending" or state.attempt != attempt:
        return _decide_on_late_failure(state, attempt, failure, at)
    if failure.is_ambiguous:
        return [e.OutcomeUnknown(at, failure)]
    return decide_on_rejection(state, failure, at, options, jitter, fallback)


def decide_on_rejection(
    state: Outbound, failure: Failure, at: float, options: ChannelOptions, jitter: float, fallback: Sequence[Unit]
) -> list[Event]:
    """Return the events for an attempt or a prepare step that provably posted nothing."""
    has_attempts_left = state.counted_failures + failure.counts_as_attempt < options.max_attempts
    if failure.is_retryable and (has_attempts_left or not failure.counts_as_attempt):
        return [e.RetryScheduled(at, failure, compute_retry_delay(state, failure, options, jitter))]
    if state.live is not None and state.live.reused_preview_count and state.unit.action == "edit":
        return [PreviewsAbandoned(at, failure)]
    if state.unknown_outcome is not None:
        return [e.RepeatRuledOut(at, failure)]
    if failure.new_target is not None and has_attempts_left:
        return [e.RetryScheduled(at, failure, 0.0), e.Rerouted(at, failure.new_target)]
    if fallback:
        return [e.RetryScheduled(at, failure, 0.0), e.UnitReplaced(at, "fallback", tuple(fallback))]
    # Skipping the last unit with nothing posted would report a total failure as "sent".
    if not state.unit.required and (state.parts or state.next_unit_index + 1 < len(state.units)):
        return [e.UnitSkipped(at, failure)]
    has_unsent_text = any(unit.text and not unit.substitute_for for unit in state.units[state.next_unit_index :])
    replaces_previews = bool(state.live and state.parts) and not has_unsent_text
    return [create_terminal_event(state, failure, at, replaces_previews=replaces_previews)]


def plan_replacement(unit: Unit, failure: Failure, rules: UnitRules) -> list[Unit]:
    """Return the units to try in place of a rejected `unit`: its simplified form once, and otherwise its parts."""
    if unit.action in REACTION_ACTIONS:
        return []
    # A chat can forbid media and still allow text.
    is_media_forbidden = failure.kind == "permission" and unit.attachment is not None and bool(unit.text)
    if failure.is_ambiguous or not (failure.kind == "invalid_payload" or is_media_forbidden):
        return []
    can_simplify = not (unit.fallback or unit.album or is_media_forbidden)
    if can_simplify and (units := rules.render_fallback(unit)):
        is_fallback, split_count = True, unit.split_count
    else:
        units = rules.split_rejected(unit) if unit.split_count < MAX_SPLIT_COUNT else ()
        is_fallback, split_count = unit.fallback, unit.split_count + 1
    return [replace(item, fallback=is_fallback, split_count=split_count, required=unit.required) for item in units]


def compute_retry_delay(state: Outbound, failure: Failure, options: ChannelOptions, jitter: float) -> float:
    if failure.retry_after is not None:
        return failure.retry_after + jitter * min(options.backoff, failure.retry_after / 10)
    if failure.kind in ("auth", "cancelled"):
        return 0.0
    # During an outage the circuit breaker backs off instead, so that all messages resume when it closes.
    return options.compute_backoff(0 if failure.outage else state.consecutive_failures, jitter)


def create_terminal_event(state: Outbound, failure: Failure, at: float, *, replaces_previews: bool = False) -> Event:
    """Return `Failed`, or `RepeatRuledOut` if an earlier attempt may have posted this unit or its fallback."""
    if state.unknown_outcome is not None or state.may_have_posted_fallback:
        return e.RepeatRuledOut(at, failure)
    return e.Failed(at, failure, replaces_previews)


def create_absence_event(state: Outbound, at: float, rules: UnitRules) -> e.ProvedNotSent:
    """Return the event for a lookup that has proved the current unit absent."""
    is_restored = state.restored is not None or state.deferred_restore is not None
    rejection = Failure("invalid_payload", "", not_posted=True)
    return e.ProvedNotSent(at, has_fallback=is_restored and bool(plan_replacement(state.unit, rejection, rules)))


def _decide_on_late_failure(state: Outbound, attempt: e.AttemptStarted, failure: Failure, at: float) -> list[Event]:
    """Resolve an unknown outcome by a stalled worker's late rejection, if no other attempt can have posted."""
    is_only_attempt = (
        state.unknown_outcome is not None and state.unknown_outcome.first_attempt == attempt == state.attempt
    )
    if state.status == "unknown_after_send" and is_only_attempt and not failure.is_ambiguous:
        return [e.ProvedNotSent(at)]
    return []
