"""The scheduling state of a message.

A message's status says what is known about its delivery. Its job says what it waits for, and so where the job queue
keeps it. Each transition gives the job a new `enqueued_version` and moves it to the back of a partition, which is how
a worker tells that the job it loaded is no longer the one at the head.
"""

from typing import Literal, Protocol, get_args

from msgspec.structs import replace

from .event import Aggregate
from .state_machine import StateTable, TransitionRule
from .value import Value

type JobState = Literal["ready", "reserved", "scheduled", "deferred", "cleanup", "finalizing", "done"]
"""In order, a job waits for: a worker, its owner, a due time or answer, an earlier edit, cleanup, hooks, nothing."""

JOB_STATES: tuple[JobState, ...] = get_args(JobState.__value__)
READY, RESERVED, SCHEDULED, DEFERRED, CLEANUP, FINALIZING, DONE = JOB_STATES
RUNNABLE = (READY, DEFERRED, CLEANUP, FINALIZING)

JOB = StateTable(
    "job",
    JOB_STATES,
    [
        TransitionRule([RESERVED, SCHEDULED, DEFERRED, CLEANUP, FINALIZING, DONE], "enqueue", READY),
        TransitionRule([READY, RESERVED, SCHEDULED, CLEANUP, FINALIZING, DONE], "reserve", RESERVED),
        TransitionRule([READY, RESERVED, CLEANUP, FINALIZING, DONE], "schedule", SCHEDULED),
        TransitionRule(READY, "defer", DEFERRED),
        TransitionRule([READY, RESERVED, SCHEDULED, FINALIZING, DONE], "clean_up", CLEANUP),
        TransitionRule([READY, RESERVED, SCHEDULED, DEFERRED, CLEANUP, DONE], "finalize", FINALIZING),
        TransitionRule([READY, RESERVED, SCHEDULED, CLEANUP, FINALIZING], "finish", DONE),
    ],
)
JOB_TRIGGERS = {transition.target: transition.trigger for transition in JOB.transitions}
"""The trigger that leads to each state."""

FINALIZER_PARTITION_PREFIX = "\x1f"
"""Post-send hooks have a partition of their own, so that a slow hook delays no message. No address has this prefix."""


class Job(Value, frozen=True):
    state: JobState = "ready"
    enqueued_version: int = 1
    """The stream version at which the job entered `state`."""
    owner_worker_id: str | None = None
    """The worker whose context or live producer has reserved the message."""
    is_queued: bool = True
    """False until the owner submits the message for sending."""
    is_scheduled: bool = False
    due_version: int = 0
    """The stream version at which a scheduled message became due."""
    after_position: int | None = None
    """The log position that it was then sorted after."""
    is_deferred: bool = False
    is_held: bool = False
    """Its outcome is unknown and no automatic action is left, so it awaits an operator."""
    blocks_partition: bool = False
    """It is held, but stays at the head of its partition until its late-arrival window has ended."""
    is_acked: bool = False
    """The hooks of its current status have run."""

    def transition(self, target: JobState, version: int, previous: Job) -> Job:
        """Return the job in the state `target`, as of the event at `version`. `previous` is the job before that."""
        if target == self.state and (target != RESERVED or self.owner_worker_id == previous.owner_worker_id):
            return self
        JOB.get_transitions(self.state, JOB_TRIGGERS[target])
        return replace(self, state=target, enqueued_version=version)


class QueuePlacement(Value, frozen=True):
    """Where the job queue keeps an unfinished message."""

    queue: str
    """The work of one channel in one direction."""
    partition: str
    """The jobs of one partition are processed one at a time, in order."""
    size: int
    """The approximate number of bytes that the message takes in memory."""
    due_at: float | None = None
    after_position: int | None = None
    due_since: float | None = None
    is_bulk: bool = False
    """Part of a broadcast, so it has a lower priority than the jobs of other partitions."""


class JobAggregate(Aggregate, Protocol):
    """An aggregate that stays in the job queue until its job is done."""

    @property
    def job(self) -> Job: ...

    def get_queue_placement(self) -> QueuePlacement: ...


def is_same_job(state: JobAggregate, other: JobAggregate) -> bool:
    """Return whether two states of one message have no job transition between them."""
    return state.job.enqueued_version == other.job.enqueued_version
