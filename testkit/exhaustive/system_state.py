"""One state of the explored system: the production aggregate of a message, and its environment."""

from ...domain.actions import CallPlatform
from ...domain.batch import Unit
from ...domain.clock import ClockReading
from ...domain.event import Event
from ...domain.failure import Failure
from ...domain.outbound.state import Outbound
from ...domain.receipt import ReceiptPart, Verdict
from ...domain.value import Value

NOW = ClockReading(0.0, 0.0, "boot")
"""Every time is relative to the present, so a tick moves the stored times back."""

type CallResult = tuple[ReceiptPart, ...] | Verdict | Failure


class Request(Value, frozen=True):
    """A request to post, edit or delete a message."""

    unit: Unit
    key: str
    follows_later_message: bool
    """Its attempt started after the conversation's next message was posted."""
    age: float = 0.0
    """Ticks since its attempt started."""


class Post(Value, frozen=True):
    """A message in the chat."""

    index: int
    key: str
    platform_id: str
    text: str | None
    """None once it is deleted."""
    age: float = 0.0


class PendingCall(Value, frozen=True):
    """A call whose result its worker has not recorded."""

    action: CallPlatform
    request: Request | None = None
    """The request, until it is written. A lookup has none."""
    result: CallResult | None = None


class History(Value, frozen=True):
    """What the invariants need to know about the events and the hooks so far."""

    receipt_indexes: frozenset[int] = frozenset()
    resent_indexes: tuple[int, ...] = ()
    """The unit's index, for each resend that the policy or an operator chose."""
    has_operator_resend: bool = False
    records_overtaking: bool = False
    records_late_arrival: bool = False
    has_run_success_hook: bool = False
    has_failed_cleanup: bool = False
    """A cleanup task was given up, or an abandoned final has a part whose platform id is unknown."""
    has_late_effect: bool = False
    """A request took effect after the owner had stopped waiting for it."""


class SystemState(Value, frozen=True):
    message: Outbound
    owner_call: PendingCall | None = None
    """The call of the worker that has the lease."""
    stale_calls: tuple[PendingCall, ...] = ()
    """One call for each worker that froze during it, and was replaced."""
    journal_result: CallResult | None = None
    """What the journal of a crashed worker says about the current attempt."""
    delayed_requests: tuple[Request, ...] = ()
    posts: tuple[Post, ...] = ()
    is_later_message_posted: bool = False
    history: History = History()
    last_events: tuple[Event, ...] = ()
    """The events of the step that led here, for the text of a counterexample."""
