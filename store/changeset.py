"""Uncommitted events of one stream, with the states before and after them."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from msgspec import Struct

from ..domain.event import Aggregate, Event, InitialEvent


class Lease(NamedTuple):
    """Ownership of a queue or shard. It ends when the lease's epoch is incremented."""

    name: str
    epoch: int


class Segment(Struct, gc=False):
    """A changeset's encoded events, in the fields of eventsourcing's `StoredEvent`. See `store.segments`."""

    originator_id: str
    originator_version: int
    topic: str
    state: bytes


class Changeset[A: Aggregate]:
    """Adding an event folds it, so an invalid transition raises before anything is written."""

    __slots__ = (
        "__weakref__",
        "after",
        "before",
        "blobs",
        "encoded_events",
        "events",
        "lease",
        "parent_stream",
        "positions",
    )

    def __init__(self, state: A, events: Iterable[Event] = (), lease: Lease | None = None) -> None:
        self.before: A | None = state
        self.after = state
        self.events: list[Event] = []
        self.lease = lease
        """If set, the changeset is written only while this lease is current."""
        self.parent_stream: str | None = None
        """If that stream was erased (not pruned), the append is rejected with `VersionConflict`."""
        self.blobs: Mapping[str, bytes] | None = None
        self.encoded_events: Sequence[Segment] = ()
        """Set by `AsyncEventStore`, so that an event that cannot be encoded fails only its own caller."""
        self.positions: Sequence[int] = ()
        """The log positions of the events, once they are written."""
        if events:
            self.add(*events)

    @staticmethod
    def create_stream(
        stream: str, event: InitialEvent, blobs: Mapping[str, bytes] | None = None, version: int = 1
    ) -> Changeset[Any]:
        changeset = Changeset(event.create_state(stream, version))
        changeset.before, changeset.events, changeset.blobs = None, [event], blobs
        return changeset

    def add(self, *events: Event) -> Self:
        for event in events:
            self.after = self.after.apply(event)
            self.events.append(event)
        return self

    def get_position(self, version: int) -> int:
        """Return the log position of the event with `version`, which must be in this changeset."""
        return self.positions[version - self.after.version - 1]


class Commit(NamedTuple):
    """The changesets that one transaction appended after position `base`. With none, it only reports `head`."""

    base: int
    head: int
    changesets: Sequence[Changeset[Any]]


async def commit_with_retry[A: Aggregate](
    state: A, create_changeset: Callable[[A], Changeset[A]], commit: Callable[[Changeset[A]], Awaitable[A]]
) -> A:
    """The optimistic-concurrency loop. After a version conflict, `commit` returns the newer state to decide on."""
    while (changeset := create_changeset(state)).events:
        if (state := await commit(changeset)) is changeset.after:
            break
    return state
