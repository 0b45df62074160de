"""Resolves a reference to a message: a result, a receipt, an id or a key."""

from collections.abc import Mapping

from ..domain.errors import InvalidInput, NotFound
from ..domain.outbound.result import SendResult
from ..domain.receipt import Receipt
from ..projections.listing import list_messages
from ..projections.search import Search
from ..replay.redacted_logging import truncate_for_storage
from ..store.sql import SqlSession

type MessageRef = SendResult | Receipt | str
"""A message's result, receipt, id or key."""


def resolve_id(message: MessageRef, channels: frozenset[str] | None, session: SqlSession) -> str:
    name = parse_reference(message)
    return select_match(name, list_matches(name, session, channels))


def parse_reference(message: MessageRef) -> str:
    """Return the id or the key that `message` stands for."""
    name = message.id if isinstance(message, SendResult) else message
    name = name.message_id if isinstance(name, Receipt) else name
    if not isinstance(name, str) or name != truncate_for_storage(name):
        raise NotFound(f"message must be a result, receipt, id or key, got {message!a}")
    return name


def list_matches(name: str, session: SqlSession, channels: frozenset[str] | None = None) -> dict[str, str]:
    """Return the addresses, by id, of the message whose id is `name`, or else of the first few with that key."""
    by_id, by_key = Search(id=name, channels=channels), Search(key=name, channels=channels, limit=5)
    matches = list_messages(session, by_id) or list_messages(session, by_key)
    return {match.id: match.to for match in matches}


def select_match(name: str, matches: Mapping[str, str]) -> str:
    """Return the only id in `matches`. Raises `NotFound` if it is empty, and `InvalidInput` if it has several."""
    if not matches:
        raise NotFound(f"no message has the id or key {name!r}")
    if len(matches) > 1:
        choices = ", ".join(f"{id} ({address})" for id, address in matches.items())
        raise InvalidInput(f"the key {name!r} is used in several conversations; pass an id, such as {choices}")
    return next(iter(matches))
