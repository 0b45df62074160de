"""The methods of `Messages` that change its channels."""

from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from ..adapters import Adapter
from ..domain.errors import InvalidConfig
from ..replay.hooks import BEFORE_SEND_ADDRESS, IN_POST_SEND_HOOK
from .config_reloader import ConfigReloader
from .engine import Engine
from .inbound.invocation import current_invocation


class ChannelMethods:
    _engine: Engine
    _reloader: ConfigReloader | None

    @property
    def channels(self) -> Mapping[str, Adapter]:
        """The current adapters by channel name, as a read-only snapshot."""
        return frozendict(self._engine.adapters)

    @property
    def unavailable_channels(self) -> Mapping[str, str]:
        """For each channel of the configuration file whose adapter could not be created, the reason."""
        return frozendict(self._engine.channels.errors)

    async def add_channel(self, name: str, adapter: Adapter, *, replace: bool = False) -> None:
        """Add the channel `name`, and start it if the engine is running. Does not wait for its platform.

        With `replace`, an existing channel is first stopped as by `remove_channel`, but accepts messages throughout.
        Raises `InvalidConfig` if an argument is invalid, `name` exists without `replace`, or the webhook server that
        the channel needs cannot listen.
        """
        await self._engine.channels.add(name, adapter, replace=replace, waits=not _may_block_channel(name))

    async def remove_channel(self, name: str) -> None:
        """Stop the channel `name` as a shutdown does, and remove it. Its queued messages remain in the ledger.

        In a hook or in one of the channel's handlers, which the removal waits for, it returns at once. Raises
        `InvalidInput` if there is no such channel.
        """
        await self._engine.channels.remove(name, waits=not _may_block_channel(name))

    async def reload_config(self) -> None:
        """Read the file of `from_config` again, and add, replace and remove the channels that have changed in it.

        Raises `InvalidConfig`, and changes nothing, if the file is invalid or this object was not created from one.
        """
        if self._reloader is None:
            raise InvalidConfig("reload_config requires an object that Messages.from_config created")
        await self._reloader.reload(self)


def get_reload_function(messages: ChannelMethods) -> Callable[[], Awaitable[None]] | None:
    """Return None unless `messages` has a configuration file."""
    return None if messages._reloader is None else messages.reload_config


def get_config_path(messages: ChannelMethods) -> Path | None:
    return None if messages._reloader is None else messages._reloader.path


def _may_block_channel(name: str) -> bool:
    """Return whether the current task may be work that the channel `name` finishes before it stops."""
    if IN_POST_SEND_HOOK.get() or BEFORE_SEND_ADDRESS.get() is not None:
        return True
    return (invocation := current_invocation.get()) is not None and invocation.inbound.channel == name
