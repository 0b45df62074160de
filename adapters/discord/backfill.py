"""Fetches the messages that were created while no gateway session was open."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from msgspec import Struct

from ...domain.inbound.incoming import Incoming
from ...domain.value import Json
from ..call import suppress_failures
from ..support.backfill import Backfill
from .api import PAGE_SIZE, RestApi, build_history_path
from .payloads import Channel, Snowflake, get_snowflake_time

MAX_PAGES = 5
"""The limit per channel. Older messages are skipped."""
REQUEST_INTERVAL_SECONDS = 0.05
"""The delay before a request, which leaves most of the bot's rate limit to sends."""

_GUILD_PAGE_SIZE = 200
_FORUM_TYPES = (15, 16)
"""A forum or media channel has messages only in its threads."""

log = logging.getLogger("sendledger")


class _Guild(Struct):
    id: Snowflake


class _ActiveThreads(Struct):
    threads: list[Channel]


class HistoryBackfill(Backfill):
    def __init__(self, api: RestApi, translate: Callable[[Json], Awaitable[Sequence[Incoming]]]) -> None:
        super().__init__("Discord", self._list_channel_ids, self._fetch_events)
        self._api, self._translate = api, translate
        self._guild_ids: dict[str, str] = {}
        """By channel id. A message in the history has no `guild_id`."""
        self.direct_ids: Sequence[str] = ()
        """The DM channels to read, which a bot cannot list."""

    async def _list_channel_ids(self, since: float) -> list[str]:
        channel_ids = list(self.direct_ids)
        async for guild_id in self._list_guild_ids():
            channels: list[Channel] = []
            with suppress_failures("permission", "not_found"):
                channels += await self._get(f"/guilds/{guild_id}/channels", list[Channel])
                channels += (await self._get(f"/guilds/{guild_id}/threads/active", _ActiveThreads)).threads
            for channel in channels:
                last_id = channel.last_message_id
                if channel.type not in _FORUM_TYPES and last_id and get_snowflake_time(last_id) >= since:
                    channel_ids.append(channel.id)
                    self._guild_ids[channel.id] = guild_id
        return channel_ids

    async def _list_guild_ids(self) -> AsyncIterator[str]:
        after = "0"
        while True:
            page = await self._get(f"/users/@me/guilds?limit={_GUILD_PAGE_SIZE}&after={after}", list[_Guild])
            for guild in page:
                yield guild.id
            if len(page) < _GUILD_PAGE_SIZE:
                return
            after = max((guild.id for guild in page), key=int)

    async def _fetch_events(self, channel_id: str, since: float) -> list[Incoming]:
        messages: list[Json] = []
        # A guild also lists the channels that the bot cannot view.
        with suppress_failures("permission"):
            for _ in range(MAX_PAGES):
                page = await self._get(
                    build_history_path(channel_id, messages[-1]["id"] if messages else None), list[Json]
                )
                recent = [message for message in page if get_snowflake_time(message["id"]) >= since]
                messages += recent
                if len(recent) < PAGE_SIZE:
                    break
            else:
                log.warning("Discord channel %s: backfilling only the newest %d messages", channel_id, len(messages))
        guild = {"guild_id": self._guild_ids.get(channel_id)}
        dispatches = [{"t": "MESSAGE_CREATE", "d": message | guild} for message in reversed(messages)]
        return [event for raw in dispatches for event in await self._translate(raw) if not event.own]

    async def _get[T](self, path: str, response_type: type[T]) -> T:
        await asyncio.sleep(REQUEST_INTERVAL_SECONDS)
        return await self.retry_rate_limited(lambda: self._api.get(path, response_type))
