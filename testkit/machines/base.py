"""The part of the executor that the machines share: a virtual clock, the decision loop and the append.

A machine asks the production decider for each next action, and performs it against a model of the platform, the
handlers and the operators. Every event is checked against `transition_oracle`. The invariants compare the aggregate
with that model and never read a transition table, so an error in a table cannot hide itself.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hypothesis.stateful import RuleBasedStateMachine

from ...domain.actions import Action, Fact, Observation, Policy, Query, Sleep
from ...domain.clock import ClockReading
from ...domain.errors import IllegalMove
from ...domain.event import Aggregate, Event
from ...replay.executor import SLEEP_MARGIN_SECONDS
from ...store.changeset import Changeset
from .environment import create_changeset

MAX_DECISIONS = 100
"""The number of consecutive `Sleep` and `Query` actions after which a decider counts as stuck."""


class DeciderMachine[S: Aggregate](RuleBasedStateMachine):
    """Drives one aggregate, `state`. Run a subclass with `run_state_machine_as_test`, or through its `TestCase`."""

    state: S
    policy: Policy
    clock = 0.0

    def __init__(self) -> None:
        super().__init__()
        self.reset_observation()

    def reset_observation(self) -> None:
        """Observe `state` as a worker does that has just loaded it."""
        self._started_at = self._changed_at = self.now

    @property
    def now(self) -> ClockReading:
        return ClockReading(self.clock, self.clock, "boot")

    def record(self, changeset: Changeset[S]) -> None:
        """Apply `changeset`. Override this method to observe every change."""
        self.state, self._changed_at = changeset.after, self.now

    def append(self, *events: Event) -> None:
        """Record `events` as one changeset. Raises `AssertionError` if the oracle disagrees with a transition."""
        if events:
            self.record(create_changeset(self.state, events))

    def try_command(self, command: Callable[[S, float, str], Sequence[Event]]) -> Sequence[Event] | None:
        """Return the events of an operator's `command`, or None if it raises `IllegalMove`."""
        try:
            return command(self.state, self.clock, "operator")
        except IllegalMove:
            return None

    def advance_clock(self, seconds: float) -> None:
        self.clock += seconds

    def observe(self, facts: Mapping[Fact, Any] | None = None) -> Observation:
        return Observation(self.now, 0.5, self._started_at, self._changed_at, facts or {})

    def get_next_action(self, decide: Callable[[S, Observation, Policy], Action], **query_results: object) -> Action:
        """Call `decide` until it returns an action other than `Sleep` and `Query`, which are performed here."""
        facts: dict[Fact, Any] = {}
        for _ in range(MAX_DECISIONS):
            match action := decide(self.state, self.observe(facts), self.policy):
                case Sleep():
                    self.advance_clock(action.seconds + SLEEP_MARGIN_SECONDS)
                case Query():
                    facts[action.fact] = query_results[action.fact]
                case _:
                    return action
        raise AssertionError(f"the decider still returns {action} after {MAX_DECISIONS} decisions")
