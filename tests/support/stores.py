"""An event store without an engine, for unit tests of the replayer's components."""

from contextlib import asynccontextmanager

from sendledger.projections import READ_MODELS
from sendledger.store.async_event_store import AsyncEventStore
from sendledger.store.event_store import EventStore
from sendledger.store.runtime import Runtime


@asynccontextmanager
async def open_event_store(database_url, runtime=None):
    runtime = runtime or Runtime()
    store = AsyncEventStore(EventStore(runtime.create_database(database_url), READ_MODELS, runtime))
    try:
        yield store
    finally:
        await store.close()
        store.sync_store.database.close()
