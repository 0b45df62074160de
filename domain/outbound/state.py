"""The outbound aggregate: the fold of one message's events.

An intent is rendered once into units, which are sent one at a time, in order. The attempt, failure and unknown-outcome
fields describe the current unit, and are reset when `next_unit_index` advances. `apply` has four steps:

1. The transition table rejects an event that the current status does not allow.
2. The event's reducer updates the fields, and the table's conditions on the result select the new status.
3. For a live message, `Live.apply` updates the previews and the phase.
4. The job state is derived from the results, and determines the message's position in the job queue.
"""

from typing import ClassVar

from msgspec import field
from msgspec.structs import replace

from ..batch import Batch, Unit
from ..clock import Backoff, ClockAnchor, ClockReading
from ..errors import IllegalMove
from ..event import Event, InitialEvent
from ..failure import Failure
from ..job import FINALIZER_PARTITION_PREFIX, Job, JobState, QueuePlacement
from ..live import events as live_events
from ..live.state import Live
from ..message import Message
from ..receipt import Receipt, ReceiptPart, get_visible_parts
from ..target import Target
from ..trace_context import TraceContext
from ..value import Value
from . import events as e
from .intent import Intent
from .reducers import REDUCERS, CheckProgress, UnknownOutcome
from .transitions import ENDED, OUTBOUND, Status

_REACTION_PARTITION_SUFFIX = "\x1freactions"
"""Reactions have a partition of their own, so that their rate limits and retries delay no message."""
_LIVE_TOPICS = frozenset(member.TOPIC for member in vars(live_events).values() if hasattr(member, "TOPIC"))


class Outbound(Value, frozen=True):
    """The stored state of an outbound message, folded from its history."""

    id: str
    intent: Intent
    target: Target
    accepted_at: float
    expires_at: float
    updated_at: float
    version: int = 1
    status: Status = "pending"
    job: Job = Job()
    anchor: ClockAnchor | None = None
    """Taken when the message was accepted, so that a later step of the wall clock does not expire it."""
    live: Live | None = None

    is_rendered: bool = False
    units: tuple[Unit, ...] = ()
    baseline: tuple[ReceiptPart, ...] | None = None
    next_unit_index: int = 0
    """The index of the first unit that is neither posted nor skipped."""
    parts: tuple[ReceiptPart, ...] = ()
    posted_at: float = 0.0
    """When the latest part was confirmed. If that was after its attempt had ended, when the attempt started."""
    skipped: tuple[int, ...] = ()
    duplicates: tuple[ReceiptPart, ...] = ()

    attempt: e.AttemptStarted | None = None
    """The latest attempt."""
    failure: Failure | None = None
    consecutive_failures: int = 0
    """Failures of the current unit: the exponent of its backoff."""
    counted_failures: int = 0
    """The failures that count against `max_attempts`."""
    crashes: int = 0
    """The failures that were worker crashes."""
    backoff: Backoff | None = None
    unknown_outcome: UnknownOutcome | None = None
    check_progress: CheckProgress | None = None
    unconfirmed_edit: e.AttemptStarted | None = None
    """The latest attempt at an edit or a reaction with an unknown outcome. It can take effect even after its retry."""
    deferral: e.Deferred | None = None
    """The latest deferral of this revision or reaction."""
    may_be_overtaken: bool = False
    """It was held, or resumed by a late receipt, and the history does not yet say if a later message came first."""
    resends: int = 0
    needs_label: bool = False
    restored: e.Restored | None = None
    """Set while the remaining units may have been sent after the backup that this ledger was restored from."""
    deferred_restore: e.Restored | None = None
    """`restored`, while the current unit is proved not sent. That proves nothing about its fallback or later units."""
    may_have_posted_fallback: bool = False
    """The current unit has a fallback, which may have been posted after the backup of `deferred_restore`."""
    has_lost_attempts: bool = False
    """A resend has cleared `restored`, but the platform may still know the idempotency keys of the later units."""

    cancellation_requested_by: str | None = None
    """While it is set, no attempt starts."""
    is_suppressed: bool = False
    needs_success_hook: bool = False
    """An operator's command committed the receipt, so `after_send_success` has not run before that."""
    deliveries: tuple[tuple[str | None, e.Delivery], ...] = ()
    """The most advanced delivery report for each platform id."""
    delivery: e.Delivery | None = None
    """The least advanced of `deliveries`, so that a read part does not hide an undeliverable one."""
    undeliverable_reason: str | None = None
    undeliverable_dismissed_by: str | None = None
    trace_context: TraceContext | None = None

    def apply(self, event: Event) -> Outbound:
        transitions = OUTBOUND.get_transitions(self.status, event.TOPIC)
        reducer = REDUCERS.get(type(event))
        after = self if reducer is None else reducer(self, event)
        status = OUTBOUND.select_target_state(transitions, after)
        live, job, version = after.live, after.job, self.version + 1
        if live is not None:
            live = live.apply(event, self)
        elif event.TOPIC in _LIVE_TOPICS:
            raise IllegalMove(f"{event.get_type_name()} requires a live message, and {self.id} is not one")
        if after.check_progress is not None and status != self.status:
            after = replace(after, check_progress=None)
        if status != self.status and (job.is_acked or job.is_held):
            job = replace(job, is_acked=False, is_held=False, blocks_partition=False)
        if (job_state := _select_job_state(job, status, live)) != job.state or job_state == "reserved":
            job = job.transition(job_state, version, self.job)
        return replace(after, version=version, status=status, live=live, job=job, updated_at=event.at)

    def get_queue_placement(self) -> QueuePlacement:
        intent, job = self.intent, self.job
        queue, size = get_send_queue(intent.channel), len(intent.body.text)
        if job.state == "finalizing":
            return QueuePlacement(queue, FINALIZER_PARTITION_PREFIX + intent.conversation, size)
        if job.state == "cleanup":
            return QueuePlacement(queue, self.id, size)
        if job.state == "deferred":
            return QueuePlacement(queue, f"{intent.target_message_id or intent.tags[0]}/revisions", size)
        if intent.reaction is not None:
            return QueuePlacement(queue, intent.conversation + _REACTION_PARTITION_SUFFIX, size)
        if job.state != "ready":
            due_at = intent.send_at if job.state == "scheduled" else None
            return QueuePlacement(queue, intent.conversation, size, due_at)
        is_bulk = intent.relation_kind == "broadcast"
        if job.due_version == job.enqueued_version:
            return QueuePlacement(queue, intent.conversation, size, None, job.after_position, intent.send_at, is_bulk)
        return QueuePlacement(queue, intent.conversation, size, is_bulk=is_bulk)

    @property
    def is_reserved(self) -> bool:
        return not self.job.is_queued

    @property
    def has_content(self) -> bool:
        """A live message has no content until its final is recorded. A status line never has any."""
        return self.live is None or not self.live.awaits_final

    @property
    def is_held(self) -> bool:
        return self.job.is_held

    @property
    def is_undeliverable(self) -> bool:
        """The platform accepted the whole message, and then reported that it cannot deliver a part."""
        return self.delivery == "undeliverable" and self.status == "sent"

    @property
    def is_complete(self) -> bool:
        return self.next_unit_index == len(self.units)

    @property
    def doubtful(self) -> bool:
        """Whether the current unit has an unknown outcome, and so may have been posted."""
        return self.unknown_outcome is not None

    @property
    def may_be_posted(self) -> bool:
        """Like `doubtful`, but also true after a restore, before a worker has recorded the unknown outcome."""
        return self.unknown_outcome is not None or self.restored is not None

    @property
    def may_have_lost_post(self) -> bool:
        """Whether a restore may have discarded the record of a post of a remaining unit, or of its fallback."""
        has_remaining_units = not (self.is_rendered and self.is_complete)
        return self.may_have_posted_fallback or (self.restored is not None and has_remaining_units)

    @property
    def has_known_outcome(self) -> bool:
        return self.unknown_outcome is None

    @property
    def unit(self) -> Unit:
        try:
            unit = self.units[self.next_unit_index]
        except IndexError:
            raise IllegalMove(f"message {self.id} has no unsent unit") from None
        # An anchored unit edits the placeholder that the previous unit posted.
        return replace(unit, target_part=self.parts[-1]) if unit.action == "edit" and unit.target_part is None else unit

    @property
    def shown_parts(self) -> tuple[ReceiptPart, ...]:
        """One part for each platform message, including previews and placeholders that became the final."""
        reused_previews = self.live.previews[: self.live.reused_preview_count] if self.live else ()
        is_multipart_send = len(self.parts) > 1 and self.intent.action == "send"
        if reused_previews or (is_multipart_send and any(unit.is_idempotent for unit in self.units)):
            return tuple(get_visible_parts([*(preview.part for preview in reused_previews), *self.parts]))
        return self.parts

    @property
    def attempts(self) -> int:
        return 0 if self.attempt is None else self.attempt.number

    @property
    def batch(self) -> Batch | None:
        return Batch(self.id, self.units, self.intent.atomicity) if self.units else None

    @property
    def receipt(self) -> Receipt | None:
        if not self.parts:
            return None
        intent = self.intent
        return Receipt(self.id, intent.channel, self.target, self.shown_parts, self.posted_at, intent.body.visible_to)

    @property
    def message(self) -> Message:
        intent = self.intent
        message = Message(self.id, intent.channel, "outbound", self.target, intent.body, self.accepted_at)
        return replace(message, relation=intent.relation, origin=intent.origin, key=intent.key, tags=intent.tags)

    def get_remaining_lifetime(self, now: ClockReading) -> float:
        """Return the seconds until the message expires."""
        return self.expires_at - now.get_steady_time(self.anchor)


class IntentRecorded(InitialEvent, frozen=True):
    TOPIC: ClassVar[str] = "outbound.intent_recorded"
    intent: Intent
    owner_worker_id: str | None = field(default=None, name="holder")
    anchor: ClockAnchor | None = None
    turn_id: str | None = None
    """The inbound event whose handler sent the message, unless it is a reply, whose relation has that id."""
    trace_context: TraceContext | None = None

    def create_state(self, stream: str, version: int) -> Outbound:
        intent, at, owner = self.intent, self.at, self.owner_worker_id
        due_at = max(at, intent.send_at or at)
        expires_at = due_at + intent.expire_after
        state = Outbound(
            stream,
            intent,
            intent.target,
            at,
            expires_at,
            at,
            version,
            anchor=self.anchor,
            trace_context=self.trace_context,
        )
        if owner is None and due_at == at:
            return state
        job = Job(owner_worker_id=owner, is_queued=owner is None, is_scheduled=due_at > at)
        return replace(state, job=replace(job, state=_select_job_state(job, "pending", None)))


def _select_job_state(job: Job, status: Status, live: Live | None) -> JobState:
    if live is not None and status in ENDED and live.cleanup_task:
        return "cleanup"
    if job.is_acked:
        return "done"
    if status == "committing":
        return "reserved" if job.owner_worker_id else "finalizing"
    if (job.is_held and not job.blocks_partition) or status in ENDED:
        return "finalizing"
    if not job.is_queued:
        return "reserved"
    return "scheduled" if job.is_scheduled else "deferred" if job.is_deferred else "ready"


def get_send_queue(channel: str) -> str:
    return f"send:{channel}"
