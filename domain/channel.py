"""The channel aggregate: the pause, cooldown, receive cursor, sequence number, claims and bypass commands."""

from typing import ClassVar, Literal

from msgspec import field
from msgspec.structs import replace

from .clock import Backoff
from .errors import IllegalMove
from .event import Event, InitialEvent
from .failure import Failure
from .value import Value

CHANNEL_STREAM_PREFIX = "channel:"
SNAPSHOT_INTERVAL = 200
"""The number of events between snapshots, which bounds the stream's length."""

REDACTED_DETAIL = "the detail was removed by erase or prune"

type PauseReason = Literal["auth", "outage"]


class Paused(Event, frozen=True):
    """The engine paused the channel, because of an outage or rejected credentials."""

    TOPIC: ClassVar[str] = "channel.paused"
    reason: PauseReason
    failure: Failure
    config_hash: str | None = field(default=None, name="configuration")
    """The hash of the configuration whose credentials were rejected. A different configuration ends the pause."""

    def redact(self) -> Paused:
        """Return a copy without the platform's error text, which may quote a message or a chat id."""
        return replace(self, failure=replace(self.failure, detail=REDACTED_DETAIL, new_target=None))


class Resumed(Event, frozen=True):
    TOPIC: ClassVar[str] = "channel.resumed"
    by: str
    ends_operator_pause: bool = False
    """True only for an operator's command. A worker ends only the pauses that failures cause."""


class PausedByOperator(Event, frozen=True):
    """Independent of `Paused`, so that no failure, probe or change of credentials replaces or ends it."""

    TOPIC: ClassVar[str] = "channel.paused_by_operator"
    by: str

    @property
    def failure(self) -> Failure:
        return Failure("transient", f"the channel was paused by {self.by}", not_posted=True)


class CooldownStarted(Event, frozen=True):
    TOPIC: ClassVar[str] = "channel.cooldown_started"
    seconds: float


class CursorMoved(Event, frozen=True):
    TOPIC: ClassVar[str] = "channel.cursor_moved"
    account: str
    cursor: str


class SequenceNumberIssued(Event, frozen=True):
    """The sequence number advanced by one, or to `at_least` if that is greater."""

    TOPIC: ClassVar[str] = "channel.number_issued"
    at_least: int = 0


class ClaimRequested(Event, frozen=True):
    """`owner` claims `resource` until `expires_at`, unless another owner has it. A time of 0 releases it."""

    TOPIC: ClassVar[str] = "channel.claim_requested"
    resource: str
    owner: str
    expires_at: float


class BypassCommandsDeclared(Event, frozen=True):
    """The commands whose handlers have `bypass_queue`, for the processes that record events but have no handlers."""

    TOPIC: ClassVar[str] = "channel.bypass_commands_declared"
    names: tuple[str, ...]


class ChannelState(Value, frozen=True):
    """The stored state of a channel: its pause, cooldown and cursor."""

    id: str
    version: int = 0
    pause: Paused | None = None
    cooldown: CooldownStarted | None = None
    cursor: CursorMoved | None = None
    number: int = 0
    redact_until: float = 0.0
    """A pause before this time is stored redacted, since its call may have carried an erased message."""
    bypass_commands: tuple[str, ...] = ()
    operator_pause: PausedByOperator | None = None
    claims: tuple[ClaimRequested, ...] = ()
    """The granted requests. Each new request removes the expired ones."""

    @property
    def is_paused(self) -> bool:
        return self.pause is not None or self.operator_pause is not None

    def apply(self, event: Event) -> ChannelState:
        version = self.version + 1
        match event:
            case Paused():
                return replace(self, version=version, pause=event)
            case PausedByOperator():
                return replace(self, version=version, operator_pause=event)
            case Resumed():
                operator_pause = None if event.ends_operator_pause else self.operator_pause
                return replace(self, version=version, pause=None, operator_pause=operator_pause)
            case CooldownStarted():
                return replace(self, version=version, cooldown=event)
            case CursorMoved():
                return replace(self, version=version, cursor=event)
            case SequenceNumberIssued():
                return replace(self, version=version, number=max(self.number + 1, event.at_least))
            case ClaimRequested():
                return replace(self, version=version, claims=self._apply_claim(event))
            case BypassCommandsDeclared():
                return replace(self, version=version, bypass_commands=event.names)
            case SnapshotTaken():
                return event.create_state(self.id, version)
        raise IllegalMove(f"event {event.TOPIC} is not allowed in the channel stream {self.id}")

    def _apply_claim(self, request: ClaimRequested) -> tuple[ClaimRequested, ...]:
        claims = {claim.resource: claim for claim in self.claims if claim.expires_at > request.at}
        if claims.get(request.resource, request).owner == request.owner:
            claims[request.resource] = request
        return tuple(claims.values())

    def get_remaining_cooldown(self, now: float) -> float:
        cooldown = self.cooldown
        return max(0.0, Backoff(cooldown.at, cooldown.seconds).get_remaining_seconds(now)) if cooldown else 0.0

    def record(self, event: Event) -> list[Event]:
        """Return the events to append for `event`: a snapshot if one is due, then `event`."""
        if isinstance(event, Paused) and event.at < self.redact_until:
            event = event.redact()
        return [event] if self.version % SNAPSHOT_INTERVAL else [SnapshotTaken(event.at, self), event]


class SnapshotTaken(InitialEvent, frozen=True):
    TOPIC: ClassVar[str] = "channel.summarised"
    TRUNCATES_STREAM: ClassVar[bool] = True
    state: ChannelState

    def create_state(self, stream: str, version: int) -> ChannelState:
        return replace(self.state, id=stream, version=version)


def get_channel_stream(channel: str) -> str:
    return f"{CHANNEL_STREAM_PREFIX}{channel}"
