"""The events of a live message, in addition to those of every outbound message."""

from typing import ClassVar

from msgspec import field

from ..clock import ClockReading
from ..event import Event
from ..failure import Failure
from ..options import LiveMode
from ..outbound.intent import Intent
from ..receipt import ReceiptPart


class LiveOpened(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.live_opened"
    mode: LiveMode
    has_final_content: bool = field(default=False, name="planned")
    """The intent already holds the final content, as a send context's does."""


class LiveTakenOver(Event, frozen=True):
    """A handler retry continues in the previews of an earlier attempt."""

    TOPIC: ClassVar[str] = "outbound.live_taken_over"
    owner_worker_id: str = field(name="holder")
    mode: LiveMode


class PreviewCall(Event, frozen=True):
    """Recorded before the call, so that the history has every edit that a reader can have seen."""

    number: int
    deadline: float
    monotonic_time: float = field(name="ticks")
    boot_id: str = field(name="clock")

    @property
    def clock_reading(self) -> ClockReading:
        return ClockReading(self.at, self.monotonic_time, self.boot_id)


class PreviewStarted(PreviewCall, frozen=True):
    TOPIC: ClassVar[str] = "outbound.preview_started"
    text: str
    has_content: bool = field(default=True, name="answering")
    """False if `text` is only a status line or a placeholder."""
    native: bool = False
    progress: str | None = None


class PreviewEdited(PreviewCall, frozen=True):
    """Stored as a diff, so that the log grows linearly with the length of the text."""

    TOPIC: ClassVar[str] = "outbound.preview_edited"
    preview_index: int = field(name="slot")
    prefix_length: int = field(name="kept")
    """The number of leading characters that the preview's previous text shares with the new one."""
    suffix: str = field(name="added")
    has_content: bool = field(default=True, name="answering")
    progress: str | None = None
    revision_attempt_count: int | None = None
    """Set if cleanup reapplies the content: how many attempts the message's revisions had made by then."""


class PreviewShown(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.preview_shown"
    number: int
    part: ReceiptPart | None = None
    """Set if the call posted a new preview."""


class PreviewFailed(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.preview_failed"
    number: int
    failure: Failure


class FinalRecorded(Event, frozen=True):
    TOPIC: ClassVar[str] = "outbound.final_recorded"
    intent: Intent
    """The original intent, with the final content."""
    error: bool = False
    fresh: bool = False
    """The final must be a new message, not an edit of the previews."""
    is_streamed: bool = False
    """The text came from a stream, which a handler's rerun can skip."""
    complete_text: str | None = None
    """Set in block mode, where `intent` has only the last block."""


class PreviewsAbandoned(Event, frozen=True):
    """A preview cannot be edited into the final, which is rendered again as new messages."""

    TOPIC: ClassVar[str] = "outbound.previews_abandoned"
    failure: Failure


class LiveInterrupted(Event, frozen=True):
    """The producer exited without a final. A handler retry can still take over."""

    TOPIC: ClassVar[str] = "outbound.live_interrupted"
    reason: str
    is_suspended: bool = False
    """Its handler waits for an answer and then runs again, so the previews get no interruption marker."""


class CleanupRetryScheduled(Event, frozen=True):
    """The current cleanup task failed, and is tried again after `delay` seconds."""

    TOPIC: ClassVar[str] = "outbound.cleanup_retry_scheduled"
    failure: Failure
    delay: float


class PreviewRepostStarted(Event, frozen=True):
    """Cleanup repeats the post `number` under its key, so a rejection of the first request no longer resolves it."""

    TOPIC: ClassVar[str] = "outbound.preview_repost_started"
    number: int


class CleanupFinished(Event, frozen=True):
    """A cleanup task succeeded, or was abandoned because of `failure`."""

    failure: Failure | None = None


class PreviewRemoved(CleanupFinished, frozen=True):
    TOPIC: ClassVar[str] = "outbound.preview_removed"
    platform_id: str | None = None


class PreviewMarked(CleanupFinished, frozen=True):
    """The interruption marker was appended to the preview at `Live.marker_index`."""

    TOPIC: ClassVar[str] = "outbound.preview_marked"


class PreviewSettled(CleanupFinished, frozen=True):
    """The preview's content was written again, after an unconfirmed edit's late response or late-arrival window."""

    TOPIC: ClassVar[str] = "outbound.preview_settled"
    preview_index: int = field(default=0, name="slot")
    is_provisional: bool = False
    """An unconfirmed edit can still take effect, so the content is written once more after its window."""


class PreviewSought(CleanupFinished, frozen=True):
    """A preview post with an unknown outcome was reconciled. `parts` are the matches."""

    TOPIC: ClassVar[str] = "outbound.preview_sought"
    number: int = 0
    parts: tuple[ReceiptPart, ...] = field(default=(), name="found")


CLEANUP_EVENTS: list[type[Event]] = [
    PreviewRemoved,
    PreviewMarked,
    PreviewSettled,
    PreviewSought,
    PreviewRepostStarted,
    CleanupRetryScheduled,
]
