"""The request and response types of the HTTP API. The OpenAPI description is generated from them."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta, Struct

from ...domain.content import Attachment, Button, Poll
from ...domain.errors import InvalidMessage
from ...domain.failure import Failure
from ...domain.inbound.state import Inbound
from ...domain.message import Direction
from ...domain.options import Duration
from ...domain.outbound.events import Delivery
from ...domain.outbound.result import Outcome, SendResult, build_send_result
from ...domain.outbound.state import Outbound
from ...domain.search_filters import FILTERS, TIME_FILTERS
from ...messages.admin import health, message_events, reports, revisions, verification
from ...messages.admin.export import serialize_event
from ...messages.admin.queries import Summary
from ...messages.admin.timeline import Timeline, get_listed_status
from ...messages.attachments import File
from ...messages.options import SendOptions

MAX_WAIT_SECONDS = 60
MAX_PAGE_SIZE = 1000

Time = Annotated[datetime, Meta(tz=True)]
Position = Annotated[int, Meta(ge=0, le=(1 << 53) - 1)]


class NewAttachment(Struct, forbid_unknown_fields=True):
    """Either a `url`, or `data` in base64."""

    url: str | None = None
    data: bytes | None = None
    name: str | None = None
    content_type: str | None = None

    def to_file(self) -> File:
        if (self.url is None) == (self.data is None):
            raise InvalidMessage("an attachment must have either a url or data")
        return File(self.data if self.data is not None else self.url or "", self.name, content_type=self.content_type)


class NewMessage(Struct, forbid_unknown_fields=True):
    """`to` is `channel:target`. The text is Markdown unless `plain` is set. `expire_after` is in seconds."""

    to: str
    text: str = ""
    plain: bool = False
    silent: bool = False
    mentions: bool = False
    anchored: bool = False
    reply_to: str | None = None
    tags: tuple[str, ...] = ()
    attachments: tuple[NewAttachment, ...] = ()
    attach_images: bool = False
    buttons: tuple[tuple[Button, ...], ...] = ()
    poll: Poll | None = None
    native: dict[str, Any] | None = None
    send_at: Time | None = None
    expire_after: Duration | None = None

    def build_options(self, key: str) -> SendOptions:
        fields = msgspec.structs.asdict(self) | {
            "key": key,
            "attachments": [item.to_file() for item in self.attachments],
        }
        del fields["to"], fields["text"]
        return cast(SendOptions, fields)


class Edit(Struct, forbid_unknown_fields=True):
    """Replaces the text and the buttons. The text is Markdown unless `plain` is set."""

    text: Annotated[str, Meta(min_length=1)]
    plain: bool = False
    mentions: bool = False
    tags: tuple[str, ...] = ()
    buttons: tuple[tuple[Button, ...], ...] = ()
    native: dict[str, Any] | None = None
    send_at: Time | None = None
    expire_after: Duration | None = None

    def build_options(self, key: str) -> SendOptions:
        fields = msgspec.structs.asdict(self) | {"key": key}
        del fields["text"]
        return cast(SendOptions, fields)


class Resolution(Struct, forbid_unknown_fields=True):
    """`attempt` is the message's `attempts`, so that a repeated request cannot resolve a later attempt."""

    sent: bool
    attempt: Annotated[int, Meta(ge=0)]
    platform_id: str | None = None


class NoFields(Struct, forbid_unknown_fields=True):
    """The query or the body of a request that takes none."""


class SendQuery(Struct, forbid_unknown_fields=True):
    wait: Annotated[float, Meta(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for the outcome")] = 0


_FILTER_TYPES: dict[str, Any] = {"direction": Direction} | dict.fromkeys(TIME_FILTERS, Time)
_FILTER_FIELDS = [(name, _FILTER_TYPES.get(name, str) | None, None) for name in FILTERS]
_FilterQuery: Any = msgspec.defstruct("FilterQuery", _FILTER_FIELDS, forbid_unknown_fields=True)


class SearchQuery(_FilterQuery):  # type: ignore[misc]
    order: Literal["newest", "oldest"] = "newest"
    cursor: Annotated[Position | None, Meta(description="The `next` of the previous page")] = None
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE_SIZE)] = 100


class ExportQuery(_FilterQuery):  # type: ignore[misc]
    format: Literal["jsonl", "csv"] = "jsonl"


EXPORT_CONTENT_TYPES = {"jsonl": "application/jsonl", "csv": "text/csv"}


class EventQuery(Struct, forbid_unknown_fields=True):
    after: Annotated[Position | None, Meta(description="By default 0, or for a stream the last position")] = None
    channel: str | None = None
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE_SIZE, description="The size of a page. A stream ignores it")] = 100


class EventHeaders(Struct, rename={"last_event_id": "Last-Event-ID"}):
    last_event_id: Annotated[Position | None, Meta(description="Takes precedence over `after`")] = None


class StatsQuery(Struct, forbid_unknown_fields=True):
    since: Time | None = None
    until: Time | None = None
    channel: str | None = None
    by: Annotated[str, Meta(description=f"Comma-separated, from {', '.join(reports.GROUPINGS)}")] = ""


class Result(Struct):
    """`queued` means on disk, and still to be sent."""

    id: str
    outcome: Outcome
    platform_ids: tuple[str, ...]
    failure: Failure | None


class Revision(Struct):
    """An edit or a delete that has taken effect. `id` is its own message's."""

    id: str
    action: str
    at: Time
    text: str


class Message(Struct):
    """`text` is the original, and `revision` the latest edit or delete. `result` is null for an inbound message."""

    id: str
    direction: Direction
    to: str
    status: str
    accepted_at: Time
    text: str
    attachments: tuple[Attachment, ...]
    attempts: int
    key: str | None
    tags: tuple[str, ...]
    sender: str | None
    result: Result | None
    revision: Revision | None
    posted_at: Time | None
    delivery: Delivery | None


class Match(Struct):
    id: str
    direction: str
    to: str
    status: str
    accepted_at: Time
    key: str | None
    relation: str | None
    detail: str | None


class Matches(Struct):
    """`next` is null on the last page."""

    messages: list[Match]
    next: int | None


class Event(Struct):
    """`status` is the message's status after this event, and `by` the actor who caused it."""

    version: int
    type: str
    at: Time
    words: str
    status: str
    by: str | None
    data: dict[str, Any]


class History(Struct):
    """`cause` is the id of the message that this one replies to, revises or follows."""

    id: str
    events: list[Event]
    cause: str | None
    replies: list[Result]


class MessageEvent(message_events.MessageEvent, frozen=True, kw_only=True):
    """An event, with its message's state after it. An inbound or erased message has null in the fields it lacks."""

    at: Time  # type: ignore[assignment]


class MessageEvents(Struct):
    """Pass `next` as `after` to continue. `has_more` is false at the end of the log."""

    events: list[MessageEvent]
    next: int
    has_more: bool


class ChannelHealth(Struct):
    """`waiting` counts the messages that are due and have no outcome."""

    channel: str
    problems: dict[health.ChannelProblem, str]
    has_worker: bool
    listening: bool
    last_good_poll: float | None
    cooldown_seconds: float
    waiting: int
    oldest_wait_seconds: float


class Health(Struct):
    healthy: bool
    channels: list[ChannelHealth]


class Checkpoint(Struct):
    """A digest of the whole history, to keep outside the database."""

    checkpoint: str


class VerificationQuery(Struct, forbid_unknown_fields=True):
    checkpoint: Annotated[tuple[str, ...], Meta(description="An earlier checkpoint. Can be repeated")] = ()


class Problem(Struct):
    kind: str
    id: str | None
    detail: str


class Verification(Struct):
    """`removed_count` counts the messages that were erased or pruned after the latest checkpoint."""

    ok: bool
    streams: int
    events: int
    removed_count: int
    problems: list[Problem]


class ReportRow(Struct):
    """`start`, `channel` and `direction` are null unless the report is grouped by them. Delays are in seconds."""

    start: Time | None
    channel: str | None
    direction: Direction | None
    outcomes: dict[str, int]
    failures: dict[str, int]
    delay_p50: float | None
    delay_p95: float | None
    delay_p99: float | None


class Report(Struct):
    """`since` and `until` are the requested bounds, widened to whole minutes."""

    since: Time | None
    until: Time | None
    by: tuple[str, ...]
    rows: list[ReportRow]
    total: ReportRow


class Error(Struct):
    error: str


def build_result(result: SendResult) -> Result:
    return Result(result.id, result.status, result.receipt.platform_ids if result.receipt else (), result.failure)


def build_message(state: Outbound | Inbound, current: revisions.Revision | None) -> Message:
    message, at = state.message, _to_datetime(state.accepted_at)
    revision = Revision(current.id, current.action, _to_datetime(current.at), current.body.text) if current else None
    common_fields = (get_listed_status(state), at, message.body.text, message.body.attachments, state.attempts)
    if isinstance(state, Inbound):
        sender = message.sender.id if message.sender else None
        return Message(
            state.id, "inbound", state.envelope.address, *common_fields, None, (), sender, None, revision, None, None
        )
    intent, result = state.intent, build_result(build_send_result(state))
    outcome = (result, revision, _to_datetime(state.posted_at) if state.parts else None, state.delivery)
    return Message(state.id, "outbound", intent.address, *common_fields, intent.key, intent.tags, None, *outcome)


def build_match(summary: Summary) -> Match:
    details = (_to_datetime(summary.accepted_at), summary.key, summary.relation, summary.detail)
    return Match(summary.id, summary.direction, summary.to, summary.status, *details)


def build_health(channels: list[health.ChannelHealth]) -> Health:
    is_healthy = not any(channel.problems for channel in channels)
    return Health(is_healthy, [msgspec.convert(channel._asdict(), ChannelHealth) for channel in channels])


def build_verification(result: verification.Verification) -> Verification:
    problems = [Problem(*problem) for problem in result.problems]
    return Verification(result.ok, result.streams, result.events, result.removed_count, problems)


def build_report(report: reports.Report) -> Report:
    # Without `strict`, Unix seconds are converted to a time in UTC.
    return msgspec.convert(report, Report, from_attributes=True, strict=False)


def build_history(timeline: Timeline) -> History:
    events = []
    for step in timeline.steps:
        data = serialize_event(step.version, step.event)["data"]
        events.append(Event(step.version, step.type, _to_datetime(step.at), step.words, step.status, step.by, data))
    cause = timeline.cause.id if timeline.cause else None
    return History(timeline.state.id, events, cause, [build_result(reply.result) for reply in timeline.replies])


def build_message_event(event: message_events.MessageEvent) -> MessageEvent:
    fields: dict[str, Any] = msgspec.structs.asdict(event) | {"at": _to_datetime(event.at)}
    return MessageEvent(**fields)


def _to_datetime(at: float) -> datetime:
    return datetime.fromtimestamp(at, UTC)
