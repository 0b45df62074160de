"""Reads `sendledger.toml`."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

import msgspec
from sqlalchemy import make_url

from ..adapters import Adapter
from ..adapters.registry import load_adapter
from ..domain.durations import parse_retention
from ..domain.errors import InvalidConfig
from ..domain.options import ChannelOptions, Duration
from ..domain.settings import parse_setting, parse_settings, reject_unknown_settings
from ..domain.value import Value
from .channel_registry import check_channel_name
from .validation import Durability

DEFAULT_PATH = Path("sendledger.toml")
DEFAULT_DATABASE = "sqlite:///sendledger.db"
LEASE_SECONDS = 15.0
WEBHOOK_ADDRESS = "127.0.0.1:8080"

_VARIABLE = re.compile(r"\$\{(?:file:(?P<path>[^}]*)|(?P<name>\w+)(?P<modifier>:?[-?=+][^}]*)?)\}")
_RELATIVE_SQLITE = re.compile(r"sqlite[\w+]*:///(?![/~:?]|$)")


class TokenSettings(Value, frozen=True):
    """A token of the HTTP API and the console."""

    token: str
    """Its variables are not expanded yet."""
    channels: Annotated[frozenset[str], msgspec.Meta(min_length=1)] | None = None
    read_only: bool = False

    def read_secret(self) -> str:
        return str(_expand_variables(self.token))


class Config(Value, frozen=True):
    database: str = DEFAULT_DATABASE
    durability: Durability = "required"
    lease: Duration = LEASE_SECONDS
    webhooks: str = WEBHOOK_ADDRESS
    health_listen: str | None = None
    retention: Any = None
    """Checked by `parse_retention`, whose error explains the format."""
    channels: dict[str, dict[str, Any]] = msgspec.field(default_factory=dict)
    """Variables are not expanded yet, so that reading the ledger needs none of the secrets."""
    tokens: dict[str, TokenSettings] = msgspec.field(default_factory=dict)

    def create_adapters(self) -> dict[str, Adapter]:
        return {name: create_adapter(name, self.resolve_settings(name)) for name in self.channels}

    def resolve_settings(self, channel: str) -> dict[str, Any]:
        """Return the settings of `channel`, with the current values of its variables and files."""
        with _prefix_errors(f"channels.{channel}"):
            return {name: _expand_variables(value) for name, value in self.channels[channel].items()}


def load_config(path: str | Path = DEFAULT_PATH) -> Config:
    """A relative SQLite path is resolved against `path`, so the working directory does not change the database."""
    path = Path(path)
    with _prefix_errors(str(path)):
        try:
            document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise InvalidConfig(f"cannot be read: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise InvalidConfig(f"is not valid TOML: {error}") from None
        tokens = _parse_tokens(document.pop("tokens", {}))
        expanded = {key: value if key == "channels" else _expand_variables(value) for key, value in document.items()}
        config = msgspec.structs.replace(parse_settings(expanded, Config), tokens=tokens)
        parse_retention(config.retention)
        for name, settings in config.channels.items():
            check_channel_name(name)
            with _prefix_errors(f"channels.{name}"):
                _inspect_adapter(settings)
    if not _RELATIVE_SQLITE.match(config.database):
        return config
    url = make_url(config.database)
    absolute_url = url.set(database=str(path.resolve().parent / (url.database or "")))
    return msgspec.structs.replace(config, database=absolute_url.render_as_string(hide_password=False))


def create_adapter(channel: str, settings: dict[str, Any]) -> Adapter:
    """`settings` are those that `Config.resolve_settings` returns."""
    with _prefix_errors(f"channels.{channel}"):
        return _create_adapter(settings)


def parse_listen_address(address: str) -> tuple[str, int]:
    host, _, port = str(address).rpartition(":")
    if not (host and port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) < 1 << 16):
        raise InvalidConfig(f"{address!r} is not an address to listen on: write host:port, as in {WEBHOOK_ADDRESS}")
    return host.strip("[]"), int(port)


@contextmanager
def _prefix_errors(location: str) -> Iterator[None]:
    try:
        yield
    except InvalidConfig as error:
        raise InvalidConfig(f"{location}: {error}") from None


def _parse_tokens(tables: object) -> dict[str, TokenSettings]:
    if not (isinstance(tables, dict) and all(isinstance(table, dict) for table in tables.values())):
        raise InvalidConfig("tokens must have one table for each token, as in [tokens.NAME]")
    tokens = {}
    for name, table in tables.items():
        with _prefix_errors(f"tokens.{name}"):
            tokens[name] = parse_settings(table, TokenSettings)
    return tokens


@cache
def _load_adapter_type(type_name: str) -> tuple[type[Adapter], dict[str, Parameter]]:
    """Cached, because a lookup reads the metadata of every installed package."""
    adapter = load_adapter(type_name)
    parameters = list(signature(adapter.__init__, eval_str=True).parameters.values())[1:]
    named_kinds = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    return adapter, {parameter.name: parameter for parameter in parameters if parameter.kind in named_kinds}


def _inspect_adapter(settings: Mapping[str, Any]) -> tuple[type[Adapter], dict[str, Parameter]]:
    """Check the names in `settings`, and return the adapter class with its constructor's named parameters."""
    if not isinstance(settings.get("type"), str):
        raise InvalidConfig('the setting "type" is missing: `sendledger channels` lists the types')
    adapter, by_name = _load_adapter_type(settings["type"])
    reject_unknown_settings(settings, ["type", *by_name, *adapter.extra_settings, *ChannelOptions.__struct_fields__])
    for name, parameter in by_name.items():
        if parameter.default is parameter.empty and name not in settings:
            raise InvalidConfig(f"the setting {name!r} is missing")
    return adapter, by_name


def _create_adapter(settings: dict[str, Any]) -> Adapter:
    adapter, by_name = _inspect_adapter(settings)
    arguments = {name: value for name, value in settings.items() if name != "type"}
    for name in arguments.keys() & by_name.keys():
        if by_name[name].annotation is not Parameter.empty:
            arguments[name] = parse_setting(name, arguments[name], by_name[name].annotation)
    return adapter(**arguments)


def _expand_variables(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _expand_variables(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand_variables(item) for item in value]
    return _VARIABLE.sub(_read_variable, value) if isinstance(value, str) else value


def _read_variable(match: re.Match[str]) -> str:
    if match["path"] is not None:
        return _read_secret_file(match["path"])
    if match["modifier"] is not None:
        raise InvalidConfig(f"${{{match['name']}}} takes no default or other shell syntax")
    try:
        return os.environ[match["name"]]
    except KeyError:
        raise InvalidConfig(f"the environment variable {match['name']} is not set") from None


def _read_secret_file(path: str) -> str:
    if not Path(path).is_absolute():
        raise InvalidConfig(f"the path in ${{file:PATH}} must be absolute, got {path!r}")
    try:
        return Path(path).read_text(encoding="utf-8-sig").rstrip("\n")
    except OSError as error:
        raise InvalidConfig(f"the file {path!r} cannot be read: {error.strerror}") from None
    except ValueError:
        raise InvalidConfig(f"the file {path!r} cannot be read as UTF-8 text") from None
