"""Unit tests of the retry policy, the unknown-outcome policy and late receipts."""

import pytest

from sendledger.domain.batch import Unit
from sendledger.domain.capabilities import Capabilities
from sendledger.domain.clock import ClockReading
from sendledger.domain.content import Body
from sendledger.domain.errors import IllegalMove
from sendledger.domain.failure import WORKER_CRASHED, Failure
from sendledger.domain.options import ChannelOptions
from sendledger.domain.outbound import events as e
from sendledger.domain.outbound import operator_commands, retry_policy, unknown_outcome_policy
from sendledger.domain.outbound.intent import Intent
from sendledger.domain.outbound.result import build_send_result
from sendledger.domain.outbound.state import IntentRecorded
from sendledger.domain.receipt import ReceiptPart
from sendledger.domain.target import Target
from sendledger.store.changeset import Changeset

OPTIONS = ChannelOptions(timeout=30, settle=5, max_attempts=2)
IDEMPOTENT = Capabilities(text_limit=9, idempotency_window=100)


def read_clock(seconds, wall=None, boot_id="boot"):
    return ClockReading(seconds if wall is None else wall, seconds, boot_id)


def apply_events(state, *events):
    return Changeset(state, events).after


def start_attempt(state):
    return apply_events(state, retry_policy.create_attempt_event(state, read_clock(0), OPTIONS.timeout, "worker"))


def create_sending(units=1, **intent_fields):
    intent = Intent("qa", "a", Target("direct", "a"), Body("hi"), 1000, **intent_fields)
    state = IntentRecorded(0, intent).create_state("id", 1)
    return start_attempt(apply_events(state, retry_policy.create_batch_event(state, [Unit(text="hi")] * units, 0)))


def reject_attempt(state, kind, **details):
    failure = Failure(kind, "rejected", not_posted=True, **details)
    return apply_events(state, *retry_policy.decide_on_failure(state, state.attempt, failure, 0, OPTIONS, 0))


def create_unknown(**kwargs):
    return apply_events(create_sending(**kwargs), e.OutcomeUnknown(0, WORKER_CRASHED))


def record_receipt(state, id, attempt=1, unit=0):
    parts = retry_policy.annotate_receipt_parts([ReceiptPart(id)], state.units[unit], attempt)
    return apply_events(state, *retry_policy.decide_on_success(state, parts, 7))


@pytest.mark.parametrize(
    ("status", "kinds"),
    [
        ("pending", ["transient", "rate_limit", "auth", "cancelled"]),
        ("failed", ["permission", "not_found", "invalid_payload"]),
        ("unknown_after_send", ["conflict"]),
    ],
)
def test_failure_kind_determines_status(status, kinds):
    assert {reject_attempt(create_sending(), kind).status for kind in kinds} == {status}


@pytest.mark.parametrize(
    ("kind", "outage", "status"),
    [("transient", False, "failed"), ("transient", True, "pending"), ("rate_limit", False, "pending")],
)
def test_outages_and_rate_limits_do_not_count_as_attempts(kind, outage, status):
    assert (
        reject_attempt(start_attempt(reject_attempt(create_sending(), kind, outage=outage)), kind, outage=outage).status
        == status
    )


def test_retry_honours_retry_after():
    assert reject_attempt(create_sending(), "rate_limit", retry_after=42).backoff.seconds >= 42


def test_possibly_sent_unit_stays_unknown_after_rejection_or_expiry():
    retrying = apply_events(create_unknown(), e.RepeatAllowed(0, 0))
    assert reject_attempt(start_attempt(retrying), "permission").status == "unknown_after_send"
    expiry = unknown_outcome_policy.get_blocking_failure(retrying, read_clock(1000), IDEMPOTENT, OPTIONS)
    assert (
        apply_events(retrying, retry_policy.create_terminal_event(retrying, expiry, 1000)).status
        == "unknown_after_send"
    )


@pytest.mark.parametrize(
    ("now", "recovery_action"),
    [
        (read_clock(64), "retry"),
        (read_clock(65), "hold"),
        (read_clock(65, wall=1), "hold"),
        (read_clock(1, wall=-5, boot_id="next boot"), "hold"),
    ],
)
def test_retry_must_fit_idempotency_window_by_monotonic_clock(now, recovery_action):
    assert unknown_outcome_policy.choose_recovery_action(create_unknown(), now, IDEMPOTENT, OPTIONS) == recovery_action


def test_clock_step_does_not_shorten_late_arrival_wait():
    attempt, get_wait = create_unknown().attempt, unknown_outcome_policy.get_remaining_late_arrival_wait
    assert get_wait(attempt, read_clock(10, wall=9999), read_clock(10), OPTIONS) == 25
    rebooted = read_clock(500, wall=9999, boot_id="next boot")
    assert get_wait(attempt, rebooted, rebooted, OPTIONS) == 35


def test_reconciliation_and_resends_are_bounded():
    capabilities = Capabilities(text_limit=9, reconcile=True)
    options = ChannelOptions(on_unknown="resend", max_checks=1, max_resends=1)
    reconciled = apply_events(create_unknown(), e.CheckUnresolved(0, "", 0))
    resent = start_attempt(apply_events(reconciled, e.ResendChosen(0)))
    reconciled_again = apply_events(resent, e.OutcomeUnknown(0, WORKER_CRASHED), e.CheckUnresolved(0, "", 0))
    for state, expected in [(create_unknown(), "reconcile"), (reconciled, "resend"), (reconciled_again, "hold")]:
        assert unknown_outcome_policy.choose_recovery_action(state, read_clock(50), capabilities, options) == expected


def test_operator_retry_restarts_lifetime():
    failed = reject_attempt(create_sending(), "permission")
    assert apply_events(failed, *operator_commands.retry(failed, 5000, "ann")).expires_at == 6000


def test_resolving_a_stale_attempt_is_rejected():
    second = apply_events(
        start_attempt(apply_events(create_unknown(), e.ResendChosen(0))), e.OutcomeUnknown(0, WORKER_CRASHED)
    )
    with pytest.raises(IllegalMove, match="not the latest attempt"):
        operator_commands.resolve(second, 0, "ann", sent=False, attempt=1)


def test_late_receipt_resolves_unit_and_second_receipt_is_duplicate():
    state = record_receipt(
        record_receipt(start_attempt(apply_events(create_unknown(), e.ResendChosen(0))), "first"), "second", attempt=2
    )
    assert state.receipt.platform_ids == ("first",)
    assert [part.platform_id for part in state.duplicates] == ["second"]


def test_late_receipt_keeps_message_cancelled():
    state = record_receipt(apply_events(create_unknown(units=2), e.Cancelled(0, "ann")), "late")
    result = build_send_result(state)
    assert (state.status, result.status, result.receipt.primary_id) == ("cancelled", "partial_failed", "late")
    assert result.failure.kind == "cancelled"


def test_late_receipt_for_skipped_unit_sets_sent_at_and_clears_failure():
    resent = start_attempt(apply_events(create_unknown(units=2, atomicity="best_effort_parts"), e.ResendChosen(0)))
    skipped = reject_attempt(resent, "permission")
    assert record_receipt(skipped, "late").receipt.sent_at == 7
    result = build_send_result(
        record_receipt(record_receipt(start_attempt(skipped), "next", attempt=3, unit=1), "late")
    )
    assert (result.status, result.failure, result.receipt.platform_ids) == ("sent", None, ("late", "next"))


def test_cancelled_message_with_skipped_unit_stays_partial_after_late_receipt():
    last = start_attempt(reject_attempt(create_sending(units=2, atomicity="best_effort_parts"), "permission"))
    cancelled = apply_events(last, e.OutcomeUnknown(0, WORKER_CRASHED), e.Cancelled(0, "ann"))
    assert build_send_result(record_receipt(cancelled, "late", attempt=2, unit=1)).status == "partial_failed"


def test_batch_fails_if_all_optional_units_fail():
    first_skipped = reject_attempt(create_sending(units=2, atomicity="best_effort_parts"), "permission")
    assert build_send_result(reject_attempt(start_attempt(first_skipped), "permission")).status == "failed"


def test_second_render_is_rejected():
    with pytest.raises(IllegalMove):
        record_receipt(create_sending(units=2), "first").apply(e.BatchRendered(0, (Unit(),)))


def test_five_crashes_count_as_one_attempt():
    state, retries = create_unknown(), []
    while (
        recovery_action := unknown_outcome_policy.choose_recovery_action(state, read_clock(0), IDEMPOTENT, OPTIONS)
    ) == "retry":
        retries.append(recovery_action)
        state = apply_events(
            start_attempt(apply_events(state, e.RepeatAllowed(0, 0))), e.OutcomeUnknown(0, WORKER_CRASHED)
        )
    assert (len(retries) + 1, recovery_action) == (5 * OPTIONS.max_attempts, "hold")
