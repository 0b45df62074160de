"""Exports one person's data, without the parts of its events that can contain other people's messages."""

import json
from collections.abc import AsyncIterator, Sequence
from functools import partial
from itertools import batched

from msgspec.structs import replace

from ...projections.message_index import Summary
from ...projections.search import Search
from ...store.async_event_store import AsyncEventStore
from ...store.sql import SqlSession
from .bulk_commands import PAGE_SIZE, iter_pages
from .export import Format, format_header, format_page
from .filters import prepare_query
from .sender_selection import SenderSelection

_PLATFORM_FIELDS = ("raw", "context")
"""A platform's payload can quote the message that was replied to, clicked or forwarded."""


async def iter_sender_export(store: AsyncEventStore, query: Search, format: Format) -> AsyncIterator[str]:
    """Yield the data of `query.sender` that matches the other filters of `query`."""
    assert query.channel is not None and query.sender is not None
    database = store.sync_store.database
    selection = await store.run_admin_work(partial(SenderSelection, database, query.channel, query.sender))
    ids, filters = selection.exported_ids, replace(query, sender=None)
    if filters != Search(channel=query.channel):
        pages = iter_pages(store, await prepare_query(store, filters))
        ids = {summary.id async for page in pages for summary in page if summary.id in ids}
    summaries = sorted((selection.summaries[id] for id in ids), key=lambda summary: summary.position)
    yield format_header(format)
    for batch in batched(summaries, PAGE_SIZE, strict=False):
        format_batch = partial(_format_page, batch, format, selection.shared_turn_ids)
        yield await store.run_admin_work(partial(database.read, format_batch))


def _format_page(page: Sequence[Summary], format: Format, shared_turn_ids: set[str], session: SqlSession) -> str:
    # A handler's error can quote any of its input.
    page = [replace(summary, detail=None) if summary.id in shared_turn_ids else summary for summary in page]
    text = format_page(session, page, format)
    if format == "csv":
        return text
    records = [json.loads(line, object_hook=_remove_platform_fields) for line in text.splitlines()]
    for record in records:
        if record["id"] in shared_turn_ids:
            del record["events"][1:]
    return "".join(f"{json.dumps(record)}\n" for record in records)


def _remove_platform_fields(fields: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if name not in _PLATFORM_FIELDS}
