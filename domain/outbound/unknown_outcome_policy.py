"""The recovery policy for an unknown outcome: retry if that is idempotent, else reconcile, else resend or hold."""

from typing import Literal

from ..actions import RecordedCall
from ..capabilities import Capabilities
from ..clock import ClockReading
from ..failure import RESTORED, Failure
from ..options import ChannelOptions
from .state import Outbound

type RecoveryAction = Literal["retry", "reconcile", "resend", "hold", "cancel"]

CRASHES_PER_ATTEMPT = 5
"""A crash is seldom caused by the message, so this many crashes count as one attempt."""


def choose_recovery_action(
    state: Outbound, now: ClockReading, capabilities: Capabilities, options: ChannelOptions
) -> RecoveryAction:
    assert state.unknown_outcome is not None
    unknown_outcome, unit = state.unknown_outcome, state.unit
    has_checks_left = unknown_outcome.is_reconcilable and unknown_outcome.check_count < options.max_checks
    # A chat's history omits ephemeral messages.
    is_in_history = unit.action == "send" and state.intent.body.visible_to is None
    can_reconcile = capabilities.reconcile and has_checks_left and is_in_history
    can_retry = unknown_outcome.is_retryable and get_blocking_failure(state, now, capabilities, options) is None
    # A repeated placeholder does no harm, but the first one would stay in the chat.
    if can_retry and not (can_reconcile and unit.is_idempotent):
        return "retry"
    if can_reconcile:
        return "reconcile"
    if state.intent.reaction is not None:
        return "cancel"
    allows_resend = options.get_unknown_policy(state.intent.relation_kind) == "resend"
    if allows_resend and state.resends < options.max_resends and _get_limit_failure(state, now, options) is None:
        return "resend"
    return "hold"


def requires_late_arrival_wait(state: Outbound, recovery_action: RecoveryAction, *, is_durable: bool) -> bool:
    """Return whether `recovery_action` must wait until the unconfirmed request can no longer take effect."""
    if state.unit.action not in ("send", "delete"):
        # A late edit or reaction could overwrite a later one. That one waits instead, if the ledger has this one.
        return not is_durable and recovery_action != "hold"
    return recovery_action == "resend"


def get_remaining_late_arrival_wait(
    call: RecordedCall, now: ClockReading, first_seen_at: ClockReading, options: ChannelOptions
) -> float:
    return call.deadline - call.at + options.settle - now.min_elapsed_since(call.clock_reading, first_seen_at)


def is_within_idempotency_window(
    first_attempt: ClockReading, now: ClockReading, capabilities: Capabilities, options: ChannelOptions
) -> bool:
    """Return whether a retry that starts `now` is certain to arrive while the platform still deduplicates its key."""
    window = capabilities.idempotency_window
    return window == float("inf") or now.max_elapsed_since(first_attempt) + options.timeout + options.settle < window


def get_blocking_failure(
    state: Outbound, now: ClockReading, capabilities: Capabilities, options: ChannelOptions
) -> Failure | None:
    """Return the reason why no attempt may start `now`, or None. It is checked before every attempt."""
    if failure := _get_limit_failure(state, now, options):
        return failure
    if state.unknown_outcome is None:
        return None
    if not state.unknown_outcome.is_retryable:
        return RESTORED
    if state.unit.action != "send" or state.unit.is_idempotent:
        return None
    if is_within_idempotency_window(state.unknown_outcome.first_attempt.clock_reading, now, capabilities, options):
        return None
    return Failure("unknown", "the platform's idempotency window has closed")


def _get_limit_failure(state: Outbound, now: ClockReading, options: ChannelOptions) -> Failure | None:
    if state.get_remaining_lifetime(now) <= 0:
        reason = "expired before it could be sent"
    elif state.counted_failures + state.crashes // CRASHES_PER_ATTEMPT >= options.max_attempts:
        reason = f"gave up after {state.counted_failures + state.crashes} attempts"
    else:
        return None
    detail = reason if state.failure is None else f"{reason}; last failure: {state.failure}"
    return Failure("cancelled", detail, not_posted=state.unknown_outcome is None)
