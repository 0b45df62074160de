"""The outcomes of a message, and the facts about them that reports count. A tombstone keeps these facts."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, get_args

from .delay_histogram import get_bin_index
from .event import Event, InitialEvent
from .inbound.state import Inbound
from .live.events import FinalRecorded
from .message import Direction
from .outbound.state import Outbound
from .value import Value

type OutboundOutcome = Literal["sent", "failed", "unknown", "undeliverable", "cancelled", "suppressed"]
type InboundOutcome = Literal["handled", "dropped", "dead_letter"]

OUTCOME_DIRECTIONS: dict[str, Direction] = {
    **dict.fromkeys(get_args(OutboundOutcome.__value__), "outbound"),
    **dict.fromkeys(get_args(InboundOutcome.__value__), "inbound"),
}
MAX_TIME = 253_402_214_400
"""9999-12-31. Later times, and times before 1970, are clamped."""


class OutcomeFact(Value, frozen=True, array_like=True):
    minute: int
    """In Unix seconds."""
    outcome: str
    failure_kind: str | None = None
    delay_bin: int | None = None


class ReportFacts(Value, frozen=True, array_like=True):
    """All that one message contributes to reports. It names no person or chat."""

    channel: str
    outcomes: tuple[OutcomeFact, ...] = ()
    backlog_changes: tuple[tuple[int, int], ...] = ()
    """Each minute in which the message joined (1) or left (-1) the backlog, unless it did both."""


def floor_to_minute(at: float) -> int:
    return int(min(max(at, 0), MAX_TIME) // 60) * 60


def list_new_outcomes(before: Outbound | Inbound, after: Outbound | Inbound) -> list[str]:
    """Return the outcomes that the event between two states records."""
    outcomes = [outcome] if (outcome := _get_outcome(after)) and outcome != _get_outcome(before) else []
    if isinstance(after, Outbound) and isinstance(before, Outbound):
        return [*outcomes, "undeliverable"] if after.is_undeliverable and not before.is_undeliverable else outcomes
    return outcomes


def derive_report_facts(state: object, events: Sequence[Event], removed_at: float | None = None) -> ReportFacts | None:
    """Return the facts of the stream `events`, which folds to `state`, or None if reports do not count it.

    A waiting message leaves the backlog at `removed_at`.
    """
    if not isinstance(state, Outbound | Inbound) or not _is_counted(state):
        return None
    first_event, outcomes, backlog = events[0], list[OutcomeFact](), Counter[int]()
    assert isinstance(first_event, InitialEvent)
    before = first_event.create_state(state.id, 1)
    assert isinstance(before, Outbound | Inbound)
    due_at = max(state.accepted_at, (state.intent.send_at or 0) if isinstance(state, Outbound) else 0)
    is_waiting = _is_waiting(before)
    backlog[floor_to_minute(due_at)] += is_waiting
    for event in events[1:]:
        after: Outbound | Inbound = before.apply(event)
        if isinstance(event, FinalRecorded):
            due_at = max(due_at, event.at)
        outcomes += (_create_fact(name, event.at, after, due_at) for name in list_new_outcomes(before, after))
        if is_waiting != (is_waiting := _is_waiting(after)):
            backlog[floor_to_minute(max(due_at, event.at))] += 1 if is_waiting else -1
        before = after
    if is_waiting and removed_at is not None:
        backlog[floor_to_minute(max(due_at, removed_at))] -= 1
    changes = tuple(change for change in backlog.items() if change[1])
    return ReportFacts(state.message.channel, tuple(outcomes), changes) if outcomes or changes else None


def _is_counted(state: Outbound | Inbound) -> bool:
    """Exclude reactions and delivery reports, of which one message can cause several."""
    return state.intent.reaction is None if isinstance(state, Outbound) else state.envelope.incoming.report is None


def _get_outcome(state: Outbound | Inbound) -> str | None:
    if isinstance(state, Outbound):
        if state.status == "unknown_after_send":
            return "unknown" if state.is_held else None
        if state.status == "committing":
            return "sent"
        if state.status == "cancelled" and state.is_suppressed:
            return "suppressed"
    return state.status if state.status in OUTCOME_DIRECTIONS else None


def _is_waiting(state: Outbound | Inbound) -> bool:
    return isinstance(state, Outbound) and state.job.state in ("ready", "deferred", "scheduled") and not state.is_held


def _create_fact(outcome: str, at: float, state: Outbound | Inbound, due_at: float) -> OutcomeFact:
    minute = floor_to_minute(at)
    if isinstance(state, Outbound):
        if outcome == "sent" and state.parts:
            return OutcomeFact(minute, outcome, delay_bin=get_bin_index(state.posted_at - due_at))
        if outcome in ("failed", "unknown"):
            return OutcomeFact(minute, outcome, state.failure.kind if state.failure else "unknown")
    return OutcomeFact(minute, outcome)
