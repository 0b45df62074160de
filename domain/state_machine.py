"""Transition tables.

Each lifecycle is declared once, as a list of rules. Aggregates apply events through a dictionary compiled from the
rules, which takes 0.2 µs an event against about 100 µs for a `transitions.Machine`. A real `Machine` built from the
same rules checks that lookup in `transition_oracle`. The diagrams in the docs are rendered from the rules too.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .errors import IllegalMove
from .event import Event

SAME = "="
"""The target of a rule that leaves the state unchanged."""


class TransitionRule(NamedTuple):
    source: str | Sequence[str]
    trigger: type[Event] | str | list[type[Event]]
    target: str
    when: str | None = None
    """An attribute of the aggregate that must be true after the event. The first matching rule applies."""


class Transition(NamedTuple):
    source: str
    trigger: str
    target: str
    when: str | None


class StateTable[S: str]:
    def __init__(self, name: str, states: Sequence[S], rules: Iterable[TransitionRule]) -> None:
        """The first of `states` is the initial one."""
        self.name = name
        self.states = states
        self.transitions = [
            Transition(source, getattr(trigger, "TOPIC", str(trigger)), target.replace(SAME, source), when)
            for sources, triggers, target, when in rules
            for trigger in (triggers if isinstance(triggers, list) else [triggers])
            for source in ([sources] if isinstance(sources, str) else sources)
        ]
        self.triggers = {transition.trigger for transition in self.transitions}
        self._lookup: dict[tuple[str, str], list[Transition]] = {}
        for transition in self.transitions:
            self._lookup.setdefault((transition.source, transition.trigger), []).append(transition)

    def get_transitions(self, source: S, trigger: str) -> list[Transition]:
        """Return the transitions that `trigger` can take from `source`. Raises `IllegalMove` if there are none."""
        try:
            return self._lookup[source, trigger]
        except KeyError:
            name = trigger.rpartition(".")[2]
            raise IllegalMove(f"invalid {self.name} transition: {name} cannot follow the state {source}") from None

    def select_target_state(self, transitions: list[Transition], aggregate: object) -> S:
        """Return the target of the first transition whose condition holds for `aggregate`."""
        for transition in transitions:
            if transition.when is None or getattr(aggregate, transition.when):
                return transition.target  # type: ignore[return-value]  # `cast` would be a call on every event
        source, trigger, _, condition = transitions[0]
        raise IllegalMove(f"invalid {self.name} transition: {trigger} in the state {source} requires {condition}")

    def render_diagram(self) -> str:
        """Return Markdown: a Mermaid diagram of the transitions, then a table of those that keep their state."""
        labels_by_edge: dict[tuple[str, str], list[str]] = {}
        states_by_label: dict[str, list[str]] = {}
        for source, trigger, target, when in self.transitions:
            label = trigger.rpartition(".")[2] + (f" [{when}]" if when else "")
            if source == target:
                states_by_label.setdefault(label, []).append(source)
            else:
                labels_by_edge.setdefault((source, target), []).append(label)
        labels_by_states: dict[str, list[str]] = {}
        for label, states in states_by_label.items():
            cell = "any state" if len(states) == len(self.states) else ", ".join(states)
            labels_by_states.setdefault(cell, []).append(label)
        lines = ["```mermaid", "stateDiagram-v2", f"    [*] --> {self.states[0]}"]
        lines += [f"    {' --> '.join(edge)}: {'<br>'.join(labels)}" for edge, labels in labels_by_edge.items()]
        lines += ["```", "", "| State | Events that keep it |", "|---|---|"]
        lines += [f"| {states} | {', '.join(labels)} |" for states, labels in labels_by_states.items()]
        return "\n".join(lines)
