"""The server's access to the ledger: paged searches and sends."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple, cast

from aiohttp import web
from msgspec.structs import replace

from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.outbound.result import SendResult
from ...domain.outbound.state import Outbound
from ...domain.public_positions import PositionMap
from ...domain.receipt import Action
from ...domain.search_filters import Filters
from ...domain.target import split_address
from ...messages import Messages
from ...messages.admin.console import ConsoleState
from ...messages.admin.health import ChannelHealth
from ...messages.admin.message_events import read_event_page, read_positions
from ...messages.admin.queries import Queries, Summary
from ...messages.admin.submission import Submitter
from ...messages.client import get_engine
from ...messages.config import Config
from ...messages.construction import create_instance
from ...messages.options import SendOptions
from ...messages.probes import Probes
from ...messages.revisions import build_revision_draft
from ...messages.validation import check_choice
from .event_feed import Channels, EventFeed


class Page(NamedTuple):
    summaries: list[Summary]
    next: int | None
    """The position to continue from. None on the last page."""


class ConsoleService:
    def __init__(self, messages: Messages, config: Config | None) -> None:
        """`messages` is the running worker. If this process does not send, it has no channels and `config` has them."""
        self.state = create_instance(ConsoleState, get_engine(messages))
        self.event_feed = EventFeed(partial(read_event_page, get_engine(messages)))
        self.probes = Probes(get_engine(messages))
        self._messages = messages
        self._config = config
        self._channel_clients: dict[str, tuple[object, Messages]] = {}
        """Each with the settings object that it was built from, which a reload replaces."""

    @property
    def channel_names(self) -> list[str]:
        return list((self._config or self._messages).channels)

    def check_available(self, channel: str) -> None:
        """Raise `InvalidConfig` if the worker could not create the adapter of `channel`."""
        if (error := get_engine(self._messages).channels.errors.get(channel)) is not None:
            raise InvalidConfig(f"the channel {channel!r} is unavailable: {error}")

    def create_queries(self, channels: Channels) -> Queries:
        return create_instance(Queries, get_engine(self._messages), channels)

    async def read_positions(self) -> PositionMap:
        return await read_positions(get_engine(self._messages))

    async def list_channel_health(self) -> list[ChannelHealth]:
        return list((await self.state.get_health(self.channel_names)).values())

    async def read_page(
        self, filters: Mapping[str, object], limit: int, cursor: int | None = None, *, newest_first: bool = True
    ) -> Page:
        return await read_page(self.state, filters, limit, cursor, newest_first)

    async def send(self, to: str, text: str, options: SendOptions, *, actor: str, timeout: float) -> SendResult:
        """Record a message that is tagged with `actor`, and wait up to `timeout` seconds for its result."""
        draft = self._get_channel_client(to).draft(to, text, **options).with_actor(actor)
        return await Submitter(self._messages).enqueue_and_wait(draft, timeout)

    async def revise(
        self, action: Action, original: Outbound, text: str, options: SendOptions, *, actor: str, timeout: float
    ) -> SendResult:
        """Record an edit or a delete of `original`, as `send` records a message."""
        builder = get_engine(self._get_channel_client(original.intent.address)).draft_builder
        draft = await build_revision_draft(builder, self.state, action, original.id, text, options)
        return await Submitter(self._messages).enqueue_and_wait(draft.with_actor(actor), timeout)

    def _get_channel_client(self, address: str) -> Messages:
        """Validation needs the channel's adapter. It is built on first use, so only a send needs its secrets."""
        if (config := self._config) is None:
            return self._messages
        channel, _ = split_address(address)
        check_choice("channel", channel, config.channels, InvalidMessage)
        settings = config.channels[channel]
        if (entry := self._channel_clients.get(channel)) is None or entry[0] is not settings:
            adapters = replace(config, channels={channel: settings}).create_adapters()
            entry = self._channel_clients[channel] = settings, Messages(config.database, adapters)
        return entry[1]


SERVICE = web.AppKey("service", ConsoleService)


async def read_page(
    queries: Queries, filters: Mapping[str, object], limit: int, cursor: int | None, newest_first: bool
) -> Page:
    before, after = (cursor, None) if newest_first else (None, cursor)
    matches = await queries.list(
        before=before, after=after, newest_first=newest_first, limit=limit + 1, **cast(Filters, filters)
    )
    return Page(matches[:limit], matches[limit - 1].position if len(matches) > limit else None)


@asynccontextmanager
async def open_console_service(source: Config | Messages) -> AsyncIterator[ConsoleService]:
    if isinstance(source, Messages):
        async with source:
            yield ConsoleService(source, None)
        return
    messages = Messages(source.database)
    if not source.channels:
        # This console can only read. One that accepts sends may start before the first worker.
        await messages.state.require_ledger()
    async with get_engine(messages).keep_store_open():
        yield ConsoleService(messages, source)
