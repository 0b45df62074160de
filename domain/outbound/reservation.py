"""Returns the events that submit or release a reserved message."""

from ..event import Event
from ..live.events import FinalRecorded, LiveInterrupted
from . import events as e
from .state import Outbound


def queue(state: Outbound, at: float) -> list[Event]:
    if state.job.state != "reserved" or state.job.is_queued:
        return []
    return [*_create_final_events(state, at), e.Queued(at)]


def release(state: Outbound, at: float, reason: str) -> list[Event]:
    """End the reservation. A message with final content is sent, and one without is interrupted for `reason`."""
    if state.job.owner_worker_id is None:
        return []
    if state.live is not None and state.live.awaits_final:
        return [LiveInterrupted(at, reason)]
    return [*_create_final_events(state, at), e.Released(at)]


def _create_final_events(state: Outbound, at: float) -> list[Event]:
    return [FinalRecorded(at, state.intent)] if state.live is not None and state.live.is_open else []
