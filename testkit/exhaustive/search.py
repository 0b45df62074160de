"""Breadth-first search of a finite transition system, for safety violations and for states that cannot terminate."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import repeat
from typing import NamedTuple, Protocol


class Step[S](NamedTuple):
    label: str
    perform: Callable[[], S]
    """Returns the next state. Any exception is a violation."""


class Model[S: Hashable](Protocol):
    """Each `iter_` method yields every step of its kind that is possible in `state`, in a fixed order."""

    def create_initial_state(self) -> S: ...

    def iter_normal_steps(self, state: S) -> Iterable[Step[S]]:
        """A terminal state must be reachable by these steps alone."""

    def iter_faults(self, state: S) -> Iterable[Step[S]]: ...

    def iter_commands(self, state: S) -> Iterable[Step[S]]: ...

    def abstract_state(self, state: S) -> S:
        """Return the one representative of all states that behave like `state`."""

    def check_invariants(self, state: S) -> None: ...

    def is_terminal(self, state: S) -> bool: ...

    def describe_step(self, label: str, after: S) -> str: ...


class Counterexample(NamedTuple):
    violation: str
    steps: tuple[str, ...]
    """A shortest path from the initial state to the violation."""


class Exploration(NamedTuple):
    state_count: int
    counterexample: Counterexample | None


class Budget(NamedTuple):
    """How many steps of each limited kind a path may still take."""

    faults: int
    commands: int


class _Visit(NamedTuple):
    state_index: int
    budget: Budget
    parent: _Visit | None = None
    step_index: int = 0
    """Which of the parent's steps led here."""


def explore[S: Hashable](model: Model[S], budget: Budget) -> Exploration:
    """Visit every state of `model` that is reachable within `budget`, or stop at the first violation."""
    return _Search(model, budget).run()


def _describe_error(error: Exception) -> str:
    # pytest adds lines to the message of an assert statement.
    return str(error).partition("\n")[0] if isinstance(error, AssertionError) and error.args else f"error: {error!r}"


class _Search[S: Hashable]:
    """A state is visited again only with a budget that no earlier visit covers, since no other allows a new path."""

    def __init__(self, model: Model[S], budget: Budget) -> None:
        self._model = model
        self._states = [model.abstract_state(model.create_initial_state())]
        self._indexes = {self._states[0]: 0}
        self._queue = [_Visit(0, budget)]
        self._visits_by_state = [self._queue.copy()]
        self._normal_predecessors: list[list[int]] = [[]]

    def run(self) -> Exploration:
        counterexample = self._find_safety_violation() or self._find_nonterminating_state()
        return Exploration(len(self._states), counterexample)

    def _iter_steps(self, visit: _Visit) -> Iterator[tuple[Step[S], Budget]]:
        model, state, (faults, commands) = self._model, self._states[visit.state_index], visit.budget
        yield from zip(model.iter_normal_steps(state), repeat(visit.budget))
        if faults:
            yield from zip(model.iter_faults(state), repeat(Budget(faults - 1, commands)))
        if commands:
            yield from zip(model.iter_commands(state), repeat(Budget(faults, commands - 1)))

    def _find_safety_violation(self) -> Counterexample | None:
        # The loop reaches the visits that it appends.
        for visit in self._queue:
            for step_index, (step, budget) in enumerate(self._iter_steps(visit)):
                try:
                    index = self._add_state(self._model.abstract_state(step.perform()))
                except Exception as error:
                    return Counterexample(_describe_error(error), (*self._describe_path(visit), step.label))
                if budget == visit.budget:
                    self._normal_predecessors[index].append(visit.state_index)
                self._enqueue(_Visit(index, budget, visit, step_index))
        return None

    def _add_state(self, state: S) -> int:
        if (index := self._indexes.setdefault(state, len(self._states))) == len(self._states):
            self._states.append(state)
            self._visits_by_state.append([])
            self._normal_predecessors.append([])
            self._model.check_invariants(state)
        return index

    def _enqueue(self, visit: _Visit) -> None:
        visits = self._visits_by_state[visit.state_index]
        for earlier in visits:
            if earlier.budget.faults >= visit.budget.faults and earlier.budget.commands >= visit.budget.commands:
                return
        visits.append(visit)
        self._queue.append(visit)

    def _find_nonterminating_state(self) -> Counterexample | None:
        can_terminate = [self._model.is_terminal(state) for state in self._states]
        queue = [index for index, is_terminal in enumerate(can_terminate) if is_terminal]
        for index in queue:
            for predecessor in self._normal_predecessors[index]:
                if not can_terminate[predecessor]:
                    can_terminate[predecessor] = True
                    queue.append(predecessor)
        if all(can_terminate):
            return None
        first_visit = self._visits_by_state[can_terminate.index(False)][0]
        return Counterexample("P2: no terminal state is reachable", self._describe_path(first_visit))

    def _describe_path(self, visit: _Visit) -> tuple[str, ...]:
        if visit.parent is None:
            return ()
        step, _ = list(self._iter_steps(visit.parent))[visit.step_index]
        return *self._describe_path(visit.parent), self._model.describe_step(step.label, step.perform())
