"""The base class of events, and the protocol of aggregates."""

from typing import ClassVar, Protocol, Self

from .value import Value


class Event(Value, frozen=True):
    """An immutable event. Its stream id and version are stored in separate columns."""

    TOPIC: ClassVar[str]
    """The stored type name, `aggregate.type`. It must not change when the class is moved or renamed."""
    TRUNCATES_STREAM: ClassVar[bool] = False
    """The stream's earlier events are removed when this one is appended."""
    SKIP_VALIDATION: ClassVar[bool] = False
    """Skip the decode check after encoding, because no field comes from a caller or an adapter."""

    at: float

    @classmethod
    def get_type_name(cls) -> str:
        return cls.TOPIC.partition(".")[2]


class Aggregate(Protocol):
    """The fold of one stream."""

    @property
    def id(self) -> str: ...

    @property
    def version(self) -> int: ...

    def apply(self, event: Event) -> Self: ...


class InitialEvent(Event, frozen=True):
    """An event that can be the first of a stream."""

    def create_state(self, stream: str, version: int) -> Aggregate:
        raise NotImplementedError
