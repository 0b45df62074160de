"""Lists the edges of the transition tables, and finds those that an event takes."""

from collections.abc import Iterator
from typing import NamedTuple

from ...domain.event import Event
from ...domain.inbound.state import Inbound
from ...domain.inbound.transitions import INBOUND
from ...domain.job import JOB, JOB_TRIGGERS
from ...domain.live.transitions import LIVE
from ...domain.outbound.state import Outbound
from ...domain.outbound.transitions import OUTBOUND


class EdgeName(NamedTuple):
    table: str
    source: str
    event: str
    dest: str

    def __str__(self) -> str:
        return f"{self.table}: {self.source} --{self.event}--> {self.dest}"


EDGES = [
    EdgeName(table.name, edge.source, edge.trigger.rpartition(".")[2], edge.target)
    for table in (OUTBOUND, INBOUND, LIVE, JOB)
    for edge in table.transitions
]

_ACKED = "a dropped or dead-lettered event is acked in the same commit, and an acked event ignores a nack"
_FINISHED = "only an unfinished event is reserved"
_UNSCHEDULED = "only a failed message can be retried, and failing clears `is_scheduled`"

UNREACHABLE = {
    EdgeName("outbound", "sent", "released", "sent"): "a receipt is committed only after its owner has released it",
    EdgeName("live", "idle", "live_taken_over", "previewing"): "the first call ends the idle phase",
    **{EdgeName("inbound", state, "nacked", state): _ACKED for state in ("dropped", "dead_letter")},
    **{EdgeName("inbound", state, "released", state): _FINISHED for state in ("handled", "dropped", "dead_letter")},
    **{EdgeName("job", state, "schedule", "scheduled"): _UNSCHEDULED for state in ("cleanup", "finalizing", "done")},
    EdgeName("job", "scheduled", "reserve", "reserved"): "a takeover needs `live()`, which rejects `send_at`",
}
"""Edges that a table allows, as part of a broader rule, and that the engine never takes."""


def iter_edges(before: Outbound | Inbound | None, event: Event, after: Outbound | Inbound) -> Iterator[EdgeName]:
    if before is None:
        return
    yield EdgeName(event.TOPIC.partition(".")[0], before.status, event.get_type_name(), after.status)
    if before.job.enqueued_version != after.job.enqueued_version:
        yield EdgeName(JOB.name, before.job.state, JOB_TRIGGERS[after.job.state], after.job.state)
    if event.TOPIC in LIVE.triggers and isinstance(before, Outbound) and before.live:
        assert isinstance(after, Outbound) and after.live
        yield EdgeName(LIVE.name, before.live.phase, event.get_type_name(), after.live.phase)
