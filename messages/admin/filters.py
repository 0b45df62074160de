"""Validates search filters and converts them to a query."""

from contextlib import suppress
from datetime import datetime
from math import isfinite
from typing import Any, get_args

from msgspec.structs import replace

from ...domain.errors import IncompatibleStore, InvalidInput
from ...domain.message import Direction
from ...domain.search_filters import FILTERS, TIME_FILTERS, Filters, TimeValue
from ...domain.strings import normalize_strings
from ...domain.target import split_address
from ...domain.text_search import parse_query
from ...projections.block_index import RELATIONS
from ...projections.message_index import KNOWN_STATUSES
from ...projections.outcome_index import OUTCOMES
from ...projections.search import MAX_POSITION, Search
from ...replay.redacted_logging import truncate_for_storage
from ...store.async_event_store import AsyncEventStore
from ..validation import check_choice

FILTER_CHOICES = {
    "status": KNOWN_STATUSES,
    "direction": get_args(Direction.__value__),
    "relation": RELATIONS,
    "outcome": OUTCOMES,
}


def build_query(
    filters: Filters, after: int | None = None, before: int | None = None, newest_first: bool = False, limit: int = 100
) -> Search:
    fields = {name: _parse_filter(name, value) for name, value in normalize_strings(filters).items()}
    for name, number in {"after": after, "before": before, "limit": limit}.items():
        if number is not None:
            check_non_negative(name, number)
    if (address := fields.pop("to", None)) is not None:
        channel, fields["conversation"] = split_address(address)
        _set_channel(fields, channel, f"the address {address!r}")
    if (sender := fields.get("sender")) is not None:
        channel, _, fields["sender"] = sender.partition(":")
        if not (channel and fields["sender"]):
            raise InvalidInput(f"sender must have the form channel:id, such as tg:12345, got {sender!r}")
        _set_channel(fields, channel, f"the sender {sender!r}")
    return Search(**fields, after=after, before=before, newest_first=newest_first, limit=limit)


async def prepare_query(store: AsyncEventStore, query: Search) -> Search:
    """Update the deferred projections, if `query` reads them."""
    if not query.reads_deferred_projections:
        return query
    # A staged message that moved after the catch-up would be in neither the outbox nor the indexes.
    # A moved ledger rejects this, and its outbox no longer changes.
    with suppress(IncompatibleStore):
        await store.run_admin_work(store.sync_store.drain_outbox)
    cursor = await store.run_admin_work(store.sync_store.catch_up)
    return replace(query, deferred_position=cursor.position)


def to_unix_seconds(name: str, value: TimeValue) -> float:
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return value.timestamp()
    if isinstance(value, int | float) and isfinite(value):
        return float(value)
    raise InvalidInput(f"{name} must be a datetime with a time zone, or Unix seconds, got {value!r}")


def check_non_negative(name: str, value: int) -> None:
    if not (isinstance(value, int) and 0 <= value < MAX_POSITION):
        raise InvalidInput(f"{name} must be an integer from 0 to {MAX_POSITION - 1}, got {value!r}")


def _set_channel(fields: dict[str, Any], channel: str, description: str) -> None:
    if fields.get("channel") not in (None, channel):
        raise InvalidInput(f"{description} is not on the channel {fields['channel']!r}")
    fields["channel"] = channel


def _parse_filter(name: str, value: Any) -> Any:
    check_choice("filter", name, FILTERS)
    if value is None:
        return None
    if name in TIME_FILTERS:
        return to_unix_seconds(name, value)
    if name == "text" and isinstance(value, str):
        return parse_query(value)
    if not isinstance(value, str) or value != truncate_for_storage(value) or "\0" in value:
        raise InvalidInput(f"the filter {name} must be text, got {value!a}")
    if name in FILTER_CHOICES:
        check_choice(name, value, FILTER_CHOICES[name])
    return value
