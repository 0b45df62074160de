from msgspec.structs import replace

from sendledger.domain.outbound import decider, events, state, unknown_outcome_policy
from sendledger.domain.outbound.transitions import OUTBOUND, STATUSES
from sendledger.testkit.machines.outbound import OutboundMachine
from tests.domain.machines import assert_machine_covers, assert_machine_fails


def test_outbound_invariants_hold_in_every_status():
    rare_events = [events.LateReceiptRecorded, events.UnitSkipped, events.Retried, events.Held, events.Found]
    assert_machine_covers(OutboundMachine, STATUSES, [event.TOPIC for event in rare_events])


def test_machine_detects_discarded_unknown_outcome(monkeypatch):
    monkeypatch.setitem(state.REDUCERS, events.RepeatAllowed, lambda before, _: replace(before, unknown_outcome=None))
    assert_machine_fails(OutboundMachine, match="unknown_outcome is wrong")


def test_machine_detects_retry_outside_idempotency_window(monkeypatch):
    monkeypatch.setattr(
        unknown_outcome_policy,
        "get_blocking_failure",
        lambda before, now, _, options: unknown_outcome_policy._get_limit_failure(before, now, options),
    )
    assert_machine_fails(OutboundMachine, match="outside the idempotency window")


def test_machine_detects_decider_that_resends_instead_of_holding(monkeypatch):
    def decide_next_action(before, observation, policy):
        return original(before, observation, policy._replace(options=replace(policy.options, on_unknown="resend")))

    original = decider.decide_next_action
    monkeypatch.setattr(decider, "decide_next_action", decide_next_action)
    assert_machine_fails(OutboundMachine, match="on_unknown")


def test_machine_detects_lookup_that_disagrees_with_oracle(monkeypatch):
    def select_target_state(transitions, after):
        return "pending" if transitions[0].trigger == events.PartRecorded.TOPIC else original(transitions, after)

    original = OUTBOUND.select_target_state
    monkeypatch.setattr(OUTBOUND, "select_target_state", select_target_state)
    assert_machine_fails(OutboundMachine, match="the table gives")
