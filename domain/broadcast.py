"""The broadcast aggregate. It stores no text or recipients, because each recipient has an ordinary outbound message."""

from typing import ClassVar

from msgspec.structs import replace

from .errors import IllegalMove
from .event import Event, InitialEvent
from .value import Value


class AllRecorded(Event, frozen=True):
    """The message of every recipient is committed."""

    TOPIC: ClassVar[str] = "broadcast.all_recorded"


class Cancelled(Event, frozen=True):
    TOPIC: ClassVar[str] = "broadcast.cancelled"
    by: str


class BroadcastState(Value, frozen=True):
    id: str
    version: int
    all_recorded: bool = False
    cancelled_by: str | None = None

    def apply(self, event: Event) -> BroadcastState:
        if self.cancelled_by is None:
            match event:
                case AllRecorded():
                    return replace(self, version=self.version + 1, all_recorded=True)
                case Cancelled():
                    return replace(self, version=self.version + 1, cancelled_by=event.by)
        raise IllegalMove(f"event {event.TOPIC} is not allowed at version {self.version} of {self.id}")


class Started(InitialEvent, frozen=True):
    TOPIC: ClassVar[str] = "broadcast.started"
    by: str

    def create_state(self, stream: str, version: int) -> BroadcastState:
        return BroadcastState(stream, version)


def get_broadcast_stream(key: str) -> str:
    """Return the stream id of a broadcast, which is also the idempotency key of each of its messages."""
    return f"broadcast:{key}"
