"""The classification of a failed platform call."""

from typing import Literal

from msgspec import field
from msgspec.structs import replace

from .target import Target
from .value import Value

type FailureKind = Literal[
    "transient", "rate_limit", "auth", "permission", "not_found", "invalid_payload", "conflict", "cancelled", "unknown"
]
type EngineFailureCode = Literal["worker_crashed", "context_raised"]


class Failure(Value, frozen=True):
    """Why a platform call or a message failed. `detail` is for display."""

    kind: FailureKind
    detail: str
    not_posted: bool = False
    """True only if this call provably posted nothing. Otherwise the outcome is unknown, for every `kind`."""
    retry_after: float | None = None
    """The delay in seconds that the platform requested."""
    is_chat_scoped: bool = field(default=False, name="chat_only")
    """`retry_after` applies to this chat, not to the whole account."""
    outage: bool = False
    """The platform is unreachable, so the failure does not count against `max_attempts`."""
    new_target: Target | None = None
    """The chat's new target, if it has migrated."""
    code: EngineFailureCode | None = None
    """Set if the engine's behaviour depends on the cause. `detail` is only for display."""
    http_status: int | None = None
    """The status of the response that rejected the call. `detail` is then `HTTP STATUS DESCRIPTION`."""
    is_method_scoped: bool = False
    """`retry_after` applies only to the adapter method that failed, in every chat."""
    is_scope_uncertain: bool = False
    """The platform does not say which limit was hit. `retry_after` applies to this chat until several report it."""

    @property
    def is_ambiguous(self) -> bool:
        """The call may have taken effect."""
        # A conflict means that the message may already exist.
        return not self.not_posted or self.kind == "conflict"

    @property
    def suggests_outage(self) -> bool:
        """The platform gave no definite response."""
        return self.outage or (self.is_ambiguous and self.kind != "conflict")

    @property
    def is_retryable(self) -> bool:
        """The same call may succeed later."""
        return self.kind in ("transient", "rate_limit", "auth", "cancelled")

    @property
    def counts_as_attempt(self) -> bool:
        """The failure counts against `max_attempts`."""
        return not (self.outage or self.kind in ("rate_limit", "auth", "cancelled"))

    def mark_scope_uncertain(self) -> Failure:
        """Return a rate limit with `is_scope_uncertain` set, for a platform with limits per chat and overall."""
        return replace(self, is_scope_uncertain=True) if self.kind == "rate_limit" else self

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


WORKER_CRASHED = Failure("unknown", "the worker stopped before it recorded the outcome", code="worker_crashed")
CRASHED_BEFORE_WRITE = Failure("cancelled", "the worker stopped before it wrote the request", not_posted=True)
RESTORED = Failure("unknown", "the ledger was restored from a backup, and this message may have been sent since")
