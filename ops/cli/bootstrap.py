"""Loads the configuration, builds the `Messages` object of a command, and identifies the operator."""

import atexit
import gc
import os
import pwd
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

lazy from msgspec.structs import replace
lazy from sqlalchemy import URL

from ...domain.errors import InvalidConfig
from .options import ConfigSource
lazy from ...messages import Messages
lazy from ...messages.admin.state import State
lazy from ...messages.config import DEFAULT_DATABASE, DEFAULT_PATH, Config, load_config

_SQLITE_HEADER = b"SQLite format 3\0"
_MAX_LISTED_FILES = 10


def read_config(source: ConfigSource) -> Config:
    """Fall back to the default database, for an application that is configured in code and has no file."""
    if source.database is not None:
        return Config(database=_parse_database(source.database))
    if source.path is not None or DEFAULT_PATH.exists():
        return require_config(source.path)
    if Path(default_file := DEFAULT_DATABASE.removeprefix("sqlite:///")).exists():
        return Config()
    names = sorted(path.name for path in Path().iterdir() if _is_sqlite_file(path))[:_MAX_LISTED_FILES]
    raise InvalidConfig(
        f"there is no {DEFAULT_PATH} or {default_file} in this directory: pass --database FILE_OR_URL, or --config"
        + (f". SQLite files here: {', '.join(names)}" if names else "")
    )


def _parse_database(file_or_url: str) -> str:
    if not file_or_url:
        raise InvalidConfig("--database must be a file or a URL, got ''")
    return file_or_url if "://" in file_or_url else URL.create("sqlite", database=file_or_url).render_as_string()


def _is_sqlite_file(path: Path) -> bool:
    """Read only the header, because a connection could change another program's database."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
    return False


def require_config(path: Path | None, *, accepts_application: bool = False) -> Config:
    return load_config(require_config_path(path, accepts_application=accepts_application))


def require_config_path(path: Path | None, *, accepts_application: bool = False) -> Path:
    if path is None and not DEFAULT_PATH.exists():
        alternative = "--config, or your Messages object as MODULE:NAME" if accepts_application else "--config"
        raise InvalidConfig(f"there is no {DEFAULT_PATH} in this directory: create one, or pass {alternative}")
    return path or DEFAULT_PATH


async def open_state(config: Config) -> State:
    """Open an existing ledger, so that a mistyped URL is an error. Needs no channel secrets."""
    _skip_final_collection()
    state = Messages(config.database).state
    await state.require_ledger()
    return state


def create_messages(config: Config, addresses: Iterable[str]) -> Messages:
    """Open only the channels of `addresses`, so that the other channels' secrets need not be set."""
    _skip_final_collection()
    names: set[str] = set()
    for address in addresses:
        names.add(name := address.partition(":")[0])
        # An unknown name opens every channel, so that the error can suggest the correct one.
        if name not in config.channels or len(names) == len(config.channels):
            break
    else:
        config = replace(config, channels={name: config.channels[name] for name in sorted(names)})
    # A command that only sends is short-lived, so it leaves the webhook port and pruning to a worker.
    adapters = config.create_adapters()
    return Messages(config.database, adapters, durability=config.durability, lease=config.lease, webhooks=None)


def _skip_final_collection() -> None:
    """Collecting the imported modules at exit takes a fifth of a short command's time.

    Not for a command that loads an application, whose finalizers may have to flush files.
    """
    atexit.register(gc.freeze)


def get_actor_name() -> str:
    """Return the actor for the event of an operator command."""
    return f"{_get_account_name()} (command line)"


def get_os_actor() -> str:
    """Return the name for a `by:` tag. An API token's name cannot contain a colon, so the two never collide."""
    return f"os:{_get_account_name()}"


def _get_account_name() -> str:
    """Use only the uid, because any caller can set `USER` or `SUDO_USER`."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"
