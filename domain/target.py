"""The destination of a message."""

from typing import Literal

from .errors import InvalidMessage
from .value import Value

type TargetKind = Literal["direct", "group", "channel", "thread"]


class Target(Value, frozen=True):
    """A chat, or a thread in one: the parsed part of an address after the channel name."""

    kind: TargetKind
    id: str
    """The chat id. Rate limits and platform message ids are scoped to it."""
    thread: str | None = None
    label: str | None = None
    space: str | None = None
    parent: str | None = None
    native_channel: str | None = None


def split_address(address: str) -> tuple[str, str]:
    """Split `channel:target` at the first colon. Raises `InvalidMessage` if either side is empty."""
    channel, _, target = address.partition(":")
    if not channel or not target:
        raise InvalidMessage(f"address must have the form channel:target, such as tg:12345, got {address!r}")
    return channel, target
