"""Caches a guild's roles and channel names. A resumed session has no GUILD_CREATE, so they are fetched on demand."""

import re
from contextlib import suppress
from time import monotonic

import msgspec
from msgspec import Struct

from ...domain.value import Json
from ..call import PlatformError, suppress_failures
from ..receiver import find_id
from ..support.bounded_cache import put_bounded
from .api import RestApi
from .payloads import Channel, Role, is_snowflake

TTL_SECONDS = 300.0

_ROLE_TOKEN, _CHANNEL_TOKEN = re.compile(rb"<@&\d"), re.compile(rb"<#\d")


class Guild(Struct):
    role_names: dict[str, str] = {}
    channel_names: dict[str, str] = {}
    bot_role_ids: dict[str, str] = {}
    """The id of each bot's managed role, by the bot's user id."""
    roles_expire_at: float = float("-inf")
    channels_expire_at: float = float("-inf")


class GuildCache:
    def __init__(self, api: RestApi) -> None:
        self._api = api
        self._guilds: dict[str, Guild] = {}

    def get_guild(self, guild_id: str | None) -> Guild:
        return self._guilds.get(guild_id or "") or Guild()

    async def refresh_for(self, raw: Json) -> None:
        """Fetch what the tokens in the dispatch `raw` refer to, unless it is cached. Raises `PlatformError`."""
        if not is_snowflake(guild_id := find_id(raw, "d.guild_id") or ""):
            return
        guild, payload, now = self.get_guild(guild_id), msgspec.json.encode(raw), monotonic()
        put_bounded(self._guilds, guild_id, guild)
        if now >= guild.roles_expire_at and _ROLE_TOKEN.search(payload):
            # Any other failure is raised, so that a mention of the bot's role is replayed and not missed.
            with suppress_failures("permission", "not_found"):
                roles = await self._api.get(f"/guilds/{guild_id}/roles", list[Role])
                guild.role_names = {role.id: role.name for role in roles}
                guild.bot_role_ids = {role.tags.bot_id: role.id for role in roles if role.tags.bot_id}
            guild.roles_expire_at = now + TTL_SECONDS
        if now >= guild.channels_expire_at and _CHANNEL_TOKEN.search(payload):
            with suppress(PlatformError):
                channels = await self._api.get(f"/guilds/{guild_id}/channels", list[Channel])
                guild.channel_names = {channel.id: channel.name for channel in channels if channel.name}
            guild.channels_expire_at = now + TTL_SECONDS
