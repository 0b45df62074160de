"""Finds a valid address on a channel, for a conversation whose chat does not matter."""

from contextlib import suppress

from ...adapters import Adapter
from ...domain.errors import InvalidMessage

_SAMPLE_TARGETS = (
    "12345",
    "ada",
    "@123456789012345678",
    "@ada",
    "+15550100100",
    "U0123456789",
    "U" + "1" * 32,
    "ou_ada",
    "a:ada",
    "user/12345",
    "~sampel-palnet",
    "1" * 63 + "2",
    "spaces/AAA",
    "!room:example.org",
    "n3xtc10ud",
)


def find_sample_address(channel: str, adapter: Adapter) -> str:
    """Return an address that `adapter` accepts, of a direct chat if possible. Raises `InvalidMessage` if none is."""
    targets = []
    for text in _SAMPLE_TARGETS:
        with suppress(InvalidMessage):
            targets.append(adapter.parse_target(text))
    if not targets:
        raise InvalidMessage(f"the channel {channel!r} has no default chat: write an address, as in {channel}:CHAT")
    return f"{channel}:{adapter.format_target(min(targets, key=lambda target: target.kind != 'direct'))}"
