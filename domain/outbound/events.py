"""The events of an outbound message that follow `IntentRecorded`."""

from typing import ClassVar, Literal

from msgspec import field

from ..batch import Unit
from ..clock import ClockReading
from ..event import Event
from ..failure import Failure
from ..receipt import ReceiptPart
from ..target import Target
from ..value import Json

type Delivery = Literal["delivered", "read", "undeliverable"]
DELIVERY_RANK: dict[Delivery | None, int] = {None: 0, "undeliverable": 1, "delivered": 2, "read": 3}
"""Reports arrive in any order, and the highest rank for a platform message wins."""


class Queued(Event, frozen=True):
    """The send context that reserved the message submitted it for sending."""

    TOPIC: ClassVar[str] = "outbound.queued"


class Released(Event, frozen=True):
    """The worker that reserved the message released it, or crashed."""

    TOPIC: ClassVar[str] = "outbound.released"


class BecameDue(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.became_due"
    after_position: int | None = field(default=None, name="behind")
    """The job is sorted after this log position, and so before every message accepted since its due time."""


class Deferred(Event, frozen=True):
    """A revision leaves its partition for `delay` seconds, so that no earlier edit of its message can overwrite it."""

    TOPIC: ClassVar[str] = "outbound.deferred"
    delay: float
    sequence_number: int
    """The deferred revisions of one message are applied in this order."""
    monotonic_time: float = field(name="ticks")
    boot_id: str = field(name="clock")
    awaited_edits: tuple[str, ...] = ()
    """The unconfirmed edits that cannot take effect after `delay`, each as `MESSAGE_ID/ATTEMPT`."""

    @property
    def clock_reading(self) -> ClockReading:
        return ClockReading(self.at, self.monotonic_time, self.boot_id)


class DeferralEnded(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.deferral_ended"


class BatchRendered(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.batch_rendered"
    units: tuple[Unit, ...]
    baseline: tuple[ReceiptPart, ...] | None = None
    """For a revision: the visible parts, if no earlier revision can change them. The next revision starts here."""


class UnitPrepared(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.unit_prepared"
    prepared: Json


class UnitReplaced(Event, frozen=True):
    """The current unit is replaced by `units`."""

    TOPIC: ClassVar[str] = "outbound.unit_replaced"
    reason: Literal["fallback", "repeat_label"]
    units: tuple[Unit, ...]


class Rerouted(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.rerouted"
    target: Target


class AttemptStarted(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.attempt_started"
    SKIP_VALIDATION: ClassVar[bool] = True
    number: int
    unit: int
    deadline: float
    """The request is never written after this."""
    worker: str
    monotonic_time: float = field(name="ticks")
    boot_id: str = field(name="clock")

    @property
    def clock_reading(self) -> ClockReading:
        return ClockReading(self.at, self.monotonic_time, self.boot_id)


class AttemptRecovered(Event, frozen=True):
    """The attempt's worker stopped, and the next events record the outcome that its call journal had."""

    TOPIC: ClassVar[str] = "outbound.attempt_recovered"
    is_written: bool = field(default=True, name="written")


class PartRecorded(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.part_recorded"
    parts: tuple[ReceiptPart, ...]


class UnitSkipped(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.unit_skipped"
    failure: Failure


class RetryScheduled(Event, frozen=True):
    """The attempt provably posted nothing, and is retried after `delay` seconds."""

    TOPIC: ClassVar[str] = "outbound.retry_scheduled"
    failure: Failure
    delay: float


class Failed(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.failed"
    failure: Failure
    replaces_previews: bool = False
    """All of a live message's final text is posted, and only an attachment, a poll or buttons are not."""


class OutcomeUnknown(Event, frozen=True):
    """The attempt ended in an ambiguous error, or its worker crashed."""

    TOPIC: ClassVar[str] = "outbound.outcome_unknown"
    failure: Failure


class Restored(Event, frozen=True):
    """The ledger was restored from a backup. The message may have been sent between `backup_at` and `at`."""

    TOPIC: ClassVar[str] = "outbound.restored"
    backup_at: float
    monotonic_time: float = field(name="ticks")
    boot_id: str = field(name="clock")


class PossiblySent(Event, frozen=True):
    """The next unit of a restored message has an unknown outcome, although no attempt is on record."""

    TOPIC: ClassVar[str] = "outbound.possibly_sent"
    deadline: float
    """The latest time at which a request from before the restore can have been written."""


class RepeatRuledOut(Event, frozen=True):
    """A possibly sent unit was rejected, has expired, or is past its idempotency window, so it is not retried."""

    TOPIC: ClassVar[str] = "outbound.repeat_ruled_out"
    failure: Failure


class RepeatAllowed(Event, frozen=True):
    """A retry is idempotent, so it may start after `delay` seconds. The outcome stays unknown until it succeeds."""

    TOPIC: ClassVar[str] = "outbound.repeat_allowed"
    delay: float


class Found(Event, frozen=True):
    """Reconciliation found the unit on the platform, or the operator `by` resolved it as sent."""

    TOPIC: ClassVar[str] = "outbound.found"
    parts: tuple[ReceiptPart, ...]
    by: str | None = None


class ProvedNotSent(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.proved_not_sent"
    has_fallback: bool = False
    """Set only after a restore. The proof does not cover the unit's fallback."""


class CheckUnresolved(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.check_unresolved"
    detail: str
    delay: float
    is_final: bool = False
    """A further check would have the same result."""


class CheckDeferred(Event, frozen=True):
    """A check decided nothing, and the next one waits for the late-arrival window or else posts a placeholder."""

    TOPIC: ClassVar[str] = "outbound.check_deferred"
    detail: str = ""
    needs_placeholder: bool = False


class PlaceholderStarted(Event, frozen=True):
    """A check starts that may post one placeholder, and then deletes it."""

    TOPIC: ClassVar[str] = "outbound.placeholder_started"
    deadline: float
    monotonic_time: float = field(name="ticks")
    boot_id: str = field(name="clock")

    @property
    def clock_reading(self) -> ClockReading:
        return ClockReading(self.at, self.monotonic_time, self.boot_id)


class PlaceholderRemoved(Event, frozen=True):
    """The latest check deleted its placeholder, or did not post one."""

    TOPIC: ClassVar[str] = "outbound.placeholder_removed"


class Held(Event, frozen=True):
    """No automatic recovery action is left. The job leaves its partition and awaits an operator."""

    TOPIC: ClassVar[str] = "outbound.held"
    blocks_partition: bool = False
    """The job leaves its partition only at `LateArrivalWindowEnded`."""


class LateArrivalWindowEnded(Event, frozen=True):
    """The request of a held message can no longer take effect, so the conversation's next message is sent."""

    TOPIC: ClassVar[str] = "outbound.late_arrival_window_ended"


class LateArrivalPossible(Event, frozen=True):
    """The message left its partition while its request could still post it, possibly after later messages."""

    TOPIC: ClassVar[str] = "outbound.late_arrival_possible"


class Overtaken(Event, frozen=True):
    """The rest of a message that was held, or had failed, is sent after a later message of its conversation."""

    TOPIC: ClassVar[str] = "outbound.overtaken"
    later_message_id: str


class ResendChosen(Event, frozen=True):
    """The operator `by`, or else the channel's `on_unknown` policy, accepted the risk of a duplicate."""

    TOPIC: ClassVar[str] = "outbound.resend_chosen"
    by: str | None = None


class LateReceiptRecorded(Event, frozen=True):
    """A receipt for the current unit arrived after its attempt was recorded as ended."""

    TOPIC: ClassVar[str] = "outbound.late_receipt_recorded"
    parts: tuple[ReceiptPart, ...]


class ReceiptAmended(Event, frozen=True):
    """A late receipt supplies the platform ids of a unit that was skipped, or resolved by an operator."""

    TOPIC: ClassVar[str] = "outbound.receipt_amended"
    parts: tuple[ReceiptPart, ...]


class DuplicateRecorded(Event, frozen=True):
    """A second receipt for one unit: the chat shows it twice."""

    TOPIC: ClassVar[str] = "outbound.duplicate_recorded"
    parts: tuple[ReceiptPart, ...]


class ReceiptCommitted(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.receipt_committed"
    SKIP_VALIDATION: ClassVar[bool] = True
    hook_errors: tuple[str, ...] = ()


class CancellationRequested(Event, frozen=True):
    """A cancellation that found an attempt in flight. It applies when that attempt ends with a unit still unsent."""

    TOPIC: ClassVar[str] = "outbound.cancellation_requested"
    by: str


class Cancelled(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.cancelled"
    by: str


class Suppressed(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.suppressed"
    reason: str


class Retried(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.retried"
    by: str


class DeliveryReported(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.delivery_reported"
    delivery: Delivery
    platform_id: str | None = None
    detail: str | None = None


class UndeliverableDismissed(Event, frozen=True):
    """The operator `by` has seen that a sent message is undeliverable."""

    TOPIC: ClassVar[str] = "outbound.undeliverable_dismissed"
    by: str


class Acked(Event, frozen=True):
    """The hooks and the cleanup of the current status have finished."""

    TOPIC: ClassVar[str] = "outbound.acked"
    SKIP_VALIDATION: ClassVar[bool] = True
    hook_errors: tuple[str, ...] = ()
