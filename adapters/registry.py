"""Finds built-in and third-party adapters through the `sendledger.adapters` entry-point group."""

from importlib.metadata import entry_points

from ..domain.errors import InvalidConfig
from ..domain.settings import format_suggestion
from .base import Adapter

GROUP = "sendledger.adapters"


def list_adapter_types() -> list[str]:
    return sorted(entry_points(group=GROUP).names)


def load_adapter(type_name: str) -> type[Adapter]:
    """Import and return the adapter class registered as `type_name`. Raise `InvalidConfig` if there is none."""
    entries = entry_points(group=GROUP)
    if type_name not in entries.names:
        raise InvalidConfig(f"unknown channel type {type_name!r}: {format_suggestion(type_name, entries.names)}")
    adapter: type[Adapter] = entries[type_name].load()
    return adapter
