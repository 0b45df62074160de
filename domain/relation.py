"""The relation of an outbound message to its cause. All relations use the same send path."""

from typing import ClassVar, Literal

from .value import Json, Value

type RelationKind = Literal["reply", "followup", "broadcast", "system"]
type SystemReason = Literal[
    "approval", "task", "hook", "cron", "subagent", "message_tool", "cli", "control_ui", "automation", "error"
]


class Reply(Value, frozen=True, tag_field="kind", tag="reply"):
    """The relation of a message that replies to another."""

    kind: ClassVar[RelationKind] = "reply"
    reply_to: str | None = None
    """The platform id of the message that this one is displayed as a reply to."""
    inbound: str | None = None
    """The sendledger id of the inbound message that this one answers."""
    thread: str | None = None
    quote: str | None = None
    context: Json | None = None
    """The inbound event's `Incoming.context`, such as a reply token."""


class Followup(Value, frozen=True, tag_field="kind", tag="followup"):
    """The relation of a message that continues `session`, after the message with the id `previous`."""

    kind: ClassVar[RelationKind] = "followup"
    session: str
    previous: str | None = None


class Broadcast(Value, frozen=True, tag_field="kind", tag="broadcast"):
    """The relation of a message in a bulk send, which has lower priority at the rate limit."""

    kind: ClassVar[RelationKind] = "broadcast"
    reason: str = ""


class System(Value, frozen=True, tag_field="kind", tag="system"):
    """The relation of a message from a job, a hook or a tool. This is the default."""

    kind: ClassVar[RelationKind] = "system"
    reason: SystemReason = "automation"


type Relation = Reply | Followup | Broadcast | System
