"""The parameters and exit statuses that commands share."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from ...domain.durations import parse_duration
from ...domain.errors import InvalidInput
from ...domain.search_filters import FILTERS, TIME_FILTERS

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2

TIME_FORMAT = "ISO 8601 (UTC by default), or an age such as 90m, 12h or 30d"


def _inherit_config_path(context: typer.Context, path: Path | None) -> Path | None:
    """`--config` may also come before the command name."""
    root_path = context.find_root().params.get("config")
    return path or (Path(root_path) if root_path else None)


ConfigPath = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        callback=_inherit_config_path,
        help="Configuration file.  [default: sendledger.toml]",
    ),
]
_Database = Annotated[
    str | None,
    typer.Option(
        "--database", metavar="FILE_OR_URL", help="The ledger to open, instead of reading a configuration file."
    ),
]
ApplicationTarget = Annotated[
    str | None, typer.Argument(metavar="[MODULE:NAME]", help="Your Messages object, instead of the configuration.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object per line.")]
IdOrKey = Annotated[str, typer.Argument(metavar="ID_OR_KEY", help="A message's id or key.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print what would be done, and change nothing.")]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="The encoding of --file.  [default: UTF-8]")]
NoWait = Annotated[bool, typer.Option("--no-wait", help="Only record, for a worker to send.")]
Plain = Annotated[bool, typer.Option("--plain", help="The text is literal, not Markdown.")]
Attach = Annotated[list[str] | None, typer.Option(metavar="PATH_OR_URL", help="Attach a file. Repeatable.")]
Tags = Annotated[list[str] | None, typer.Option(metavar="T", help="A tag to search by. Repeatable.")]
Limit = Annotated[int | None, typer.Option(metavar="N", min=1, help="Stop after N results.")]


class ConfigSource(NamedTuple):
    """The values of `--config` and `--database`, for a command that needs a ledger but no channel."""

    path: Path | None = None
    database: str | None = None


DEFAULT_SOURCE = ConfigSource()


def parse_time(text: str) -> float:
    if (age := parse_duration(text)) is not None:
        return time.time() - age
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidInput(f"{text!r} is not a time: expected {TIME_FORMAT}") from None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


def add_filter_options(command: Callable[..., object]) -> Callable[..., object]:
    """Replace the first parameter of `command`, a `Filters`, with one option per filter. Typer has no option groups."""

    @wraps(command)
    def call_with_filters(**arguments: Any) -> object:
        filters = {name: value for name in FILTERS if (value := arguments.pop(name)) is not None}
        times = {name: parse_time(filters[name]) for name in TIME_FILTERS if name in filters}
        return command(filters | times, **arguments)

    parameters = list(signature(command).parameters.values())[1:]
    for name, spec in FILTERS.items():
        help_text = f"Only {spec.description}{f': {TIME_FORMAT}' if name in TIME_FILTERS else ''}."
        annotation = Annotated[str | None, typer.Option(metavar=spec.metavar, help=help_text)]
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    return _set_parameters(call_with_filters, parameters)


def add_source_options(command: Callable[..., object]) -> Callable[..., object]:
    """Replace the parameter `config` of `command`, if it is a `ConfigSource`, with `--config` and `--database`."""
    parameters = dict(signature(command).parameters)
    if "config" not in parameters or parameters.pop("config").annotation is not ConfigSource:
        return command

    @wraps(command)
    def call_with_source(config: Path | None, database: str | None, **arguments: Any) -> object:
        if config is not None and database is not None:
            raise InvalidInput("pass either --config or --database, not both")
        return command(config=ConfigSource(config, database), **arguments)

    for name, annotation in (("config", ConfigPath), ("database", _Database)):
        parameters[name] = Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
    return _set_parameters(call_with_source, list(parameters.values()))


def _set_parameters(command: Callable[..., object], parameters: list[Parameter]) -> Callable[..., object]:
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
