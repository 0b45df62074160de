"""The state behind `Messages` and `messages.state`: the event store, the adapters, and the replayer while it runs."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, closing
from contextvars import Context, copy_context
from functools import partial

from ..adapters import Adapter
from ..domain.errors import InvalidConfig, NotRunning, StoreUnavailable
from ..projections import READ_MODELS
from ..replay.hooks import Hooks
from ..replay.inbound.service import InboundConfig
from ..replay.replayer import Replayer
from ..replay.restore import complete_restore
from ..replay.shutdown import Phase
from ..store import schema
from ..store.async_event_store import AsyncEventStore
from ..store.event_store import EventStore
from ..store.runtime import Runtime
from .admin.retention import RetentionService
from .channel_registry import ChannelRegistry
from .exit_watchdog import ExitWatchdog
from .validation import DraftBuilder


class Engine:
    _watchdog: ExitWatchdog
    _context: Context
    _is_steady: asyncio.Event
    """Clear while the engine starts or stops."""

    def __init__(
        self,
        database: str,
        adapters: Mapping[str, Adapter],
        lease: float,
        runtime: Runtime,
        retention_seconds: float | None,
    ) -> None:
        self.channels = ChannelRegistry(self, adapters)
        if not isinstance(lease, int | float) or not lease > 0:
            raise InvalidConfig(f"lease must be a number of seconds greater than 0, got {lease!r}")
        self.adapters = self.channels.adapters
        self.runtime = runtime
        self.sync_store = EventStore(runtime.create_database(database), READ_MODELS, runtime)
        self.sync_store.database.backend.set_idle_transaction_timeout(lease)
        self.hooks = Hooks()
        self.draft_builder = DraftBuilder(self.adapters, runtime, self.hooks, self.channels.errors)
        self.replayer: Replayer | None = None
        self._store: AsyncEventStore | None = None
        self.shared_store: AsyncEventStore | None = None
        self.lease_seconds = lease
        self.retention_seconds = retention_seconds

    @property
    def store(self) -> AsyncEventStore:
        """The running engine's store. Raises `NotRunning` unless the engine runs on the current event loop."""
        if self._store is None:
            raise NotRunning("the engine is not running: call this inside `async with messages:`")
        if not self._store.is_on_this_loop():
            raise NotRunning("the engine runs on another event loop: from this one, use `enqueue` or `enqueue_sync`")
        return self._store

    @property
    def running(self) -> Replayer:
        """The replayer. Raises `NotRunning` as `store` does."""
        _ = self.store
        assert self.replayer is not None
        return self.replayer

    @property
    def is_in_transition(self) -> bool:
        """Whether the engine is starting or stopping."""
        return self.replayer is not None and not self._is_steady.is_set()

    def check_event_loop(self) -> None:
        """Raise `NotRunning` if the engine runs on another event loop."""
        if self._store is not None:
            _ = self.store

    def copy_context(self) -> Context:
        """Return a context for the engine's own tasks, which must not inherit the variables of a handler or a hook."""
        return copy_context() if self.replayer is None else self._context.copy()

    async def wait_for_transition(self) -> Replayer | None:
        """Wait until the engine is neither starting nor stopping, and return its replayer if it is running."""
        while self.is_in_transition:
            await self._is_steady.wait()
        return self.replayer

    async def start(self, config: InboundConfig, *, requires_database: bool) -> None:
        if self.replayer is not None:
            raise NotRunning("the engine is running already")
        store = AsyncEventStore(self.sync_store)
        services = [] if self.retention_seconds is None else [RetentionService(store, self.retention_seconds)]
        self.replayer = Replayer(store, self.adapters, self.hooks, config, self.lease_seconds, services)
        self._store, self._context, self._is_steady = store, copy_context(), asyncio.Event()
        self._watchdog = ExitWatchdog(self.replayer.shutdown, self.replayer.hand_over_handlers)
        try:
            try:
                await store.read(schema.check_writable)
                await store.run_with_open_store(partial(complete_restore, self.sync_store))
            except StoreUnavailable:
                if requires_database:
                    raise
            await self.replayer.start()
            self._is_steady.set()
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        if self.replayer is None or (store := self._store) is None:
            return
        shutdown, watchdog = self.replayer.shutdown, self._watchdog
        self._is_steady.clear()
        shutdown.begin(asyncio.get_running_loop().time())
        stopping = asyncio.create_task(self._close(self.replayer, store))
        try:
            async with shutdown.limit(Phase.ENGINE):
                # Shielded, so that a database that does not respond in time is closed in the background.
                await asyncio.shield(stopping)
        except asyncio.CancelledError:
            stopping.cancel()
            await stopping
            raise
        finally:
            self._detach_store(store)
            watchdog.on_engine_stopped()

    async def _close(self, replayer: Replayer, store: AsyncEventStore) -> None:
        try:
            await replayer.stop()
        finally:
            self._detach_store(store)
            await store.close()
            self.sync_store.database.close()

    def _detach_store(self, store: AsyncEventStore) -> None:
        if self._store is store:
            self._store = self.replayer = None
            self._is_steady.set()

    @asynccontextmanager
    async def open_store(self) -> AsyncIterator[AsyncEventStore]:
        """Yield the running or shared store, or else a temporary one: reading and enqueueing need no replayer."""
        if (store := self._store or self.shared_store) is not None and store.is_on_this_loop():
            yield store
            return
        store = AsyncEventStore(self.sync_store)
        try:
            yield store
        finally:
            await store.close()

    @asynccontextmanager
    async def keep_store_open(self) -> AsyncIterator[None]:
        """Share threads and connections between the calls in the block, for a server that runs no replayer."""
        with closing(self.sync_store.database):
            try:
                async with self.open_store() as self.shared_store:
                    await self.shared_store.run_with_open_store(self.sync_store.open)
                    yield
            finally:
                self.shared_store = None

    async def run_in_thread[T](self, function: Callable[[], T]) -> T:
        """Run the blocking `function` without creating or upgrading the ledger."""
        async with self.open_store() as store:
            return await store.run_admin_work(function, opens_store=False)
