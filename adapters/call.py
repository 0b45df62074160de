"""The request context and the error type of one platform call."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from msgspec.structs import replace

from ..domain.actions import Check
from ..domain.batch import Unit, get_unit_key
from ..domain.content import Attachment
from ..domain.errors import SendledgerError
from ..domain.failure import Failure, FailureKind
from ..domain.origin import Origin
from ..domain.outbound.intent import Intent
from ..domain.receipt import ReceiptPart
from ..domain.relation import Reply
from ..domain.target import Target
from ..domain.value import Json


class PlatformError(SendledgerError):
    """A failed platform call, classified by `failure`. Any other exception counts as an unknown outcome."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


def refused(kind: FailureKind, detail: str) -> PlatformError:
    """Return the error for a call that provably posted nothing, with failure `kind` and description `detail`."""
    return PlatformError(Failure(kind, detail, not_posted=True))


@contextmanager
def suppress_failures(*kinds: FailureKind) -> Iterator[None]:
    """Suppress a `PlatformError` whose failure has one of `kinds`."""
    try:
        yield
    except PlatformError as error:
        if error.failure.kind not in kinds:
            raise


def create_setup_error(failure: Failure) -> PlatformError:
    """Return the error for a `failure` to log in or start up: nothing was posted, and it is `auth` or an outage."""
    is_auth = failure.kind == "auth"
    return PlatformError(replace(failure, kind="auth" if is_auth else "transient", not_posted=True, outage=not is_auth))


class Claims(Protocol):
    """Mutual exclusion between a ledger's processes, for a platform resource that has no conditional write."""

    async def try_claim(self, resource: str, owner: str) -> bool:
        """Claim `resource` until this call's requests can no longer arrive. Return False if another owner has it."""

    async def release_claim(self, resource: str, owner: str) -> None:
        """End the claim early, because no request of `owner` can take effect. Best effort."""


class Services(Claims, Protocol):
    """The engine services behind `Call.url`, `Call.next_number` and `Call.wait_for_account_rate`."""

    def media_url(self, attachment: Attachment, expires_at: float) -> str: ...

    async def next_number(self, at_least: int) -> int: ...

    async def wait_for_account_rate(self) -> None: ...


class ReceiptMatches(NamedTuple):
    """The ledger's records about some platform messages in a chat's history."""

    receipted: frozenset[str]
    """The platform ids that a receipt already contains."""
    concurrent_units: tuple[Unit, ...]
    """Units of other messages that may have been posted to the chat in the same period, and have no receipt."""


type Timing = Literal["before", "during", "after"]


class KnownId(NamedTuple):
    """A platform message that the ledger accounts for."""

    chat: str
    """The target id in its message's address."""
    part: ReceiptPart
    is_own: bool
    timing: Timing
    """Whether it was certainly posted before `Check.first_call`, or after the window of `Check.last_call`."""


class UnconfirmedPost(NamedTuple):
    """Another call that may have posted to the same chat and thread, and whose platform id the ledger lacks."""

    text: str
    is_abandoned: bool
    """Its sender will not use the message, so a search for the same text may take it."""


class KnownMessages(NamedTuple):
    ids: Sequence[KnownId]
    unconfirmed_posts: Sequence[UnconfirmedPost]


class ReceiptLookup(Protocol):
    """Ledger queries for `reconcile`, on platforms whose history has no key to distinguish equal texts."""

    def now(self) -> float:
        """Return the current Unix time, on the clock of `Call.first_attempt_at`."""

    async def find_matches(self, call: Call, platform_ids: Sequence[str]) -> ReceiptMatches | None:
        """Look up `platform_ids`, which must be unique across chats, for `call`. Return None for a direct send."""

    async def read_known_messages(self, call: Call) -> KnownMessages | None:
        """Return the channel's messages around `call.check`, or None if its first call is not in the ledger."""

    def get_max_elapsed_seconds(self, call: Call) -> float:
        """Return an upper bound on the time since the first call of `call.check`."""

    def is_elapsed_time_exact(self, call: Call) -> bool:
        """Return False if that time comes from the wall clock, as after a reboot or on another machine."""


class WriteTracker(Protocol):
    """Keeps `Call.written` where it survives a crash of the process."""

    def mark_not_written(self) -> None: ...

    def try_mark_written(self) -> bool:
        """Return False if the request must not be written."""


JOURNAL_UNWRITABLE = Failure("cancelled", "the call journal cannot be updated", not_posted=True)


@dataclass(slots=True)
class Call:
    """The context of one attempt to perform one unit."""

    message_id: str
    intent: Intent
    target: Target
    """The destination. It differs from `intent.target` after a reroute."""
    unit: Unit
    previous_parts: tuple[ReceiptPart, ...]
    """The receipts of this message's previous units."""
    first_attempt_at: float
    """Unix time of the earliest attempt that may have posted this unit."""
    is_possibly_sent: bool
    """Whether an earlier attempt may have posted this unit."""
    read: Callable[[Attachment], Awaitable[bytes]]
    """Returns the bytes of a stored attachment."""
    monotonic: Callable[[], float]
    deadline: float
    """On the clock of `monotonic`."""
    written: bool | None = None
    """Whether a request may have been written. None, which counts as True, until a transport sets it."""
    receipt_lookup: ReceiptLookup | None = None
    services: Services | None = None
    expires_at: float = 0.0
    check: Check | None = None
    """Set for `reconcile`."""
    write_tracker: WriteTracker | None = None

    @property
    def key(self) -> str:
        """The idempotency or correlation key: at most 32 characters of `0-9a-f-`, the same on every attempt."""
        return get_unit_key(self.message_id, self.unit)

    @property
    def is_preview(self) -> bool:
        """Whether the unit is a preview of a live message."""
        return self.unit.index < 0

    @property
    def origin(self) -> Origin | None:
        """The message's origin tag, or None."""
        return self.intent.origin

    @property
    def thread(self) -> str | None:
        """The thread to post in: that of the reply, or else that of `target`. None for the chat itself."""
        relation = self.intent.relation
        return (relation.thread if isinstance(relation, Reply) else None) or self.target.thread

    @property
    def reply(self) -> Reply | None:
        """The message that this unit replies to. None for every unit but the first that is posted."""
        relation = self.intent.relation
        is_first = not self.previous_parts and self.unit.action == "send"
        return relation if is_first and isinstance(relation, Reply) and relation.reply_to else None

    @property
    def reply_to(self) -> str | None:
        """The platform id of `reply`, or None."""
        return reply.reply_to if (reply := self.reply) else None

    @property
    def reply_context(self) -> Json:
        """The `Incoming.context` of the event that the message answers, for every unit. Empty if there is none."""
        relation = self.intent.relation
        return (relation.context if isinstance(relation, Reply) else None) or {}

    def url(self, attachment: Attachment) -> str:
        """Return the URL of `attachment`, or one at which the engine serves its bytes. Requires `served_media`."""
        assert self.services is not None
        return self.services.media_url(attachment, self.expires_at)

    async def next_number(self, at_least: int = 0) -> int:
        """Return the channel's next durable sequence number, `at_least` or more. Use it in `prepare`, to store it."""
        assert self.services is not None
        return await self.services.next_number(at_least)

    async def wait_for_account_rate(self) -> None:
        """Wait until the account's rate limits allow one more request. Await it before each additional request."""
        assert self.services is not None
        await self.services.wait_for_account_rate()

    def mark_not_written(self) -> None:
        """Start tracking writes. Until `mark_written`, a timeout or a crash proves that nothing was posted."""
        if self.written is None:
            self.written = False
            if self.write_tracker is not None:
                self.write_tracker.mark_not_written()

    def mark_written(self) -> None:
        """Call just before the first byte, with no `await` in between. Raise `PlatformError` after the deadline."""
        self.check_deadline()
        if self.write_tracker is not None and not self.write_tracker.try_mark_written():
            raise PlatformError(JOURNAL_UNWRITABLE)
        self.written = True

    def check_deadline(self) -> None:
        """Raise `PlatformError` of kind `cancelled` if `deadline` has passed."""
        if self.monotonic() > self.deadline:
            detail = "the attempt's deadline passed before its request was written"
            raise PlatformError(Failure("cancelled", detail, not_posted=not self.written))
