"""The interface between the deciders and the executor.

A decider is a pure function. Given a message's state, an `Observation` and its channel's `Policy`, it returns the
next `Action`. The executor performs that action, records its result and asks again. So a first send and a recovery
are the same code, and a property test can drive the production decisions without an event loop.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from .batch import Unit
from .capabilities import Capabilities
from .clock import Backoff, ClockReading
from .event import Event
from .failure import Failure
from .live.events import PreviewCall
from .options import ChannelOptions
from .outbound.events import AttemptStarted, PlaceholderStarted
from .receipt import ReceiptPart
from .value import Value

RECOVERY, FINAL, PREVIEW, BROADCAST = range(4)
"""The priorities of platform calls. A lower number is admitted first."""

type HookKind = Literal["before_send", "after_send_success", "after_commit", "on_failed", "on_unknown"]
type PreviewOperation = Literal[
    "update_preview", "interrupt_preview", "delete_preview", "reconcile_preview", "repost_preview"
]
type Operation = Literal["prepare", "send", "reconcile"] | PreviewOperation
type RecordedCall = AttemptStarted | PreviewCall | PlaceholderStarted
"""The start event of a call that can change a chat."""
type Fact = Literal[
    "revisions",
    "screening",
    "newer_message_id",
    "overtaking_message_id",
    "batch",
    "attempt_result",
    "preview_result",
]


class UnitRules(Protocol):
    """The pure part of an adapter."""

    def needs_preparation(self, unit: Unit) -> bool: ...

    def label_repeat(self, unit: Unit) -> Sequence[Unit]: ...

    def render_fallback(self, unit: Unit) -> Sequence[Unit]: ...

    def split_rejected(self, unit: Unit) -> Sequence[Unit]: ...

    def append_interrupted_marker(self, markup: str) -> str: ...


class HookAvailability(Protocol):
    def has_hooks(self, kind: HookKind) -> bool: ...

    def satisfies(self, required_hooks: Sequence[str]) -> bool: ...


class Policy(NamedTuple):
    """What one worker knows about one channel."""

    worker_id: str
    options: ChannelOptions
    capabilities: Capabilities
    unit_rules: UnitRules
    hooks: HookAvailability


class Observation(Value, frozen=True):
    """The inputs of one decision that are not in the event log."""

    now: ClockReading
    jitter: float
    """Drawn from [0, 1)."""
    first_seen_at: ClockReading
    """When this worker began the job."""
    version_seen_at: ClockReading
    """When this worker first saw the message's current version."""
    facts: Mapping[Fact, Any]
    """The results of the `Query` actions of this decision so far."""
    abort_failure: Failure | None = None
    """Why a direct send must not wait: it cannot outlive its caller, so it cannot wait for new credentials."""
    is_durable: bool = True
    """False for a direct send, of which no later message can know."""

    def get_remaining_seconds(self, backoff: Backoff | None) -> float:
        """Return the rest of `backoff`. The monotonic clock bounds it, in case the wall clock was set back."""
        if backoff is None:
            return 0.0
        elapsed = self.now.monotonic_time - self.version_seen_at.monotonic_time
        return min(backoff.get_remaining_seconds(self.now.wall), backoff.seconds - elapsed)


class Append(Value, frozen=True):
    events: Sequence[Event]


class Sleep(Value, frozen=True):
    """Wait for `seconds`, or until the message changes."""

    seconds: float


class Query(Value, frozen=True):
    """Read `fact`, and decide again with it in `Observation.facts`."""

    fact: Fact


class Render(Value, frozen=True):
    """Run the `before_send` hooks, and render the intent into units."""


class Check(Value, frozen=True):
    """What a reconciliation call may assume, and may do."""

    first_call: RecordedCall
    """The earliest call that may have posted the unit."""
    last_call: RecordedCall
    """The latest call that may have posted the unit or a placeholder."""
    is_settled: bool
    """The late-arrival window of `last_call` has ended. Until then, `not_sent` is ignored."""
    may_defer: bool
    """This is the first settled check, and another one follows shortly if it is unresolved."""
    may_post_placeholder: bool = False
    lost_placeholder_count: int = 0
    """The placeholders of earlier checks that may be in the chat. They are deleted before `sent` or `not_sent`."""


class CallPlatform(Value, frozen=True):
    """Acquire a permit, record `start_event`, call the adapter, record the result, and release the permit."""

    operation: Operation
    unit: Unit
    version: int
    """The stream's version once `start_event` is recorded. A result that only reads the chat is stale after it."""
    permit_timeout: float
    priority: int = FINAL
    start_event: RecordedCall | None = None
    previous_parts: tuple[ReceiptPart, ...] = ()
    first_attempt_at: float | None = None
    """The time of the earliest attempt that may have posted `unit`."""
    stream_text: str | None = None
    """For a preview in the platform's native stream: the text that it shows before this call."""
    check: Check | None = None


class RunHooks(Value, frozen=True):
    kinds: tuple[HookKind, ...]


class RunHandler(Value, frozen=True):
    is_isolated: bool
    """The event was being handled at several crashes, so it must not start together with others like it."""


class ResumeHandler(Value, frozen=True):
    """Continue a handler whose wait has ended, or hand it over to a rerun if this worker does not have its task."""


class EndTurn(Value, frozen=True):
    """Remove the buttons of the turn's questions and then append `events`, so that a crash cannot skip that."""

    events: Sequence[Event]


class MoveToDeadLetter(EndTurn, frozen=True):
    """Enqueue the failure notice too."""


class Done(Value, frozen=True):
    """This worker has nothing to do for the job."""


type Action = Append | Sleep | Query | Render | CallPlatform | RunHooks | RunHandler | ResumeHandler | EndTurn | Done
