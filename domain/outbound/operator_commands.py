"""Operator commands on an outbound message. Each returns events that record the operator's name, `by`."""

from ..errors import IllegalMove
from ..event import Event
from ..receipt import ReceiptPart
from . import events as e
from .retry_policy import annotate_receipt_parts
from .state import Outbound
from .transitions import CANCELLABLE


def retry(state: Outbound, at: float, by: str) -> list[Event]:
    if state.status != "failed":
        hint = "; resolve it instead" if state.status == "unknown_after_send" else ""
        raise IllegalMove(f"only a failed message can be retried, and {state.id} is {state.status}{hint}")
    return [e.Retried(at, by)]


def cancel(state: Outbound, at: float, by: str) -> list[Event]:
    if state.status == "cancelled":
        return []
    if state.is_undeliverable:
        return [e.UndeliverableDismissed(at, by)] if state.undeliverable_dismissed_by is None else []
    if state.status not in CANCELLABLE:
        raise IllegalMove(f"{state.id} is {state.status}, and can no longer be cancelled")
    is_in_queue = state.job.state == "ready"
    if is_in_queue and state.may_be_posted and (state.unit if state.is_rendered else state.intent).action == "send":
        return [e.Cancelled(at, by), e.LateArrivalPossible(at)]
    return [e.Cancelled(at, by)]


def request_cancellation(state: Outbound, at: float, by: str) -> list[Event]:
    """Like `cancel`, but during an attempt, record a request that the decider applies when the attempt ends."""
    if state.status != "sending":
        return cancel(state, at, by)
    return [e.CancellationRequested(at, by)] if state.cancellation_requested_by is None else []


def resolve(
    state: Outbound, at: float, by: str, *, sent: bool, attempt: int, platform_id: str | None = None
) -> list[Event]:
    """Resolve the unknown outcome of `attempt`. That must be the latest attempt, or the decision is stale."""
    if state.status != "unknown_after_send":
        raise IllegalMove(f"only an unknown outcome can be resolved, and {state.id} is {state.status}")
    if attempt != state.attempts:
        raise IllegalMove(f"attempt {attempt} of {state.id} is not the latest attempt, which is {state.attempts}")
    if not sent:
        return [e.ResendChosen(at, by)]
    unit = state.unit
    event = e.Found(at, annotate_receipt_parts([unit.target_part or ReceiptPart(platform_id)], unit, attempt), by)
    return [event, e.ReceiptCommitted(at)] if state.apply(event).job.state == "finalizing" else [event]
