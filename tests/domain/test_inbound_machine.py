import pytest

from sendledger.domain.inbound import commands, events, steps
from sendledger.domain.inbound.transitions import INBOUND_STATUSES
from sendledger.testkit.machines.inbound import InboundMachine
from tests.domain.machines import assert_machine_covers, assert_machine_fails


def test_inbound_invariants_hold_in_every_status():
    rare_events = [events.Answered, events.WaitEnded, events.Retried, events.HandedOver, events.Nacked]
    rare_events += [events.StepCompleted, events.StepFailed, events.StepHeld, events.StepCleared]
    rare_events += [events.QuestionWithdrawn]
    assert_machine_covers(InboundMachine, INBOUND_STATUSES, [event.TOPIC for event in rare_events])


@pytest.mark.parametrize(
    ("command", "replacement", "expected_error"),
    [
        ("create_crash_event", events.HandedOver, "miscounted"),
        ("finish", lambda state, final_event: [final_event], "an ack is"),
    ],
)
def test_machine_detects_faulty_command(monkeypatch, command, replacement, expected_error):
    monkeypatch.setattr(commands, command, replacement)
    assert_machine_fails(InboundMachine, match=expected_error)


def test_machine_detects_second_call_of_interrupted_step(monkeypatch):
    choose_step_action = steps.choose_step_action
    monkeypatch.setattr(
        steps,
        "choose_step_action",
        lambda step, **_: choose_step_action(step, is_idempotent=True).replace("reconcile", "run"),
    )
    assert_machine_fails(InboundMachine, match="runs twice")
