"""The inbound aggregate: the fold of one platform event's history."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from msgspec import field
from msgspec.structs import replace

from ..clock import Backoff
from ..event import Event, InitialEvent
from ..ids import derive_id
from ..job import Job, JobState, QueuePlacement
from ..message import Message
from ..options import AckPolicy
from ..trace_context import TraceContext
from ..value import Value
from . import events as e
from .incoming import Incoming
from .questions import Question, apply_question_event
from .steps import Step, apply_step_event, reopen_failed_steps
from .transitions import INBOUND, RECEIVED, RUNNING, WAITING, InboundStatus


class InboundEnvelope(Value, frozen=True):
    """An incoming event with its routing data."""

    channel: str
    account: str
    conversation: str
    session: str
    incoming: Incoming
    ack: AckPolicy = "after_record"
    concurrent: bool = False
    """The event is not ordered after the other events of its conversation."""
    bypasses_queue: bool = False
    """It is a command whose handler has `bypass_queue`. It is `concurrent`, and no other turn cancels it."""

    @property
    def address(self) -> str:
        """The conversation, as `channel:target`."""
        return f"{self.channel}:{self.conversation}"


class Inbound(Value, frozen=True):
    """The stored state of an inbound event, folded from its history."""

    id: str
    envelope: InboundEnvelope
    accepted_at: float
    version: int = 1
    status: InboundStatus = "received"
    job: Job = Job()

    acked: bool = False
    nacks: int = 0
    attempts: int = 0
    """The number of handler invocations started."""
    counted_failures: int = 0
    """The invocations that count against `handler_attempts`."""
    crashes: int = 0
    is_last_failure_crash: bool = False
    error: str | None = None
    backoff: Backoff | None = None
    dropped: e.DropReason | None = None
    collected: tuple[str, ...] = ()
    merged_into: str | None = None
    cancelled_by: str | None = None
    """The id of the message that requested the end of this turn, or the operator if it `is_dismissed`."""
    is_dismissed: bool = False
    session_reset: e.SessionReset | None = None
    questions: tuple[Question, ...] = ()
    awaited_codes: tuple[str, ...] = ()
    """The questions that the handler waits for. It resumes when any of them is closed."""
    steps: Mapping[str, Step] = field(default=frozendict())
    held_step: str | None = None
    """The name of the step whose unknown outcome awaits an operator."""
    trace_context: TraceContext | None = None

    def apply(self, event: Event) -> Inbound:
        transitions = INBOUND.get_transitions(self.status, event.TOPIC)
        after = self._reduce(event)
        status, version = INBOUND.select_target_state(transitions, after), self.version + 1
        if after.awaited_codes and status != WAITING:
            after = replace(after, awaited_codes=())
        job = after.job.transition(after._select_job_state(status), version, self.job)
        if job.state == "scheduled" and isinstance(event, e.Asked):  # The due time may have changed.
            job = replace(job, enqueued_version=version)
        return replace(after, version=version, status=status, job=job)

    def _select_job_state(self, status: InboundStatus) -> JobState:
        if status != RECEIVED and status not in RUNNING:
            return "done"
        if self.job.owner_worker_id:
            return "reserved"
        return "scheduled" if self.wait_deadline is not None else "ready"

    def _reduce(self, event: Event) -> Inbound:
        match event:
            case e.Acked():
                return replace(self, acked=True)
            case e.HandlerStarted():
                return replace(self, attempts=event.number, backoff=None)
            case e.Handled() | e.Interrupted():
                return replace(self, error=None)
            case e.HandlerFailed():
                backoff = Backoff(event.at, event.delay)
                state = replace(self, error=event.error, backoff=backoff, is_last_failure_crash=event.crashed)
                state = state if event.crashed else replace(state, steps=reopen_failed_steps(self.steps))
                return replace(state, counted_failures=self.counted_failures + 1, crashes=self.crashes + event.crashed)
            case e.Dropped():
                return replace(self, dropped=event.reason)
            case e.HandedOver(is_retraction=True):
                return replace(self, attempts=self.attempts - 1)
            case e.Nacked():
                return replace(self, nacks=self.nacks + 1)
            case e.Released():
                return replace(self, job=replace(self.job, owner_worker_id=None))
            case e.Collected():
                return replace(self, collected=event.ids)
            case e.Merged():
                return replace(self, merged_into=event.into)
            case e.CancellationRequested():
                return replace(self, cancelled_by=event.by, is_dismissed=event.is_dismissal)
            case e.SessionReset():
                return replace(self, session_reset=event)
            case e.QuestionEvent():
                awaited_codes = (*self.awaited_codes, event.code) if isinstance(event, e.Asked) else self.awaited_codes
                return replace(self, questions=apply_question_event(self, event), awaited_codes=awaited_codes)
            case e.StepHeld():
                return replace(self, held_step=event.name, error=f"the step {event.name!r} may or may not have run")
            case e.StepEvent():
                is_resolved = isinstance(event, e.StepCompleted) and event.name == self.held_step
                state = replace(self, held_step=None) if is_resolved else self
                return replace(state, steps=apply_step_event(self.steps, event))
            case e.Retried():
                job = replace(self.job, owner_worker_id=None)
                # The dead letter's buttons were removed, so its open questions have to be asked again.
                questions = tuple(
                    replace(question, is_withdrawn=True) if question.is_open else question
                    for question in self.questions
                )
                state = replace(self, counted_failures=0, crashes=0, backoff=None, held_step=None)
                return replace(state, job=job, questions=questions)
        return self

    def get_queue_placement(self) -> QueuePlacement:
        envelope = self.envelope
        partition = envelope.conversation
        if envelope.concurrent:
            is_album = envelope.incoming.is_album_item and not envelope.bypasses_queue
            partition = derive_id(partition, ascii(envelope.incoming.album)) if is_album else self.id
        # The size is doubled because the raw event contains a second copy of the text.
        size = 2 * len(envelope.incoming.body.text)
        due_at = self.wait_deadline if self.job.state == "scheduled" else None
        return QueuePlacement(get_receive_queue(envelope.channel), partition, size, due_at)

    @property
    def wait_deadline(self) -> float | None:
        """When the handler's wait times out, or None if it can continue now."""
        if not self.awaited_codes or self.cancelled_by is not None:
            return None
        awaited = [question for question in self.questions if question.opened.code in self.awaited_codes]
        are_open = all(question.is_open for question in awaited)
        return min(question.opened.expires_at for question in awaited) if are_open else None

    @property
    def is_unacked(self) -> bool:
        return not self.acked

    @property
    def message(self) -> Message:
        envelope, incoming = self.envelope, self.envelope.incoming
        timestamp = incoming.timestamp or self.accepted_at
        message = Message(self.id, envelope.channel, "inbound", incoming.target, incoming.body, timestamp)
        return replace(
            message, account=envelope.account, sender=incoming.sender, origin=incoming.origin, raw=incoming.raw
        )

    def is_in_album_of(self, other: Inbound) -> bool:
        incoming, other_incoming = self.envelope.incoming, other.envelope.incoming
        return incoming.is_album_item and other_incoming.is_album_item and incoming.album == other_incoming.album

    def select_handled_event(self, members: Sequence[Inbound]) -> Inbound:
        """Return the event that selects this turn's handler. Any item of an album can have its command."""
        return next((event for event in (self, *members) if event.envelope.incoming.kind == "command"), self)

    def get_question(self, code: str) -> Question | None:
        return next((question for question in self.questions if question.opened.code == code), None)


class Received(InitialEvent, frozen=True):
    TOPIC: ClassVar[str] = "inbound.received"
    envelope: InboundEnvelope = field(name="arrival")
    owner_worker_id: str | None = field(default=None, name="holder")
    trace_context: TraceContext | None = None

    def create_state(self, stream: str, version: int) -> Inbound:
        job = Job("reserved" if self.owner_worker_id else "ready", owner_worker_id=self.owner_worker_id)
        return Inbound(stream, self.envelope, self.at, version, job=job, trace_context=self.trace_context)


def get_receive_queue(channel: str) -> str:
    return f"receive:{channel}"
