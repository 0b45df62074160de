"""The map from topics to event types, and the fold of any stream."""

from collections.abc import Iterable, Iterator

from . import broadcast, channel, tombstone  # noqa: F401  # Importing them defines their event types.
from .errors import IllegalMove, UnreadableStream
from .event import Aggregate, Event, InitialEvent
from .inbound import state as inbound
from .outbound import state as outbound
from .value import Value

JOB_TYPES = (outbound.Outbound, inbound.Inbound)
"""The aggregates that have a row in the job queue until their job is done."""


def _iter_subclasses(base: type[Event]) -> Iterator[type[Event]]:
    for child in base.__subclasses__():
        yield child
        yield from _iter_subclasses(child)


EVENT_TYPES = {event.TOPIC: event for event in _iter_subclasses(Event) if "TOPIC" in vars(event)}


class Unreadable(Value, frozen=True):
    """A placeholder for a stream that cannot be decoded or folded, so that it can be listed and skipped."""

    id: str
    version: int
    reason: str

    def create_error(self) -> UnreadableStream:
        return UnreadableStream(f"{self.id} is unreadable: {self.reason}")

    def apply(self, event: Event) -> Unreadable:
        raise self.create_error()


def fold(stream: str, state: Aggregate | None, events: Iterable[Event], first_version: int = 1) -> Aggregate:
    for event in events:
        if state is not None:
            state = state.apply(event)
        elif isinstance(event, InitialEvent):
            state = event.create_state(stream, first_version)
        else:
            raise IllegalMove(f"the first event of stream {stream} must be an initial event, got {event.TOPIC}")
    if state is None:
        raise IllegalMove(f"stream {stream} has no events")
    return state
