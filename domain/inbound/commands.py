"""Commands on the inbound aggregate. Each returns the events for a handler's result or for an operator."""

from ..errors import IllegalMove
from ..event import Event
from ..options import AckReason, ChannelOptions
from . import events as e
from .state import Inbound
from .transitions import RUNNING


def ack(state: Inbound, at: float, reason: AckReason | None = None) -> list[Event]:
    return [] if state.acked else [e.Acked(at, state.envelope.ack, reason)]


def nack(state: Inbound, at: float, error: str) -> list[Event]:
    return [] if state.acked else [e.Nacked(at, error)]


def finish(state: Inbound, final_event: Event) -> list[Event]:
    """Return `final_event` and the ack. Under the `manual` policy, a handler that returns must ack explicitly."""
    if state.envelope.ack == "manual" and isinstance(final_event, e.Handled):
        return [final_event]
    return [final_event, *ack(state, final_event.at)]


def start_handler(state: Inbound, at: float, worker_id: str) -> Event:
    return e.HandlerStarted(at, state.attempts + 1, worker_id)


def retract_first_start(state: Inbound, at: float) -> list[Event]:
    """Return the events for a first attempt whose handler was not called, or none if it has been superseded."""
    return [e.HandedOver(at, is_retraction=True)] if is_running(state, 1) else []


def is_running(state: Inbound, attempt: int) -> bool:
    return state.status in RUNNING and state.attempts == attempt


def decide_on_handler_result(state: Inbound, attempt: int, final_event: Event) -> list[Event]:
    """Return the events for the result of `attempt`, or none if that attempt was superseded after a lost lease."""
    if not is_running(state, attempt):
        return []
    return finish(state, final_event) if isinstance(final_event, e.Handled | e.Interrupted) else [final_event]


def is_last_attempt(state: Inbound, options: ChannelOptions) -> bool:
    return state.counted_failures + 1 >= options.handler_attempts


def create_failure_event(state: Inbound, at: float, error: str, options: ChannelOptions, jitter: float) -> Event:
    delay = 0.0 if is_last_attempt(state, options) else options.compute_handler_backoff(state.counted_failures, jitter)
    return e.HandlerFailed(at, error, delay)


def create_crash_event(at: float) -> Event:
    return e.HandlerFailed(at, "the process stopped while the handler ran", crashed=True)


def release(state: Inbound, at: float) -> list[Event]:
    """Release the reservation of a receive context. A cancelled handler does not count as a failed attempt."""
    if state.job.state != "reserved":
        return []
    return [e.HandedOver(at), e.Released(at)] if state.status in RUNNING else [e.Released(at)]


def request_cancellation(state: Inbound, at: float, by: str) -> list[Event]:
    """Ask for the end of an unfinished turn. `by` is the id of the message that ends it."""
    return [] if state.job.state == "done" or state.cancelled_by else [e.CancellationRequested(at, by)]


def complete_cancellation(state: Inbound, at: float) -> list[Event]:
    assert state.cancelled_by is not None
    is_dropped = state.is_dismissed and state.status != "handling"
    by = state.cancelled_by
    return finish(state, e.Dropped(at, "dismissed", by) if is_dropped else e.Interrupted(at, by))


def end_wait(state: Inbound, at: float) -> list[Event]:
    return [e.WaitEnded(at)] if state.status == "waiting" else []


def retry(state: Inbound, at: float, by: str) -> list[Event]:
    if state.status != "dead_letter":
        raise IllegalMove(f"only a dead letter can be retried, and {state.id} is {state.status}")
    return [e.Retried(at, by)]


def dismiss(state: Inbound, at: float, by: str) -> list[Event]:
    if state.status == "dropped":
        return []
    if state.status not in ("received", "waiting", "dead_letter"):
        raise IllegalMove(f"{state.id} is {state.status}, and can no longer be cancelled")
    if state.questions and state.status != "dead_letter":
        # A worker ends the turn, because removing the buttons needs the channel's adapter.
        return [] if state.cancelled_by else [e.CancellationRequested(at, by, is_dismissal=True)]
    return finish(state, e.Dropped(at, "dismissed", by))
