"""Updates the deferred projections in the background, so that a query seldom has to."""

import asyncio
from contextlib import suppress

from ..domain.errors import StoreError
from ..store import deferred, recorder
from ..store.async_event_store import AsyncEventStore

INTERVAL_SECONDS = 1.0
MAX_IDLE_EVENTS = 250
"""The ledger is idle while it gets at most this many events in an interval, which is about 50 messages."""


async def catch_up_while_idle(store: AsyncEventStore) -> None:
    """Runs until cancelled. A database error is left for the next query to report."""
    sync_store = store.sync_store
    while True:
        with suppress(StoreError):
            target = await store.read(recorder.get_head_position)
            catch_up = deferred.CatchUp(sync_store.database, sync_store.models, target)
            await asyncio.sleep(INTERVAL_SECONDS)
            while await store.read(recorder.get_head_position) <= target + MAX_IDLE_EVENTS:
                if await store.run_admin_work(catch_up.apply_next_batch):
                    break
            continue
        await asyncio.sleep(INTERVAL_SECONDS)
