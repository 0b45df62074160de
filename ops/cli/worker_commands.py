"""The long-running commands: `run` and `console`. Neither is async, because both may call `load_application`."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Annotated

import typer

from ...domain.errors import InvalidConfig, InvalidInput, StoreError
from . import output
from .bootstrap import get_os_actor, read_config, require_config_path
from .deferred_sighup import deferred_sighup
from .log_output import LogFormat, log, log_to_stderr
from .options import DEFAULT_SOURCE, ApplicationTarget, ConfigPath, ConfigSource
from .status import describe_unconfigured_backlog
lazy from ...messages import Messages
lazy from ...messages.admin.health import MAX_LISTED_CHANNELS
lazy from ...messages.channel_methods import get_config_path, get_reload_function
lazy from ...messages.config import DEFAULT_PATH, Config, TokenSettings, load_config
lazy from ...messages.config_reloader import reload_channel_settings
lazy from ...messages.loader import load_application
lazy from ...messages.signals import reload_on_sighup, run_until_signal
lazy from ..web.auth import Authenticator, Principal, generate_secret, parse_tokens, resolve_tokens
lazy from ..web.server import run_server


def run_worker(
    target: ApplicationTarget = None,
    until_idle: Annotated[bool, typer.Option("--until-idle", help="Stop once no due work remains.")] = False,
    health_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve /livez and /readyz on this address.")
    ] = None,
    log_format: LogFormat = "text",
    config: ConfigPath = None,
) -> None:
    """Process the queue until SIGINT or SIGTERM. SIGHUP reloads the channels."""
    with _configure_logging(log_format, target):
        if target is None:
            messages = Messages.from_config(require_config_path(config, accepts_application=True))
        else:
            messages = load_application(target)
    if not messages.channels and get_reload_function(messages) is None:
        raise InvalidConfig(f"{target} has no channels, and no configuration file from which SIGHUP could add one")
    asyncio.run(_process_queue(messages, until_idle, health_listen))


@contextmanager
def _configure_logging(log_format: LogFormat, target: str | None) -> Iterator[None]:
    """Wrap the import of the user's module, which may configure logging too. `json` also covers the import's errors."""
    if log_format == "json" or target is None:
        log_to_stderr(logging.INFO, log_format)
    yield
    log_to_stderr(logging.INFO, log_format)


@asynccontextmanager
async def _handle_sighup(reload: Callable[[], Awaitable[None]] | None) -> AsyncIterator[None]:
    async with reload_on_sighup(reload, replaceable_handler=deferred_sighup):
        deferred_sighup.deliver()
        yield


async def _process_queue(messages: Messages, until_idle: bool, health_listen: str | None) -> None:
    # Before the first query, which may have to wait for the database or upgrade it.
    async with _handle_sighup(get_reload_function(messages)), messages.serve_probes(health_listen):
        names = messages.channels
        is_listed = 0 < len(names) <= MAX_LISTED_CHANNELS
        log.info("starting, for %s", ", ".join(names) if is_listed else f"{len(names):,} channels")
        with suppress(StoreError):  # The engine's start decides whether the database is required.
            if warning := await describe_unconfigured_backlog(messages.state, names):
                log.warning("%s", warning)
        await messages.run(until_idle=until_idle)
    log.info("stopped; the ledger has %s", output.format_counts(await messages.state.counts()) or "no messages")


def serve_console(
    target: ApplicationTarget = None,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="The address to listen on.")] = "127.0.0.1:8420",
    work: Annotated[bool, typer.Option("--work", help="Also send queued messages, as `run` does.")] = False,
    allow_host: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Allow this Host. Repeatable.")] = None,
    log_format: LogFormat = "text",
    config: ConfigSource = DEFAULT_SOURCE,
) -> None:
    """Serve the web console, the HTTP API and metrics."""
    with _configure_logging(log_format, target):
        if target is not None and not work:
            raise InvalidInput(f"{target!r} needs --work, as in `sendledger console --work {target}`")
        if work and config.database is not None:
            raise InvalidInput("--work takes its database from MODULE:NAME or a configuration file, not --database")
        fixed_tokens = parse_tokens(os.environ)
        source, reload_channels = _load_console_source(target, config, work=work)
    path = config.path or (get_config_path(source) if isinstance(source, Messages) else None)
    if path is None and target is None and config.database is None and DEFAULT_PATH.exists():
        path = DEFAULT_PATH

    def read_token_settings() -> dict[str, TokenSettings]:
        return {} if path is None else load_config(path).tokens

    token_settings, token_lines = read_token_settings(), []
    if not (fixed_tokens or token_settings):
        fixed_tokens = {(generated_token := generate_secret()): Principal(get_os_actor(), can_write=True)}
        token_lines = [f"Token:   {generated_token}"]
    authenticator = Authenticator(resolve_tokens(token_settings, fixed_tokens))

    async def reload() -> None:
        # Tokens come first, so that a revocation does not wait for a channel to stop.
        tokens = await asyncio.to_thread(lambda: resolve_tokens(read_token_settings(), fixed_tokens))
        authenticator.replace_tokens(tokens)
        if reload_channels is not None:
            await reload_channels()

    @asynccontextmanager
    async def start_server() -> AsyncIterator[None]:
        async with run_server(source, authenticator, listen, hosts=allow_host or ()) as url:
            output.print_lines(f"Console: {url}", *token_lines)
            yield

    async def serve() -> None:
        async with _handle_sighup(reload if path or reload_channels else None):
            await run_until_signal(start_server(), asyncio.Event().wait)

    asyncio.run(serve())


def _load_console_source(
    target: str | None, source: ConfigSource, *, work: bool
) -> tuple[Config | Messages, Callable[[], Awaitable[None]] | None]:
    """Return what the console serves, and the function that reloads its channels, if they come from a file."""
    if target is not None:
        messages = load_application(target)
        return messages, get_reload_function(messages)
    if work:
        messages = Messages.from_config(require_config_path(source.path, accepts_application=True))
        return messages, messages.reload_config
    config = read_config(source)
    if source.database is not None:
        return config, None
    return config, partial(reload_channel_settings, config, source.path or DEFAULT_PATH)
