"""`Messages`, the public entry point. A send goes from here to `validation`, then `enqueue`, then the replayer."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Self, Unpack

from ..adapters import Adapter
from ..domain.durations import parse_retention
from ..domain.errors import KeyReused
from ..domain.inbound.incoming import Incoming
from ..domain.inbound.state import Inbound
from ..domain.options import LiveMode
from ..domain.outbound.result import SendResult
from ..domain.value import Json
from ..replay.inbound.service import InboundConfig
from ..store.runtime import Runtime
from .admin.state import State
from .asgi import Application, AsgiApplication
from .bridge import Bridge, DeliverCallback, TurnHandler
from .channel_methods import ChannelMethods, get_reload_function
from .config import DEFAULT_DATABASE, DEFAULT_PATH, LEASE_SECONDS, WEBHOOK_ADDRESS, parse_listen_address
from .config_reloader import ConfigReloader
from .construction import create_instance
from .engine import Engine
from .enqueue import record_intent, send_draft
from .enqueue_methods import EnqueueMethods
from .handler_decorators import HandlerDecorators
from .hook_decorators import HookDecorators
from .inbound.context import ReceiveContext
from .inbound.handlers import HandlerTable
from .live.message import DraftFactory, LiveMessage, open_live_message
from .lookup import MessageRef
from .options import EditOptions, LiveOptions, SendOptions, check_options
from .probes import Probes
from .reactions import send_reaction
from .revisions import build_revision_draft
from .send_context import SendContext
from .signals import reload_on_sighup, run_until_signal
from .transactions import ProducerFactory
from .validation import WAIT_SECONDS, Draft, Durability, check_durability, check_timeout


class Messages(ChannelMethods, EnqueueMethods, HandlerDecorators, HookDecorators):
    """Sends and receives messages through a ledger. `async with` recovers unfinished work and runs the engine.

    Every method that takes a message raises `InvalidMessage` for an invalid argument, and `KeyReused` if `key` was
    used for other content. A database failure raises `StoreUnavailable` if nothing was recorded, and `WriteUncertain`
    if the message may have been. A method that waits or receives raises `NotRunning` outside `async with`.
    """

    state: State
    """Queries, operator commands and maintenance."""
    _injected_runtime: Runtime | None = None

    def __init__(
        self,
        database: str = DEFAULT_DATABASE,
        channels: Mapping[str, Adapter] | None = None,
        *,
        durability: Durability = "required",
        lease: float = LEASE_SECONDS,
        webhooks: str | None = WEBHOOK_ADDRESS,
        health_listen: str | None = None,
        retention: str | timedelta | None = None,
    ) -> None:
        """Configure the engine without any I/O. Raises `InvalidConfig` for an invalid argument.

        `database` is a URL, `channels` maps names to adapters, and `durability` is the default for `send`. `lease` is
        the seconds after which an unresponsive worker is replaced. `webhooks` is the `host:port` to listen on, or None
        for no server. `retention`, such as `"90d"`, is the age at which the running engine prunes finished messages.
        `health_listen` is the `host:port` on which `run` serves `/livez` and `/readyz`.
        """
        self._durability = check_durability(durability)
        runtime = self._injected_runtime or Runtime()
        self._engine = Engine(database, channels or {}, lease, runtime, parse_retention(retention))
        self._handlers = HandlerTable(self._engine)
        self._webhook_address = None if webhooks is None else parse_listen_address(webhooks)
        if health_listen is not None:
            parse_listen_address(health_listen)
        self._health_listen, self._probes = health_listen, Probes(self._engine)
        self._is_mounted = False
        self._reloader = None
        self._producers = ProducerFactory(self._engine.sync_store)
        self.state = create_instance(State, self._engine)

    @classmethod
    def from_config(cls, path: str | Path = DEFAULT_PATH) -> Self:
        """Return an instance configured by the TOML file at `path`.

        A channel whose adapter cannot be created, as with an unset variable, is logged and listed in
        `unavailable_channels`. Raises `InvalidConfig` if that applies to every channel, or if the file is invalid.
        """
        reloader = ConfigReloader(path)
        config, (adapters, errors) = reloader.config, reloader.create_adapters()
        messages = cls(
            config.database,
            adapters,
            durability=config.durability,
            lease=config.lease,
            webhooks=config.webhooks,
            health_listen=config.health_listen,
            retention=config.retention,
        )
        messages._reloader = reloader
        messages._engine.channels.errors |= errors
        return messages

    async def __aenter__(self) -> Self:
        table, bypass_commands = self._handlers, tuple(sorted(self._handlers.bypass_commands))
        config = InboundConfig(
            table,
            bool(table),
            table.route,
            self._webhook_address,
            self._is_mounted,
            table.bridged,
            bypass_commands,
            tuple(table.commands),
        )
        await self._engine.start(config, requires_database=self._durability == "required")
        return self

    async def __aexit__(self, *_: object) -> None:
        """Finish the calls in flight and stop. Queued messages remain for the next start."""
        await self._engine.stop()

    async def until_idle(self) -> None:
        """Return once no message is in flight, or waiting for a retry or a reconciliation."""
        await self._engine.running.until_idle()

    async def run(self, *, until_idle: bool = False) -> None:
        """Run until SIGINT or SIGTERM, or with `until_idle` until no work is left. A second signal exits at once.

        SIGHUP calls `reload_config` on an instance from `from_config`, and stops any other.
        """
        async with self.serve_probes(), reload_on_sighup(get_reload_function(self)):
            await run_until_signal(self, self.until_idle if until_idle else asyncio.Event().wait)

    def serve_probes(self, address: str | None = None) -> AbstractAsyncContextManager[str | None]:
        """Serve `/livez` and `/readyz` during an `async with` block, which gets the server's URL.

        `address` defaults to `health_listen`. With neither, nothing is served and the URL is None. Raises
        `InvalidConfig` if the address is invalid or in use.
        """
        return self._probes.serve(self._health_listen if address is None else address)

    @asynccontextmanager
    async def lifespan(self, _app: object = None) -> AsyncIterator[None]:
        """Run the engine for an application's lifetime, as in `FastAPI(lifespan=messages.lifespan)`."""
        async with self:
            yield

    def asgi(self, fallback: Application | None = None) -> AsgiApplication:
        """Return an ASGI application for `/webhooks/`, `/media/` and the probes. `fallback` gets other requests."""
        self._is_mounted = True
        return create_instance(AsgiApplication, self._engine, self._probes, self, fallback)

    def bridge(
        self,
        channel: str,
        handler: TurnHandler | None = None,
        *,
        deliver: DeliverCallback | None = None,
        durable: bool = False,
    ) -> Bridge:
        """Return a `Bridge` for `channel`, whose events the caller's framework receives instead of the engine.

        `handler` handles each event. Replies go through the ledger if `durable` is true, and otherwise to `deliver`.
        Raises `InvalidConfig` if the engine has started, or the channel cannot receive or already has a bridge.
        """
        bridge = create_instance(Bridge, self, channel, handler, deliver, durable)
        self._handlers.add_bridge(channel, bridge._rerun if durable and handler else None)
        return bridge

    # Sending

    async def send(
        self,
        to: str,
        text: str = "",
        *,
        durability: Durability | None = None,
        timeout: float = WAIT_SECONDS,
        **options: Unpack[SendOptions],
    ) -> SendResult:
        """Record a message with the Markdown `text` for the address `to`, and return its result.

        After `timeout` seconds the result is `queued`, and delivery continues. A failed delivery is a result too, not
        an exception. `durability` overrides the instance's default.
        """
        draft = self._engine.draft_builder.build_draft(to, text, options)
        return await send_draft(self._engine, draft, durability or self._durability, timeout)

    async def wait(self, message: MessageRef, *, timeout: float = WAIT_SECONDS) -> SendResult:
        """Wait up to `timeout` seconds for the result of `message`. Raises `NotFound` if it is unknown."""
        check_timeout(timeout)
        return await self._engine.running.wait_for_result(await self.state.get(message), timeout)

    async def edit(
        self, sent: MessageRef, text: str, *, timeout: float = WAIT_SECONDS, **options: Unpack[EditOptions]
    ) -> SendResult:
        """Replace the text and buttons of `sent`: a result, receipt, id or key. Raises `NotFound` if it is unknown.

        The edit is a durable message of its own. Returns its result within `timeout` seconds, as `send` does.
        """
        checked = check_options("edit", options, EditOptions)
        draft = await build_revision_draft(self._engine.draft_builder, self.state, "edit", sent, text, checked)
        return await send_draft(self._engine, draft, self._durability, timeout)

    async def delete(self, sent: MessageRef, *, key: str | None = None, timeout: float = WAIT_SECONDS) -> SendResult:
        """Delete `sent` from the chat. `key` is the delete's idempotency key, and the rest is as for `edit`."""
        draft = await build_revision_draft(self._engine.draft_builder, self.state, "delete", sent, "", {"key": key})
        return await send_draft(self._engine, draft, self._durability, timeout)

    async def add_reaction(
        self,
        message: MessageRef,
        emoji: str,
        *,
        platform_id: str | None = None,
        key: str | None = None,
        timeout: float = WAIT_SECONDS,
    ) -> SendResult:
        """Add the bot's reaction `emoji` to `message`: a result, a receipt, a key, or an id in either direction.

        With `platform_id`, `message` is the address of that message's chat. The reaction is a durable message of its
        own, with the idempotency key `key`. Its result is `suppressed` on a channel without reactions.
        """
        return await send_reaction(
            self._engine, self.state, "add_reaction", message, emoji, platform_id, key, self._durability, timeout
        )

    async def remove_reaction(
        self,
        message: MessageRef,
        emoji: str,
        *,
        platform_id: str | None = None,
        key: str | None = None,
        timeout: float = WAIT_SECONDS,
    ) -> SendResult:
        """Remove the bot's reaction `emoji` from `message`. The rest is as for `add_reaction`."""
        return await send_reaction(
            self._engine, self.state, "remove_reaction", message, emoji, platform_id, key, self._durability, timeout
        )

    @asynccontextmanager
    async def send_context(
        self, to: str, text: str = "", *, first_stands: bool = False, **options: Unpack[SendOptions]
    ) -> AsyncIterator[SendContext]:
        """Record a message as `send` does, and yield its `SendContext`.

        If `key` exists with other content, raise `KeyReused`, or with `first_stands` open the existing message.
        """
        draft = self._engine.draft_builder.build_draft(to, text, options)
        async with self._open_send_context(draft, first_stands=first_stands) as context:
            yield context

    @asynccontextmanager
    async def _open_send_context(self, draft: Draft, *, first_stands: bool) -> AsyncIterator[SendContext]:
        replayer = self._engine.running
        with replayer.reserve(draft.id):
            try:
                changeset = draft.create_changeset(self._engine.runtime.now(), replayer.worker_id)
                state = await record_intent(self._engine.store, draft, changeset)
            except KeyReused:
                if not first_stands:
                    raise
                state = await self.state.get(draft.id)
        async with _release_on_exit(create_instance(SendContext, self, self._engine, state)) as context:
            yield context

    @asynccontextmanager
    async def live(
        self, to: str, *, mode: LiveMode | None = None, **options: Unpack[LiveOptions]
    ) -> AsyncIterator[LiveMessage]:
        """Yield a `LiveMessage` for `to`, previewed in `mode` as it is written. Leaving the block finishes it."""
        checked = check_options("live", options, LiveOptions)
        factory = DraftFactory(self._engine, partial(self._engine.draft_builder.build_draft, to), checked)
        async with await open_live_message(factory, mode) as live:
            yield live

    # Receiving

    async def receive(self, channel: str, event: Json | Incoming) -> list[Inbound]:
        """Record `event`, a trusted platform payload for `channel`, and return the inbound messages that it contains.

        Its signature is not verified. Raises `InvalidMessage` if the channel cannot receive.
        """
        return await self._engine.running.ingest(channel, event)

    @asynccontextmanager
    async def receive_context(self, channel: str, event: Json | Incoming) -> AsyncIterator[ReceiveContext]:
        """Yield a `ReceiveContext` for `event` on `channel`. Raises `InvalidMessage` unless it is exactly one event."""
        dispatch = await self._engine.running.open_dispatch(channel, event)
        async with _release_on_exit(create_instance(ReceiveContext, self._engine, self._handlers, dispatch)) as context:
            yield context

    @property
    def webhook_port(self) -> int | None:
        """The port of the webhook server, or None if it is not running. Useful after configuring port 0."""
        return None if self._engine.replayer is None else self._engine.replayer.webhook_port


def get_engine(messages: Messages) -> Engine:
    """For the command line and the web server. Not public API."""
    return messages._engine


@asynccontextmanager
async def _release_on_exit[Context: (SendContext, ReceiveContext)](context: Context) -> AsyncIterator[Context]:
    try:
        yield context
    except BaseException as error:
        await context.release(error)
        raise
    await context.release()
