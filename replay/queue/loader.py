"""Loads the aggregates of queued jobs. Concurrent loads share one query."""

import asyncio
from collections.abc import Sequence
from typing import Any

from ...domain.event_registry import JOB_TYPES, Unreadable
from ...domain.job import JobAggregate
from ...projections.job_queue import JobRow
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Changeset
from ...store.stream_reader import read_streams
from ..redacted_logging import get_message_logger

MAX_BATCH_SIZE = 1000


class JobLoader:
    def __init__(self, store: AsyncEventStore) -> None:
        self._store = store
        self._pending_ids: list[str] = []
        self._query: asyncio.Task[dict[str, Changeset[Any]]] | None = None

    async def load(self, rows: Sequence[JobRow]) -> list[JobAggregate | None]:
        """Return the aggregate of each row, or None if it is unreadable or its job was enqueued again."""
        if self._query is None or len(self._pending_ids) >= MAX_BATCH_SIZE:
            self._pending_ids = []
            # Not supervised, because every caller awaits it and gets its exception.
            self._query = asyncio.create_task(self._read_batch(self._pending_ids))
        self._pending_ids += [row.id for row in rows]
        streams = await asyncio.shield(self._query)
        return [_get_current_state(streams.get(row.id), row) for row in rows]

    async def _read_batch(self, ids: list[str]) -> dict[str, Changeset[Any]]:
        if self._pending_ids is ids:
            self._query = None
        streams = await self._store.read(lambda session: {item.after.id: item for item in read_streams(session, ids)})
        unreadable = [stream.after for stream in streams.values() if isinstance(stream.after, Unreadable)]
        for state in unreadable:
            get_message_logger(state.id).error("%s; it is removed from the job queue", state.create_error())
        if invalid_ids := [state.id for state in unreadable] + [id for id in ids if id not in streams]:
            await self._store.run_with_open_store(lambda: self._store.sync_store.reproject(invalid_ids))
        return streams


def _get_current_state(stream: Changeset[Any] | None, row: JobRow) -> JobAggregate | None:
    if stream is None or not isinstance(stream.after, JOB_TYPES):
        return None
    return stream.after if stream.get_position(stream.after.job.enqueued_version) == row.position else None
