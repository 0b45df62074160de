"""The events of an inbound stream that follow `Received`."""

from typing import ClassVar, Literal

from msgspec import field

from ..clock import ClockReading
from ..content import Body
from ..event import Event
from ..ids import derive_id
from ..message import Sender
from ..options import AckPolicy, AckReason

type DropReason = Literal[
    "own_message",
    "failure_echo",
    "preflight",
    "unsupported",
    "not_allowed",
    "bot",
    "not_mentioned",
    "bot_loop",
    "stray_answer",
    "no_handler",
    "dismissed",
]
type QuestionKind = Literal["approval", "text", "choice"]

NAMED_PREFIX = "named:"


class Dropped(Event, frozen=True):
    TOPIC: ClassVar[str] = "inbound.dropped"
    reason: DropReason
    detail: str | None = None


class Acked(Event, frozen=True):
    """The event may now be acknowledged to the platform."""

    TOPIC: ClassVar[str] = "inbound.acked"
    policy: AckPolicy
    reason: AckReason | None = None


class Nacked(Event, frozen=True):
    TOPIC: ClassVar[str] = "inbound.nacked"
    error: str


class Released(Event, frozen=True):
    """The receive context that reserved the event released it, or its worker crashed."""

    TOPIC: ClassVar[str] = "inbound.released"


class Collected(Event, frozen=True):
    """The later messages `ids` are passed to this event's handler, on every attempt."""

    TOPIC: ClassVar[str] = "inbound.collected"
    ids: tuple[str, ...]


class Merged(Event, frozen=True):
    """The event is handled as part of `into`: it was collected into it, answers its question, or is a report on it."""

    TOPIC: ClassVar[str] = "inbound.merged"
    into: str


class HandlerStarted(Event, frozen=True):
    TOPIC: ClassVar[str] = "inbound.handler_started"
    number: int
    worker: str


class HandlerFailed(Event, frozen=True):
    TOPIC: ClassVar[str] = "inbound.handler_failed"
    error: str
    delay: float = 0.0
    crashed: bool = False
    """The worker crashed while the handler ran."""


class HandedOver(Event, frozen=True):
    """The handler was stopped for an external reason, so this does not count against `handler_attempts`."""

    TOPIC: ClassVar[str] = "inbound.handed_over"
    is_retraction: bool = False
    """The handler was never called, so the next attempt has the same number."""


class Handled(Event, frozen=True):
    TOPIC: ClassVar[str] = "inbound.handled"


class Interrupted(Event, frozen=True):
    TOPIC: ClassVar[str] = "inbound.interrupted"
    inbound_id: str = field(name="by")
    """The id of the newer message."""


class CancellationRequested(Event, frozen=True):
    """The turn must end, whichever worker has it."""

    TOPIC: ClassVar[str] = "inbound.cancellation_requested"
    by: str
    """The id of the message that ends it, or an operator."""
    is_dismissal: bool = False
    """`by` is an operator."""


class SessionReset(Event, frozen=True):
    """Later transcripts of the session start after this event and its replies, or with it if `keeps_event` is set."""

    TOPIC: ClassVar[str] = "inbound.session_reset"
    keeps_event: bool = False


class ReplySuperseded(Event, frozen=True):
    """A handler retry produced different content for the existing message `reply`. `body` is withheld."""

    TOPIC: ClassVar[str] = "inbound.reply_superseded"
    reply: str
    body: Body


class ReplyCorrected(Event, frozen=True):
    """A withheld reply replaces `reply`. Recorded before `correction`, which is an edit or a new message."""

    TOPIC: ClassVar[str] = "inbound.reply_corrected"
    reply: str
    correction: str
    is_edit: bool = False


class QuestionEvent(Event, frozen=True):
    code: str


class QuestionOpened(QuestionEvent, frozen=True):
    """Recorded before the question's message, so that no answer can precede it."""

    TOPIC: ClassVar[str] = "inbound.question_opened"
    name: str
    """Identifies the question across reruns: its index in the run, or the handler's name for it."""
    fingerprint: str
    """A digest of its text, its labels and its recipients."""
    address: str
    expires_at: float
    user_ids: tuple[str, ...] = field(default=(), name="people")
    """Who may answer. Empty for the person in the direct chat `address`."""
    kind: QuestionKind = "approval"
    labels: tuple[str, ...] = ("Yes", "No")
    preview_text: str = ""
    """The text so far of a live reply in the same chat, on which the answer may be based."""

    @property
    def is_named(self) -> bool:
        return self.name.startswith(NAMED_PREFIX)

    @property
    def reply_name(self) -> str:
        return f"ask:{self.code}"

    def derive_message_id(self, inbound_id: str) -> str:
        channel, _, conversation = self.address.partition(":")
        return derive_id(channel, conversation, f"{inbound_id}:{self.reply_name}")


class Asked(QuestionEvent, frozen=True):
    """The handler waits for the answer, and leaves its partition."""

    TOPIC: ClassVar[str] = "inbound.asked"
    user_id: str = field(name="person")
    expires_at: float


class Answered(QuestionEvent, frozen=True):
    TOPIC: ClassVar[str] = "inbound.answered"
    approved: bool
    """False for a refusal, or if no answer arrived."""
    inbound_id: str | None = field(default=None, name="by")
    """The id of the event that contains the answer, or None if no answer arrived."""
    text: str | None = None
    """The typed text, or the chosen label."""
    sender: Sender | None = None
    is_undeliverable: bool = False

    @property
    def has_timed_out(self) -> bool:
        return self.inbound_id is None and not self.is_undeliverable


class AnswerDelivered(QuestionEvent, frozen=True):
    """An approval or a choice is returned to the handler, which may act on it."""

    TOPIC: ClassVar[str] = "inbound.answer_delivered"


class QuestionWithdrawn(QuestionEvent, frozen=True):
    """The handler no longer waits for this question, or a rerun has reworded it."""

    TOPIC: ClassVar[str] = "inbound.question_withdrawn"


class WaitEnded(Event, frozen=True):
    """The handler resumed. `Answered` does not imply this, since an answer can arrive after a worker crash."""

    TOPIC: ClassVar[str] = "inbound.wait_ended"


class StepEvent(Event, frozen=True):
    name: str
    """The handler's name for the step, followed by `#2`, `#3` and so on if one run repeats it."""


class StepStarted(StepEvent, frozen=True):
    TOPIC: ClassVar[str] = "inbound.step_started"
    number: int
    arguments_digest: str
    is_idempotent: bool
    restored_at: float | None = None
    """The time of a restore that may have lost this attempt's record. If it is set, the function was not called."""
    timeout: float | None = None
    """None for an idempotent step, which has no late-arrival window."""
    clock_reading: ClockReading | None = field(default=None, name="clock")


class StepCompleted(StepEvent, frozen=True):
    TOPIC: ClassVar[str] = "inbound.step_completed"
    result: str
    """As JSON."""
    type_name: str | None = None
    """The result's type, unless that is one of JSON's. It is only for error messages, and is never imported."""
    by: str | None = None
    """An operator, or `reconcile` for the step's callback. None if the function returned the result."""


class StepFailed(StepEvent, frozen=True):
    TOPIC: ClassVar[str] = "inbound.step_failed"
    error: str
    may_have_run: bool = False
    """The step is not idempotent, and may have had its effect before the error."""
    delay: float | None = None
    """The seconds until its next attempt, or None if the handler gets the error."""


class StepCleared(StepEvent, frozen=True):
    """A step with an unknown outcome may run again, according to its callback or the operator `by`."""

    TOPIC: ClassVar[str] = "inbound.step_cleared"
    by: str | None = None


class StepDiverged(StepEvent, frozen=True):
    """A rerun passed other arguments to a step that had already started."""

    TOPIC: ClassVar[str] = "inbound.step_diverged"


class StepHeld(StepEvent, frozen=True):
    """A step has an unknown outcome that only an operator can resolve, so the event becomes a dead letter."""

    TOPIC: ClassVar[str] = "inbound.step_held"


class DeadLettered(Event, frozen=True):
    TOPIC: ClassVar[str] = "inbound.dead_lettered"


class Retried(Event, frozen=True):
    TOPIC: ClassVar[str] = "inbound.retried"
    by: str
