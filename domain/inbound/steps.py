"""Steps: the calls of a handler whose results are recorded, so that a rerun does not make them again.

    (no record) -> started -> completed    a rerun gets the result
                           -> failed       a rerun gets the error, unless the handler itself has failed since
                           -> cleared      it had no effect, or an operator chose to run it again

A step that is still `started` when a rerun reaches it was interrupted, so its outcome is unknown.
"""

from collections.abc import Mapping
from typing import Literal

from msgspec.structs import replace

from ..errors import IllegalMove
from ..event import Event
from ..value import Value
from . import events as e
lazy from .state import Inbound

type StepStatus = Literal["started", "completed", "failed", "cleared"]
type StepAction = Literal["run", "return_result", "raise_error", "reconcile"]


class Step(Value, frozen=True):
    start: e.StepStarted
    """The start of its latest attempt."""
    status: StepStatus = "started"
    completion: e.StepCompleted | None = None
    failure: e.StepFailed | None = None
    cleared_at: float = 0.0


def choose_step_action(step: Step | None, *, is_idempotent: bool) -> StepAction:
    if step is None or step.status == "cleared":
        return "run"
    if step.status == "started":
        # The interrupted attempt may have been made by code that declared the step differently.
        return "run" if is_idempotent and step.start.is_idempotent else "reconcile"
    return "return_result" if step.status == "completed" else "raise_error"


def may_have_run_before_restore(state: Inbound, name: str, restored_at: float) -> bool:
    """Return whether the step may have had an attempt between the backup and the restore, which the ledger lacks.

    An event that the platform dates before the restore may be the redelivery of one that was handled in that time.
    """
    if (step := state.steps.get(name)) is not None and (
        step.start.restored_at == restored_at or max(step.start.at, step.cleared_at) >= restored_at
    ):
        return False
    return min(state.accepted_at, state.message.timestamp) < restored_at


def start_step(state: Inbound, start: e.StepStarted) -> list[Event]:
    """Number and record `start`, unless a worker that was replaced has recorded the result of an earlier attempt."""
    step = state.steps.get(start.name)
    if (action := choose_step_action(step, is_idempotent=start.is_idempotent)) == "return_result":
        return []
    # An attempt that is in the backup may have been followed by another, with other arguments and a later deadline.
    if action != "run" and not (action == "reconcile" and start.restored_at is not None):
        raise IllegalMove(f"the step {start.name!r} of {state.id} has already started")
    return [start if step is None else replace(start, number=step.start.number + 1)]


def complete_step(state: Inbound, completion: e.StepCompleted) -> list[Event]:
    """Accept the first result, even from a worker that was replaced or after the turn's end: it is what happened."""
    if state.steps[completion.name].status == "completed":
        return []
    is_held = state.status == "dead_letter" and state.held_step == completion.name
    return [completion, e.Retried(completion.at, completion.by or "a late result")] if is_held else [completion]


def resolve_step(
    state: Inbound, at: float, by: str, *, has_run: bool, attempt: int, result: str = "null"
) -> list[Event]:
    """Record whether the held step has run, with its `result` as JSON, and queue the handler again."""
    if state.status != "dead_letter" or (name := state.held_step) is None:
        raise IllegalMove(f"only an unknown outcome can be resolved, and {state.id} has no step with one")
    if attempt != state.attempts:
        raise IllegalMove(f"attempt {attempt} is not the latest: {state.id} holds {name!r} in attempt {state.attempts}")
    if has_run:
        return complete_step(state, e.StepCompleted(at, name, result, by=by))
    return [e.StepCleared(at, name, by), e.Retried(at, by)]


def apply_step_event(steps: Mapping[str, Step], event: e.StepEvent) -> Mapping[str, Step]:
    if isinstance(event, e.StepStarted):
        if event.name in steps and steps[event.name].status == "completed":
            raise IllegalMove(f"the step {event.name!r} has completed, and cannot start again")
        return {**steps, event.name: Step(event)}
    if (step := steps.get(event.name)) is None or (
        step.status == "completed" and not isinstance(event, e.StepDiverged)
    ):
        raise IllegalMove(f"{event.get_type_name()} requires a step that has started, and {event.name!r} is not one")
    match event:
        case e.StepCompleted():
            step = replace(step, status="completed", completion=event)
        case e.StepFailed():
            step = replace(step, status="failed" if event.delay is None else "cleared", failure=event)
        case e.StepCleared():
            step = replace(step, status="cleared", cleared_at=event.at)
    return {**steps, event.name: step}


def reopen_failed_steps(steps: Mapping[str, Step]) -> Mapping[str, Step]:
    """Let the next attempt of a failed handler try its failed steps again, unless one may have had its effect.

    A step stays failed if a later repeat of its name has completed, because the handler has continued with that result.
    """
    completed_repeats: dict[str, int] = {}
    for name, step in steps.items():
        base_name, occurrence = _split_name(name)
        if step.status == "completed":
            completed_repeats[base_name] = max(occurrence, completed_repeats.get(base_name, 0))

    def is_superseded(name: str) -> bool:
        base_name, occurrence = _split_name(name)
        return completed_repeats.get(base_name, 0) > occurrence

    return {
        name: replace(step, status="started" if step.failure.may_have_run else "cleared")
        if step.status == "failed" and step.failure is not None and not is_superseded(name)
        else step
        for name, step in steps.items()
    }


def _split_name(name: str) -> tuple[str, int]:
    """Split `charge#2` into `charge` and 2."""
    base_name, _, occurrence = name.rpartition("#")
    return (base_name, int(occurrence)) if base_name and occurrence.isdecimal() else (name, 1)
