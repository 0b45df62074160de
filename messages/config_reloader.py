"""Creates the channels of a configuration file, and applies the file's later changes to them."""

import asyncio
from collections.abc import Container
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from ..adapters import Adapter
from ..domain.errors import InvalidConfig
from ..replay.redacted_logging import log
from .config import Config, create_adapter, load_config
lazy from .channel_methods import ChannelMethods

requires_every_channel = ContextVar("requires_every_channel", default=False)
"""Makes one unusable channel an error. The sandbox sets it, to find the variables that need a placeholder."""


class _Changes(NamedTuple):
    adapters: dict[str, Adapter]
    """Of the new and the changed channels."""
    settings: dict[str, dict[str, Any]]
    """The resolved settings of `adapters`."""
    errors: dict[str, InvalidConfig]


class ConfigReloader:
    def __init__(self, path: str | Path) -> None:
        """Load the file. Raises `InvalidConfig` if it is invalid."""
        self.config = load_config(path)
        """As it was at the start."""
        self.path = Path(path).absolute()
        self._settings: dict[str, dict[str, Any]] = {}
        """Of each channel that was created from the file. They contain secrets, and are kept only in memory."""
        self._lock = asyncio.Lock()

    def create_adapters(self) -> tuple[dict[str, Adapter], dict[str, str]]:
        """Return the usable channels' adapters and the others' errors. Raises the first error if none is usable."""
        adapters, self._settings, errors = self._find_changes(self.config, ())
        if errors and (not adapters or requires_every_channel.get()):
            raise next(iter(errors.values()))
        for name, error in errors.items():
            _log_unavailable(name, error)
        return adapters, {name: str(error) for name, error in errors.items()}

    async def reload(self, messages: ChannelMethods) -> None:
        async with self._lock:
            engine, existing = messages._engine, messages.channels
            # In a thread, since creating many adapters would delay the other channels.
            config = await asyncio.to_thread(load_config, self.path)
            adapters, settings, errors = await asyncio.to_thread(self._find_changes, config, existing)
            removed = [name for name in (*self._settings, *engine.channels.errors) if name not in config.channels]

            async def add_channel(name: str) -> None:
                try:
                    await messages.add_channel(name, adapters[name], replace=True)
                except InvalidConfig as error:
                    errors[name] = error
                else:
                    self._settings[name] = settings[name]

            async def remove_channel(name: str) -> None:
                self._settings.pop(name, None)
                engine.channels.errors.pop(name, None)
                if engine.channels.will_exist(name):
                    await messages.remove_channel(name)

            await asyncio.gather(*map(add_channel, adapters), *map(remove_channel, removed))
            for name, error in errors.items():
                if name in engine.adapters:
                    log.error("%s: keeps its previous settings: %s", name, error)
                else:
                    engine.channels.errors[name] = str(error)
                    _log_unavailable(name, error)
            for key in Config.__struct_fields__:
                if key not in ("channels", "tokens") and getattr(config, key) != getattr(self.config, key):
                    log.warning("%s: the change of %s takes effect at the next start", self.path, key)
            applied = adapters.keys() - errors.keys()
            counts = len(applied - existing.keys()), len(applied & existing.keys()), len(removed), len(errors)
            log.info("reloaded %s: channels added %d, replaced %d, removed %d, failed %d", self.path, *counts)

    def _find_changes(self, config: Config, existing_names: Container[str]) -> _Changes:
        changes = _Changes({}, {}, {})
        for name in config.channels:
            try:
                settings = config.resolve_settings(name)
                if name not in existing_names or settings != self._settings.get(name):
                    changes.adapters[name] = create_adapter(name, settings)
                    changes.settings[name] = settings
            except InvalidConfig as error:
                changes.errors[name] = error
        return changes


async def reload_channel_settings(config: Config, path: Path) -> None:
    """Update `config.channels` in place, for a process that creates each adapter on first use."""
    channels = (await asyncio.to_thread(load_config, path)).channels
    config.channels.clear()
    config.channels.update(channels)
    log.info("reloaded %s: channels configured %d", path, len(channels))


def _log_unavailable(name: str, error: InvalidConfig) -> None:
    log.error("%s: unavailable until its configuration is corrected: %s", name, error)
