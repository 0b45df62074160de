"""The tombstone of an erased or pruned message. It keeps the id reserved, and records who removed the message."""

from hashlib import blake2b
from typing import ClassVar, Literal

from msgspec import json
from msgspec.structs import replace

from .errors import IllegalMove, MessageErased
from .event import Event, InitialEvent
from .failure import Failure
from .ids import derive_id
from .job import Job
from .message import Direction
from .outbound.intent import Intent
from .outbound.state import Outbound
from .outcomes import ReportFacts
from .value import Value

type Reason = Literal["erased", "pruned"]


def digest_content(intent: Intent) -> str:
    """Return 48 bits, salted with the key and the address. A tombstone stores neither, so a guess needs all three."""
    content = json.encode((intent.key, intent.address, intent.body, intent.action, intent.target_message_id))
    return blake2b(json.encode(json.decode(content), order="sorted"), digest_size=6).hexdigest()


def digest_session(key: str) -> str:
    return f"reset:{derive_id(key)}"


class SessionBoundary(Value, frozen=True):
    """What remains of a `SessionReset`."""

    session_digest: str
    keeps_event: bool = False


class Erased(InitialEvent, frozen=True):
    TOPIC: ClassVar[str] = "tombstone.erased"
    TRUNCATES_STREAM: ClassVar[bool] = True
    reason: Reason
    by: str
    position: int
    """The log position of the message's first event. This and the next fields keep its order in listings."""
    accepted_at: float
    direction: Direction
    relation: str
    content_digest: str | None = None
    """Only for a pruned message with a key. See `digest_content`."""
    report_facts: ReportFacts | None = None
    """Keeps the message in reports."""
    session_boundary: SessionBoundary | None = None
    """Only for an event that reset its session, while the session has messages that the reset hides."""

    def create_state(self, stream: str, version: int) -> Tombstone:
        return Tombstone(stream, version, self)


class Tombstone(Value, frozen=True):
    """What remains of a message after it is erased or pruned."""

    id: str
    version: int
    erasure: Erased

    @property
    def status(self) -> Reason:
        return self.erasure.reason

    def apply(self, event: Event) -> Tombstone:
        raise IllegalMove(f"event {event.TOPIC} is not allowed: message {self.id} was {self.status}")

    def create_error(self) -> MessageErased:
        return MessageErased(f"{self.id} was {self.status} by {self.erasure.by}")

    def as_cancelled_state(self, state: Outbound) -> Outbound:
        """Return `state` as cancelled and finished, for a caller that loaded it before the erasure."""
        job = Job("done", is_acked=True)
        return replace(state, status="cancelled", job=job, is_suppressed=True, unknown_outcome=None)

    def is_duplicate(self, intent: Intent) -> bool:
        """Return whether `intent` is known to have the removed message's content."""
        return self.erasure.content_digest == digest_content(intent)

    def resolve_reuse(self, state: Outbound) -> Outbound:
        """Return the final state of a new message with this id: cancelled if it is a known duplicate, else failed."""
        state = self.as_cancelled_state(state)
        if self.is_duplicate(state.intent):
            return state
        return replace(state, status="failed", is_suppressed=False, failure=self.describe_reuse(state.intent))

    def describe_reuse(self, intent: Intent) -> Failure:
        comparison = "had other content" if self.erasure.content_digest else "can no longer be compared"
        detail = f"the key {intent.key!r} belongs to the {self.status} message {self.id}, which {comparison}"
        return Failure("conflict", f"{detail}; nothing was sent", not_posted=True)
