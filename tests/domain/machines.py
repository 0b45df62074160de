"""Runs the Hypothesis machines so that no result depends on one seed.

A seed does not fix the examples for long: they change with a machine's rules and with the constants in the source.
Hypothesis also derives examples from earlier ones, so a run can lack an event that is frequent in most other runs.
"""

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

MAX_SEED_COUNT = 20
SETTINGS = settings(
    max_examples=300,
    stateful_step_count=30,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    report_multiple_bugs=False,
    phases=[Phase.generate],
)


def run_machine(machine_class, seed_number):
    run_state_machine_as_test(seed(seed_number)(lambda: machine_class()), settings=SETTINGS)


def assert_machine_covers(machine_class, expected_states, expected_topics, get_state=lambda state: state.status):
    """Run one seed after another, until the machine has reached exactly `expected_states` and all `expected_topics`."""
    states, topics = set(), set()

    class RecordingMachine(machine_class):
        def record(self, changeset):
            super().record(changeset)
            states.update(filter(None, [get_state(changeset.after)]))
            topics.update(event.TOPIC for event in changeset.events)

    for seed_number in range(MAX_SEED_COUNT):
        run_machine(RecordingMachine, seed_number)
        if states >= set(expected_states) and topics >= set(expected_topics):
            break
    assert (states, set(expected_topics) - topics) == (set(expected_states), set())


def assert_machine_fails(machine_class, match):
    """Run one seed after another, until the machine raises an `AssertionError`, which must match `match`."""
    with pytest.raises(AssertionError, match=match):
        for seed_number in range(MAX_SEED_COUNT):
            run_machine(machine_class, seed_number)
