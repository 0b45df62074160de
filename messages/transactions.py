"""Enqueues messages, revisions and cancellations inside the caller's own transaction, as rows of the outbox."""

import os
from functools import cache, partial

from sqlalchemy import text

from ..domain.errors import IncompatibleStore, InvalidInput, StoreUnavailable
from ..domain.outbound.operator_commands import request_cancellation
from ..domain.outbound.state import Outbound
from ..store import outbox, schema
from ..store.async_event_store import AsyncEventStore
from ..store.event_store import EventStore
from ..store.outbox_statements import build_statements
from ..store.sql import Row, SqlSession
from .caller_connection import CallerConnection, Parameters, wrap_connection
from .enqueue import find_conflict, resolve_duplicate_key
from .lookup import MessageRef, list_matches, parse_reference, select_match
from .producer import Producer
from .validation import Draft

_build_text_statement = cache(text)


class ProducerFactory:
    def __init__(self, store: EventStore) -> None:
        self._store = store
        self._identity: Row = ()

    async def create_producer(self, connection: object, async_store: AsyncEventStore | None) -> Producer:
        """Return the producer for `connection`, which may be None. Without `async_store`, it never suspends."""
        if connection is None:
            return Producer(self._store, async_store)
        caller = await wrap_connection(connection, allows_async=async_store is not None)
        check_identity = partial(self._check_identity, await self._query_identity(caller))
        if async_store is None:
            check_identity()
        else:
            await async_store.run_in_reader(check_identity)
        return _TransactionProducer(self._store, async_store, caller)

    async def _query_identity(self, caller: CallerConnection) -> Row:
        backend = self._store.database.backend
        if caller.dialect_name != backend.engine.dialect.name:
            return ()
        row, *_ = await caller.execute(_build_text_statement(backend.identity_sql), {})
        # The `text_factory` of a sqlite3 connection may be `bytes`.
        return tuple(os.fsdecode(value) if isinstance(value, bytes) else value for value in row)

    def _check_identity(self, identity: Row) -> None:
        database = self._store.database
        try:
            self._store.open()
        except StoreUnavailable as error:
            if identity and "locked" in str(error):
                raise StoreUnavailable(
                    f"{error}; a new or upgraded ledger has to be used once outside a transaction"
                ) from error
            raise
        if not identity or identity != self._identity:
            # The cached identity can be stale, because it changes when the server restarts.
            self._identity = database.read(lambda session: tuple(session.run_text(database.backend.identity_sql)[0]))
        if not identity or identity != self._identity:
            raise InvalidInput(f"the connection is to another database than the ledger's, {database.backend.name}")


class _TransactionProducer(Producer):
    """Reads committed data on the ledger's own connections, which adds no locks to the caller's transaction."""

    def __init__(self, store: EventStore, async_store: AsyncEventStore | None, caller: CallerConnection) -> None:
        super().__init__(store, async_store)
        self._caller = caller
        self._statements = build_statements(store.database.backend.schema)

    async def get(self, message: MessageRef) -> Outbound:
        """Also finds a message that was enqueued earlier in the caller's transaction."""
        name = parse_reference(message)
        committed = await self._read(partial(list_matches, name))
        if name in committed:
            return await self._load_match(name, committed)
        staged = await self._list_staged_matches(name)
        id = select_match(name, {id: state.intent.address for id, state in staged.items()} | committed)
        return await self._load_match(name, committed) if id in committed else staged[id]

    async def record(self, draft: Draft) -> Outbound:
        if existing := await self._read(partial(_read_existing, draft)):
            return existing
        event = draft.create_event(self._store.runtime.now())
        await self._insert_row(outbox.build_row(draft.id, event, draft.contents))
        return event.create_state(draft.id, 1)

    async def cancel(self, state: Outbound, actor: str) -> Outbound:
        """Return `state` unchanged, since the cancellation is decided again after the caller's commit."""
        await self._read(schema.check_writable)
        if request_cancellation(state, self._store.runtime.now(), actor):
            await self._insert_row(outbox.build_cancellation_row(state.id, actor))
        return state

    async def _list_staged_matches(self, name: str) -> dict[str, Outbound]:
        """Return the staged messages that the caller's transaction sees: that with the id `name`, or else the key."""
        if self._caller.dialect_name == "sqlite":
            # A transaction that reads first cannot wait for the write lock, and fails if another one has committed.
            await self._caller.execute(self._statements.acquire_write_lock, {})
        if rows := await self._caller.execute(self._statements.select_by_stream, {"stream": name}):
            return outbox.decode_first_uses(rows)
        rows = await self._caller.execute(self._statements.select_by_payload, outbox.build_key_pattern(name))
        return {id: state for id, state in outbox.decode_first_uses(rows).items() if state.intent.key == name}

    async def _insert_row(self, row: Parameters) -> None:
        if not await self._caller.insert(self._statements.insert, row):
            name = self._store.database.backend.name
            raise IncompatibleStore(f"{name} was just copied and is read-only: use the new database")


def _read_existing(draft: Draft, session: SqlSession) -> Outbound | None:
    schema.check_writable(session)
    if draft.intent.key is None and draft.inbound_id is None:
        return None
    # The outbox is read first, so that a row that is concurrently moved into the log is still found.
    staged = outbox.find_message(session, draft.id)
    existing = find_conflict(draft, session) or staged
    return None if existing is None else resolve_duplicate_key(draft, existing)
