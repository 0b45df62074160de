"""Checks the aggregates' compiled lookup against a real `transitions.Machine` built from the same rules."""

from collections.abc import Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any

from transitions import Machine

from .event import Aggregate, Event
from .inbound.state import Inbound
from .inbound.transitions import INBOUND
from .job import JOB, JOB_TRIGGERS
from .live.transitions import LIVE
from .outbound.state import Outbound
from .outbound.transitions import OUTBOUND
from .state_machine import StateTable

type _Step = tuple[StateTable[Any], str, str, str, object]


def find_transition_error(before: Aggregate, event: Event, after: Aggregate) -> str | None:
    """Describe the first transition from `before` to `after` that the machine does not make, if there is one."""
    for table, source, trigger, target, subject in _iter_steps(before, event, after):
        conditions = tuple(name for name in _list_conditions(table, trigger) if getattr(subject, name))
        if (expected := _run_machine(table, source, trigger, conditions)) != target:
            return f"{trigger} moved the {table.name} state from {source} to {target}, and the table gives {expected}"
    return None


def _iter_steps(before: Aggregate, event: Event, after: Aggregate) -> Iterator[_Step]:
    if not isinstance(before, Outbound | Inbound) or not isinstance(after, Outbound | Inbound):
        return
    yield OUTBOUND if isinstance(after, Outbound) else INBOUND, before.status, event.TOPIC, after.status, after
    if before.job.enqueued_version != after.job.enqueued_version:
        yield JOB, before.job.state, JOB_TRIGGERS[after.job.state], after.job.state, after.job
    if event.TOPIC in LIVE.triggers and isinstance(before, Outbound) and isinstance(after, Outbound) and before.live:
        assert after.live is not None
        yield LIVE, before.live.phase, event.TOPIC, after.live.phase, after.live


@cache
def _list_conditions(table: StateTable[Any], trigger: str) -> tuple[str, ...]:
    return tuple({row.when for row in table.transitions if row.trigger == trigger and row.when})


@cache
def _run_machine(table: StateTable[Any], source: str, trigger: str, true_conditions: tuple[str, ...]) -> str | None:
    """Return the machine's state after `trigger`, or None if it rejects that."""
    model = SimpleNamespace(**{name: name in true_conditions for name in _list_conditions(table, trigger)})
    machine = Machine(model, list(table.states), source, auto_transitions=False, ignore_invalid_triggers=True)
    for row in table.transitions:
        machine.add_transition(row.trigger, row.source, row.target, conditions=row.when)
    return str(model.state) if model.trigger(trigger) else None
