import random

import pytest
from msgspec.structs import replace

from sendledger.domain.actions import Done
from sendledger.domain.inbound import commands, decider, events, questions, steps
from sendledger.testkit.exhaustive import Bounds, check_scenario
from sendledger.testkit.exhaustive.bounds import INBOUND_SCENARIOS
from sendledger.testkit.exhaustive.inbound import InboundModel
from sendledger.testkit.exhaustive.inbound_state import InboundSystemState
from sendledger.testkit.machines.base import DeciderMachine
from sendledger.testkit.machines.inbound import InboundMachine
from tests.testkit.test_deliberate_bugs import wrap

MANUAL_ACK, APPROVAL = INBOUND_SCENARIOS


def ignore_cancellation(original, state, *arguments):
    return original(replace(state, cancelled_by=None), *arguments)


def accept_late_answer(original, state, answer):
    return original(state, replace(answer, at=-10.0))


def ignore_attempt_number(original, state, attempt):
    return original(state, state.attempts)


def always_ack(original, state, event):
    return [event, *commands.ack(state, event.at)]


def ignore_crash(original, at):
    return events.HandedOver(at)


def never_resume(original, state, *arguments):
    return Done() if state.status == "waiting" else original(state, *arguments)


def omit_retry_after_late_result(original, state, completion):
    return [completion]


@pytest.mark.parametrize(
    ("module", "function_name", "wrapper", "scenario", "violation"),
    [
        (decider, "decide_next_action", ignore_cancellation, MANUAL_ACK, "P12: a cancelled turn continues"),
        (decider, "decide_next_action", never_resume, APPROVAL, "P2: unexpected action"),
        (questions, "record_answer", accept_late_answer, APPROVAL, "P12: an invalid answer"),
        (commands, "is_running", ignore_attempt_number, MANUAL_ACK, "P6: a stale attempt"),
        (commands, "finish", always_ack, MANUAL_ACK, "P6: an ack"),
        (commands, "create_crash_event", ignore_crash, MANUAL_ACK, "P2: attempts are miscounted"),
        (steps, "complete_step", omit_retry_after_late_result, MANUAL_ACK, "P2: the job is done"),
    ],
)
def test_check_detects_faulty_decision(module, function_name, wrapper, scenario, violation, monkeypatch):
    wrap(monkeypatch, module, function_name, wrapper)

    assert check_scenario(scenario, Bounds()).counterexample.violation.startswith(violation)


def test_counterexample_is_a_shortest_path(monkeypatch):
    monkeypatch.setattr(
        steps, "choose_step_action", lambda step, **_: "return_result" if step and step.completion else "run"
    )

    assert check_scenario(MANUAL_ACK, Bounds()).counterexample.steps == (
        "the owner decides: handler_started (handling)",
        "the handler reaches the step refund: step_started (handling)",
        "the step refund raises: step_failed (handling)",
        "the handler reaches the step refund",
    )


def test_invariants_hold_with_two_faults_and_two_commands():
    assert check_scenario(MANUAL_ACK, Bounds(faults=2, commands=2)).counterexample is None


@pytest.mark.parametrize("bound", ["workers", "faults", "commands"])
def test_each_bound_adds_states(bound):
    bounds = Bounds(workers=1, faults=1, commands=0)
    larger_bounds = replace(bounds, **{bound: getattr(bounds, bound) + 1})

    assert check_scenario(MANUAL_ACK, bounds).state_count < check_scenario(MANUAL_ACK, larger_bounds).state_count


def test_system_state_has_every_attribute_of_the_machine():
    base_machine = InboundMachine.__new__(InboundMachine)
    DeciderMachine.__init__(base_machine)

    assert vars(InboundMachine()).keys() - vars(base_machine).keys() <= set(InboundSystemState._fields)


@pytest.mark.parametrize("scenario", INBOUND_SCENARIOS)
def test_abstraction_preserves_steps(scenario):
    """Random paths are never abstracted, and each of their states must behave like its abstraction."""
    generator, model = random.Random(scenario.name), InboundModel(scenario, Bounds())

    def list_steps(state):
        return [*model.iter_normal_steps(state), *model.iter_faults(state), *model.iter_commands(state)]

    def list_successors(state):
        return {model.abstract_state(step.perform()) for step in list_steps(state)}

    for _ in range(60):
        state = model.create_initial_state()
        for _ in range(20):
            assert list_successors(state) == list_successors(model.abstract_state(state))
            successors = [step.perform() for step in list_steps(state)]
            state = generator.choice(
                [successor for successor in successors if successor.last_events and not successor.is_finished]
                or successors
            )
