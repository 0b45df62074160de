"""An inbound or outbound message, as passed to hooks and returned by queries."""

from typing import Literal

from .content import Body
from .origin import Origin
from .relation import Relation
from .target import Target
from .value import Json, Value

type Direction = Literal["inbound", "outbound"]


class Sender(Value, frozen=True):
    """The author of an inbound event. Identify a user by `id`, because the names can change."""

    id: str
    name: str | None = None
    username: str | None = None
    is_bot: bool = False


class Message(Value, frozen=True):
    """An inbound or outbound message, as hooks and transcripts get it. `timestamp` is in Unix seconds."""

    id: str
    channel: str
    direction: Direction
    target: Target
    body: Body
    timestamp: float
    account: str | None = None
    sender: Sender | None = None
    relation: Relation | None = None
    origin: Origin | None = None
    raw: Json | None = None
    key: str | None = None
    """The idempotency key of an outbound message."""
    tags: tuple[str, ...] = ()
    """The tags of an outbound message."""
