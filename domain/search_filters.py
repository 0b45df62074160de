"""The search filters of `messages.state`. The command line, the HTTP API and the console derive theirs from these."""

from datetime import datetime
from typing import Annotated, Literal, NamedTuple, TypedDict

from .message import Direction
lazy from .inbound.incoming import IncomingKind
lazy from .inbound.transitions import InboundStatus
lazy from .outbound.transitions import Status
lazy from .outcomes import InboundOutcome, OutboundOutcome
lazy from .relation import RelationKind
lazy from .tombstone import Reason

type ListedStatus = Status | InboundStatus | Reason | Literal["undeliverable", "unreadable"]
"""The status of a message in listings, counts and filters."""
type ListedRelation = RelationKind | IncomingKind
"""The relation of an outbound message, or the kind of an inbound event."""
type ReportedOutcome = OutboundOutcome | InboundOutcome
"""An outcome that reports count. A message that is retried can have several."""
type TimeValue = datetime | float
"""A datetime with a time zone, or Unix seconds."""


class FilterSpec(NamedTuple):
    label: str
    metavar: str
    description: str


class Filters(TypedDict, total=False):
    """The search filters of `State`. A message must match every filter that is not None."""

    text: Annotated[str | None, FilterSpec("Text", "WORDS", 'messages with all these words and "quoted phrases"')]
    key: Annotated[str | None, FilterSpec("Key", "K", "messages with this key")]
    to: Annotated[str | None, FilterSpec("Address", "ADDRESS", "this conversation")]
    sender: Annotated[str | None, FilterSpec("Sender", "CHANNEL:ID", "inbound messages from this sender")]
    channel: Annotated[str | None, FilterSpec("Channel", "NAME", "this channel")]
    tag: Annotated[str | None, FilterSpec("Tag", "T", "messages with this tag")]
    platform_id: Annotated[str | None, FilterSpec("Platform id", "ID", "the message with this platform id")]
    status: Annotated[ListedStatus | None, FilterSpec("Current status", "S", "messages that have this status now")]
    direction: Annotated[Direction | None, FilterSpec("Direction", "D", "inbound or outbound messages")]
    relation: Annotated[
        ListedRelation | None, FilterSpec("Relation or kind", "R", "this relation, or this kind of inbound event")
    ]
    since: Annotated[
        TimeValue | None, FilterSpec("Accepted from (UTC)", "TIME", "messages accepted at or after this time")
    ]
    until: Annotated[TimeValue | None, FilterSpec("Accepted until (UTC)", "TIME", "messages accepted before this time")]
    outcome: Annotated[ReportedOutcome | None, FilterSpec("Outcome", "S", "messages that have ever had this outcome")]
    outcome_since: Annotated[
        TimeValue | None, FilterSpec("Outcome from (UTC)", "TIME", "messages with an outcome at or after this time")
    ]
    outcome_until: Annotated[
        TimeValue | None, FilterSpec("Outcome until (UTC)", "TIME", "messages with an outcome before this time")
    ]


FILTERS: dict[str, FilterSpec] = {name: hint.__metadata__[0] for name, hint in Filters.__annotations__.items()}
TIME_FILTERS = ("since", "until", "outcome_since", "outcome_until")
