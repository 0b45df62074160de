"""The options that every channel shares.

`AdapterOptions` describes them as keyword arguments, and `ChannelOptions` has their defaults and limits. A type checker
cannot derive one class from the other, so a test keeps their names and types equal.
"""

from collections.abc import Iterator
from typing import Annotated, Literal, Protocol, TypedDict

from msgspec import Meta

from .relation import RelationKind
from .value import Value

_MAX_SECONDS = 10 * 365 * 86400

type OnUnknown = Literal["hold", "resend"]
type AckPolicy = Literal["after_record", "after_dispatch", "after_durable_send", "manual", "immediate"]
type AckReason = Literal["webhook_timeout", "platform_contract"]
type LiveMode = Literal["partial", "block", "progress", "native", "off"]
type SessionScope = Literal["conversation", "sender"]
type DispatchMode = Literal["serial", "collect", "interrupt", "concurrent"]
type Count = Annotated[int, Meta(ge=1)]
type Duration = Annotated[float, Meta(gt=0, le=_MAX_SECONDS)]
type Delay = Annotated[float, Meta(ge=0, le=_MAX_SECONDS)]


class NonStringCollection[T](Protocol):
    """A list, tuple or set. A `str` does not match, because its `__contains__` does not accept every object."""

    def __iter__(self) -> Iterator[T]: ...

    def __contains__(self, item: object, /) -> bool: ...


class AdapterOptions(TypedDict, total=False):
    """The keyword arguments of every adapter, declared as `**options: Unpack[AdapterOptions]`. Times are in seconds."""

    on_unknown: OnUnknown | dict[RelationKind | Literal["default"], OnUnknown]
    """The policy for an outcome that cannot be determined: `hold` waits for `resolve`, and `resend` risks a duplicate.
    It can also be a table with any of the keys `reply`, `followup`, `broadcast`, `system` and `default`."""
    rate_limit: bool
    """Whether to rate limit calls to the platform's limits. A delay that the platform requests always applies."""
    concurrency: int
    """The maximum number of platform calls in flight."""
    timeout: float
    """The timeout of one platform call."""
    settle: float
    """The late-arrival window: the time after a call's deadline in which its request can still take effect."""
    expire_after: float
    """The maximum time that a message waits to be sent."""
    max_attempts: int
    """The number of failed attempts after which a message fails. Outages and rate limits do not count, and five
    crashes count as one."""
    backoff: float
    """The delay after the first failure. It doubles after each further failure, and jitter shortens it by up to
    half."""
    max_backoff: float
    """The maximum backoff delay, of a message or a handler."""
    max_checks: int
    """The maximum number of lookups for a message with an unknown outcome."""
    max_resends: int
    """The maximum number of resends under `on_unknown = "resend"`."""
    label_repeats: bool
    """Whether to label a resend as a possible duplicate."""

    public_url: str | None
    """The URL at which the platform reaches the webhook server. A channel that accepts media only by URL serves stored
    attachments there, at signed URLs that are valid until one week after the message's expiry."""
    anchored: bool
    """Whether to post a placeholder and then edit it into the content."""
    silent_marker: str
    """A reply that consists only of this text is not sent. `""` disables silent replies."""
    silent_fallback: NonStringCollection[str]
    """Messages to send instead of a silent reply."""
    live: LiveMode
    """The live mode: `partial`, `block`, `progress`, `native` or `off`."""
    preview_interval: float | None
    """The minimum interval between a preview's edits. By default the adapter sets it."""
    stale_after: float | None
    """If the preview is older than this, the final is sent as a new message. By default there is no limit."""
    block_size: int
    """The minimum number of characters in a block, in `block` mode."""

    ack: AckPolicy | None
    """When an event is acked: `after_record`, `after_durable_send`, `after_dispatch`, `manual` or `immediate`. By
    default the adapter sets it."""
    ack_reason: AckReason
    """The reason recorded with an `immediate` ack: `webhook_timeout` or `platform_contract`."""
    allow_users: NonStringCollection[str | int] | None
    """The ids of the users whose events are handled. By default all are, and an empty list matches nothing."""
    allow_chats: NonStringCollection[str | int] | None
    """The ids of the chats whose events are handled. An event must match both this list and `allow_users`."""
    allow_bots: bool | Literal["mentions"]
    """Whether events from other bots are handled. `"mentions"` accepts only those that address this bot."""
    require_mention: bool
    """Whether a group chat's events are limited to mentions, replies to the bot, commands, button clicks and
    reactions."""
    bot_budget: int
    """The maximum number of handler invocations that one bot causes in one session within `bot_window`."""
    bot_window: float
    """The period that `bot_budget` applies to."""
    session_scope: SessionScope
    """`conversation` gives each chat one session, and `sender` gives each user in a group chat a separate one."""
    dispatch: DispatchMode
    """How the events of one session are handled: `serial`, `collect`, `interrupt` or `concurrent`."""
    collect_window: float
    """The pause that ends an album, or a burst in `collect` mode."""
    handler_timeout: float
    """The timeout of one handler invocation, excluding time spent in a step, or waiting for a reply's result or an
    answer."""
    handler_attempts: int
    """The number of failed invocations after which an event becomes a dead letter."""
    handler_backoff: float
    """The delay after a handler's first failure. It quadruples after each further failure, up to `max_backoff`, and
    jitter shortens it by up to half."""
    grace: float
    """The time that a shutdown waits for running handlers. A higher value extends the whole shutdown."""
    typing: bool
    """Whether to show a typing indicator while a handler runs."""
    working_reaction: str | None
    """An emoji that a message has while its handler runs."""
    failure_notice: str
    """The text sent for a dead letter. An empty string sends nothing."""


class ChannelOptions(Value, frozen=True, kw_only=True):
    """The validated `AdapterOptions` of a channel, with the defaults filled in."""

    on_unknown: OnUnknown | dict[RelationKind | Literal["default"], OnUnknown] = "hold"
    rate_limit: bool = True
    concurrency: Count = 100
    timeout: Duration = 30.0
    settle: Delay = 5.0
    expire_after: Duration = 86400.0
    max_attempts: Count = 10
    backoff: Duration = 0.5
    max_backoff: Duration = 300.0
    max_checks: Count = 8
    max_resends: Count = 3
    label_repeats: bool = True
    public_url: Annotated[str, Meta(pattern="^https?://[^/]")] | None = None
    anchored: bool = False
    silent_marker: str = "NO_REPLY"
    silent_fallback: tuple[str, ...] = ()

    live: LiveMode = "partial"
    preview_interval: Duration | None = None
    stale_after: Duration | None = None
    block_size: Count = 400

    ack: AckPolicy | None = None
    ack_reason: AckReason = "webhook_timeout"
    allow_users: tuple[str | int, ...] | None = None
    allow_chats: tuple[str | int, ...] | None = None
    allow_bots: bool | Literal["mentions"] = False
    require_mention: bool = False
    bot_budget: Count = 20
    bot_window: Duration = 600.0
    session_scope: SessionScope = "conversation"
    dispatch: DispatchMode = "serial"
    collect_window: Duration = 1.0
    handler_timeout: Duration = 900.0
    handler_attempts: Count = 5
    handler_backoff: Duration = 3.0
    grace: Delay = 5.0
    typing: bool = True
    working_reaction: Annotated[str, Meta(pattern=r"^[^\s\x00-\x1f\x7f]{1,100}\Z")] | None = None
    failure_notice: str = "Sorry, something went wrong and I could not answer that."

    def get_unknown_policy(self, relation: RelationKind) -> OnUnknown:
        if isinstance(self.on_unknown, str):
            return self.on_unknown
        return self.on_unknown.get(relation) or self.on_unknown.get("default", "hold")

    def compute_backoff(self, failure_count: int, jitter: float) -> float:
        """Return the delay after `failure_count` earlier consecutive failures. `jitter` is drawn from [0, 1)."""
        return compute_backoff(self.backoff, self.max_backoff, failure_count, jitter)

    def compute_handler_backoff(self, failure_count: int, jitter: float) -> float:
        """As `compute_backoff`, but the delay quadruples, so that a few attempts outlast an outage of minutes."""
        return compute_backoff(self.handler_backoff, self.max_backoff, 2 * failure_count, jitter)


def compute_backoff(first_delay: float, max_delay: float, failure_count: int, jitter: float) -> float:
    return min(max_delay, first_delay * 2.0 ** min(failure_count, 40)) * (1 + jitter) / 2
