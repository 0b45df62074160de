import random

import pytest
from msgspec.structs import replace

from sendledger.domain.actions import Append, Sleep
from sendledger.domain.live.state import Live, Preview
from sendledger.domain.outbound import decider, events, retry_policy, unknown_outcome_policy
from sendledger.domain.outbound.reducers import REDUCERS
from sendledger.testkit.exhaustive import SCENARIOS, Bounds, check_scenario
from sendledger.testkit.exhaustive.bounds import SEND_SCENARIOS
from sendledger.testkit.exhaustive.outbound import OutboundModel
from tests.testkit.test_deliberate_bugs import BUGS, wrap
from tests.testkit.test_simulation import run_command

SCENARIOS_BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}
BUGS_BY_NAME = {bug.id: bug.values[0] for bug in BUGS}
BUGS_WITHIN_BOUNDS = [
    ("treat_unknown_outcome_as_failed", "neither, hold", "P2"),
    ("resend_instead_of_holding", "neither, hold", "P3"),
    ("retry_from_first_unit", "neither, hold", ("P3", "the result")),
    ("discard_unknown_outcome", "permanent key, hold", "P2"),
    ("reconcile_inside_late_arrival_window", "reconciliation, hold", ("P2", "P4")),
    ("retry_after_idempotency_window", "expiring key, hold", "P4"),
    ("use_one_partition_per_message", "neither, hold", "P5"),
    ("ignore_late_arrival_window_at_hold", "neither, hold", "P5"),
    ("omit_interrupted_marker", "live, reconciliation", "P7"),
    ("delete_interrupted_preview", "live, reconciliation", "P7"),
    ("finalize_without_required_hooks", "neither, hold", "P10"),
    ("rerun_step_with_unknown_outcome", "inbound, manual ack", "P12: a step that is not idempotent"),
    ("reuse_approval_of_other_wording", "inbound, approval", "P12: the handler"),
]


def find_counterexample(scenario_name, **bounds):
    return check_scenario(SCENARIOS_BY_NAME[scenario_name], Bounds(**bounds)).counterexample


@pytest.mark.parametrize("name", SCENARIOS_BY_NAME)
def test_invariants_hold_with_one_fault(name):
    assert find_counterexample(name, faults=1, commands=int(not name.startswith("live"))) is None


def test_invariants_hold_with_two_faults():
    assert find_counterexample("neither, resend", faults=2) is None


@pytest.mark.parametrize("bound", ["parts", "workers", "faults", "commands"])
def test_each_bound_adds_states(bound):
    scenario, bounds = SCENARIOS_BY_NAME["neither, hold"], Bounds(parts=1, workers=1, faults=1, commands=0)
    larger_bounds = replace(bounds, **{bound: getattr(bounds, bound) + 1})

    assert check_scenario(scenario, bounds).state_count < check_scenario(scenario, larger_bounds).state_count


@pytest.mark.parametrize(("bug_name", "scenario_name", "invariants"), BUGS_WITHIN_BOUNDS)
def test_check_detects_deliberate_bug(bug_name, scenario_name, invariants, monkeypatch):
    BUGS_BY_NAME[bug_name](monkeypatch)

    assert find_counterexample(scenario_name).violation.startswith(invariants)


def test_check_detects_state_that_cannot_terminate(monkeypatch):
    monkeypatch.setattr(decider, "_decide_recovery", lambda *_: Sleep(1.0))
    counterexample = find_counterexample("neither, hold", faults=1)

    assert counterexample.violation == "P2: no terminal state is reachable"
    assert counterexample.steps[-1] == "the request of the owner is lost"


def test_check_detects_discarded_late_receipt(monkeypatch):
    def decide_on_success(original, state, *arguments):
        return original(state, *arguments) if state.status == "sending" else []

    wrap(monkeypatch, retry_policy, "decide_on_success", decide_on_success)

    assert find_counterexample("neither, hold").violation == "P2: a receipt is not recorded exactly once"


def test_check_detects_resend_inside_late_arrival_window(monkeypatch):
    monkeypatch.setattr(unknown_outcome_policy, "requires_late_arrival_wait", lambda *_, **__: False)

    assert find_counterexample("neither, resend").violation.endswith("an earlier request can still arrive")


def test_check_detects_late_edit_that_is_never_repaired(monkeypatch):
    monkeypatch.setattr(Preview, "needs_reapplication", False)

    counterexample = find_counterexample("live, permanent key")

    assert counterexample.violation.startswith("P7")
    assert counterexample.steps[-1] == "the delayed request for the edit of p0 arrives"


def test_check_detects_unconfirmed_preview_that_is_never_searched_for(monkeypatch):
    monkeypatch.setattr(Live, "_record_unknown_outcome", lambda self: replace(self, in_flight_call=None))

    assert find_counterexample("live, reconciliation").violation.startswith("P7")


def test_check_detects_repost_that_is_orphaned_by_late_rejection(monkeypatch):
    def apply_preview_failed(original, live, event):
        return original(replace(live, reposted_numbers=()), event)

    wrap(monkeypatch, Live, "_apply_preview_failed", apply_preview_failed)

    assert find_counterexample("live, permanent key", parts=1, live_faults=2).violation.startswith("P7")


def test_check_detects_unmarked_late_preview(monkeypatch):
    def keep_late_preview(original, live, late):
        after = original(live, late)
        return replace(after, unmarked_indexes=after.unmarked_indexes[-1:])

    wrap(monkeypatch, Live, "_keep_late_preview", keep_late_preview)

    assert find_counterexample("live, reconciliation", parts=1, live_faults=2).violation.endswith("['one'] unmarked")


def test_check_reports_illegal_transition(monkeypatch):
    monkeypatch.setattr(decider, "_decide_recovery", lambda *_: Append([events.ReceiptCommitted(0.0)]))

    assert find_counterexample("neither, hold").violation.startswith("error: IllegalMove")


def test_check_detects_unrecorded_overtaking_after_late_receipt(monkeypatch):
    reduce = REDUCERS[events.LateReceiptRecorded]

    def reduce_without_flag(state, event):
        return replace(reduce(state, event), may_be_overtaken=state.may_be_overtaken)

    monkeypatch.setitem(REDUCERS, events.LateReceiptRecorded, reduce_without_flag)

    assert find_counterexample("neither, resend", faults=2).violation.startswith("P5")


@pytest.mark.parametrize("name", [scenario.name for scenario in SEND_SCENARIOS])
def test_abstraction_preserves_steps(name):
    """Random paths are never abstracted, and each of their states must behave like its abstraction."""
    bounds, generator = Bounds(faults=4), random.Random(name)
    model = OutboundModel(SCENARIOS_BY_NAME[name], bounds)

    def list_successors(state):
        steps = [*model.iter_normal_steps(state), *model.iter_faults(state), *model.iter_commands(state)]
        return {model.abstract_state(step.perform()) for step in steps} | {model.abstract_state(state)}

    for _ in range(60):
        state, remaining_faults = model.create_initial_state(), bounds.faults
        for _ in range(30):
            assert list_successors(state) == list_successors(model.abstract_state(state))
            steps = list(model.iter_faults(state)) if remaining_faults and generator.random() < 0.4 else []
            remaining_faults -= bool(steps)
            steps = steps or (list(model.iter_commands(state)) if generator.random() < 0.1 else [])
            state = generator.choice(steps or list(model.iter_normal_steps(state))).perform()


@pytest.mark.parametrize(("name", "value"), [("parts", 0), ("workers", 0), ("faults", -1), ("commands", "1")])
def test_invalid_bound_is_rejected(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*, got {value!r}"):
        Bounds(**{name: value})


def test_command_reports_bounds_and_state_count(capsys):
    status, stdout, _ = run_command(capsys, "--exhaustive", "--parts", "1", "--faults", "1", "--live-faults", "0")
    state_counts = [
        check_scenario(scenario, Bounds(parts=1, faults=1, live_faults=0)).state_count for scenario in SCENARIOS
    ]

    assert status == 0
    assert stdout.splitlines() == [
        "bounds: 1 part, 2 workers, 1 fault (0 for a live message), 0 operator commands",
        *(f"{scenario.name}: {count:,} states" for scenario, count in zip(SCENARIOS, state_counts, strict=True)),
        f"all {sum(state_counts):,} states satisfy every invariant, and can reach a terminal state",
    ]


def test_command_prints_shortest_counterexample(capsys, monkeypatch):
    BUGS_BY_NAME["treat_unknown_outcome_as_failed"](monkeypatch)
    status, stdout, _ = run_command(capsys, "--exhaustive")

    assert status == 1
    assert stdout.splitlines()[1:] == [
        "permanent key, hold: P2: the message is reported as failed, although part 0 appears",
        "  1. the owner decides: batch_rendered (pending)",
        "  2. the owner decides: attempt_started (sending)",
        "  3. the platform accepts part 0 from the owner, and its response is lost",
        "  4. the owner commits its result",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--live-faults", "2"], "--live-faults 2 requires --exhaustive"),
        (["--exhaustive", "--seeds", "5"], "--seeds 5 cannot be used with --exhaustive"),
        (["--exhaustive", "--parts", "0"], "--parts"),
    ],
)
def test_command_rejects_invalid_options(capsys, arguments, message):
    status, stdout, stderr = run_command(capsys, *arguments)

    assert (status, stdout) == (2, "")
    assert message in stderr
