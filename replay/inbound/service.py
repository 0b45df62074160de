"""What a worker's inbound channels share: the configuration, the rerun lock and the webhook server."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from ...domain.channel import BypassCommandsDeclared
from ...domain.content import Command
from ...domain.errors import StoreError
from ...domain.inbound.state import Inbound
from ...store.async_event_store import AsyncEventStore
from ..channel.runtime import ChannelRuntime
from ..hooks import HookRunner
from ..shutdown import Shutdown
from .channel import InboundChannel
from .endpoints import Endpoints
from .handler_runner import HandlerRunner, Handlers
from .ingestion import Route
from .rerun_lock import RerunLock
lazy from .webhook_server import WebhookServer


class InboundConfig(NamedTuple):
    handlers: Handlers
    has_handlers: bool
    """If False, no channel is polled, and only bridged channels are dispatched."""
    route: Route | None
    webhooks: tuple[str, int] | None
    """The host and port of the webhook server."""
    mounted: bool = False
    """The caller's ASGI application serves the endpoints."""
    bridged: Collection[str] = ()
    """Channels whose events come from the caller's framework. They are dispatched but never polled."""
    bypass_commands: tuple[str, ...] = ()
    """The commands whose handlers have `bypass_queue`, sorted."""
    commands: tuple[Command, ...] = ()
    """The commands that have a description."""

    def has_handler(self, state: Inbound) -> bool:
        return self.handlers.find(state) is not None

    def get_bypass_commands(self, channel: str) -> tuple[str, ...] | None:
        """Return None if another process has the handlers of `channel`."""
        return () if channel in self.bridged else self.bypass_commands if self.has_handlers else None


class InboundService:
    def __init__(self, store: AsyncEventStore, config: InboundConfig, endpoints: Endpoints, worker_id: str) -> None:
        self.server: WebhookServer | None = None
        self._store = store
        self._config = config
        self._endpoints = endpoints
        self._worker_id = worker_id
        self._rerun_lock = RerunLock()
        self._server_lock = asyncio.Lock()

    def create_channel(self, channel: ChannelRuntime, hooks: HookRunner, shutdown: Shutdown) -> InboundChannel | None:
        """Return None if `channel` cannot receive."""
        if (receiver := channel.adapter.receiver) is None:
            return None
        store, config = self._store, self._config
        runner = HandlerRunner(channel, store, hooks, config.handlers, self._rerun_lock, shutdown, self._worker_id)
        return InboundChannel(channel, receiver, store, runner, config, shutdown)

    async def start_server(self, has_other_workers: Callable[[], Awaitable[bool]]) -> None:
        """Start the webhook server if it is configured and not running. Raises `InvalidConfig` if it cannot bind."""
        async with self._server_lock:
            if self.server is None and self._config.webhooks:
                server = WebhookServer(self._endpoints, *self._config.webhooks)
                try:
                    await server.start(has_other_workers)
                except BaseException:
                    await server.stop()
                    raise
                self.server = server

    async def stop_server(self) -> None:
        async with self._server_lock:
            if self.server is not None:
                await self.server.stop()

    async def start_channels(self, channels: Sequence[InboundChannel]) -> None:
        declarations = [
            runtime.record(BypassCommandsDeclared(self._store.runtime.now(), names))
            for runtime in (channel.ingress.channel for channel in channels)
            if (names := self._config.get_bypass_commands(runtime.name)) is not None
            and names != runtime.stored_state.bypass_commands
        ]
        # A best-effort engine starts without its database. Its own ingestion does not depend on the declaration.
        with suppress(StoreError):
            await asyncio.gather(*declarations)
        for channel in channels:
            channel.start_registration(has_endpoints=self.server is not None or self._config.mounted)
