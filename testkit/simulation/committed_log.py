"""The committed events and their aggregates, read from the events table after each commit."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from ...domain.event_registry import fold
from ...domain.inbound.state import Inbound
from ...domain.outbound.state import Outbound
from ...domain.outbound.transitions import ENDED
from ...domain.tombstone import Erased
from ...store.mapper import decode
from ...store.segments import unpack_rows
from .loop import Process
from .transition_coverage import EdgeName, iter_edges
lazy from .environment import SimulationEnvironment

_NEW_ROWS = """SELECT position, stream, version, topic, CAST(state AS BLOB) FROM sendledger_events WHERE position IN (
    SELECT earlier.position FROM sendledger_events AS new JOIN sendledger_events AS earlier USING (stream)
    WHERE new.position > ? AND instr(' ' || new.topic || ' ', ' b ')
    UNION SELECT position FROM sendledger_events WHERE position > ?
) ORDER BY position"""
"""The rows after a position, and the whole streams of those that can refer to an intent's text."""


class CommittedEvent(NamedTuple):
    position: int
    stream: str
    type: str
    fields: dict[str, Any]
    committed_at: float
    process: str


class CommittedLog:
    def __init__(self, env: SimulationEnvironment) -> None:
        self.streams: dict[str, list[CommittedEvent]] = defaultdict(list)
        self.outbound: dict[str, Outbound] = {}
        self.inbound: dict[str, Inbound] = {}
        self.erased_event_ids: set[str] = set()
        """The platform's ids of the inbound events that were erased or pruned."""
        self.edges: Counter[EdgeName] = Counter()
        self.observers: list[Callable[[CommittedEvent], None]] = []
        self.head = 0
        self.lost_events: dict[str, list[CommittedEvent]] = {}
        """By stream, what was committed after the backup and discarded by the restore."""
        self._ended_in_backup: set[str] = set()
        self._env = env

    def list_events(self, stream: str, *types: str) -> list[CommittedEvent]:
        return [event for event in self.streams.get(stream, ()) if event.type in types]

    def list_lost_events(self, stream: str, *types: str) -> list[CommittedEvent]:
        return [event for event in self.lost_events.get(stream, ()) if event.type in types]

    def list_with_lost(self, stream: str, *types: str) -> list[CommittedEvent]:
        return self.list_events(stream, *types) + self.list_lost_events(stream, *types)

    def is_stream_lost(self, stream: str) -> bool:
        """Return whether the stream began after the backup. A keyed one may have been created again since."""
        return bool(self.list_lost_events(stream, "intent_recorded", "received"))

    def is_untraceable(self, id: str) -> bool:
        """Whether a restore discarded the request to send the message, so that nothing can prevent a second copy.

        A reply to an inbound event that is in the backup can be traced to that event.
        """
        was_ended = id in self._ended_in_backup
        if was_ended and self.list_lost_events(id, "retried"):
            return True
        if not self.list_lost_events(id, "live_taken_over" if was_ended else "intent_recorded"):
            return False
        cause = self.list_with_lost(id, "intent_recorded")[0].fields["intent"].get("relation", {}).get("inbound")
        return cause is None or self.is_stream_lost(cause)

    def roll_back(self, position: int) -> None:
        """Discard the events after `position`, as a restore of the database did."""
        for stream, events in list(self.streams.items()):
            if lost := [event for event in events if event.position > position]:
                self.lost_events[stream], self.streams[stream] = lost, events[: -len(lost)]
        self.outbound.clear()
        self.inbound.clear()
        self.head = 0
        for _, stream, payload, topic in self.read_new_rows():
            self._apply_event(stream, topic, payload)
        self.head = position
        self._ended_in_backup = {id for id, state in self.outbound.items() if state.status in ENDED}

    def read_new_rows(self) -> list[Any]:
        """Return the position, stream, JSON and topic of each event after `head`."""
        records = unpack_rows(self._env.backend.execute_sql(_NEW_ROWS, self.head, self.head))
        return [
            (position, id, data.decode(), topic) for position, id, _, topic, data in records if position > self.head
        ]

    def add_rows(self, process: Process, rows: list[Any]) -> None:
        for self.head, stream, payload, topic in rows:
            event_type, fields = topic.partition(".")[2], msgspec.json.decode(payload)
            event = CommittedEvent(self.head, stream, event_type, fields, process.time(), process.name)
            self.streams[stream].append(event)
            self._env.add_trace(process.name, f"{stream} {event_type} {payload}")
            self.edges.update(self._apply_event(stream, topic, payload))
            for observer in list(self.observers):
                observer(event)

    def _apply_event(self, stream: str, topic: str, payload: str) -> list[EdgeName]:
        if (aggregate := topic.partition(".")[0]) == "channel":
            return []
        if isinstance(event := decode(topic, payload.encode()), Erased):
            self.outbound.pop(stream, None)
            if (erased := self.inbound.pop(stream, None)) is not None:
                self.erased_event_ids.add(erased.envelope.incoming.event_id)
            return []
        states: dict[str, Any] = self.outbound if aggregate == "outbound" else self.inbound
        before = states.get(stream)
        states[stream] = fold(stream, before, [event])
        return list(iter_edges(before, event, states[stream]))
