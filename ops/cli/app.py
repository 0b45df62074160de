"""Registers the commands, and reports a `SendledgerError` as one line and an exit status."""

import asyncio
import inspect
import io
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Annotated
lazy from importlib.metadata import version

import typer

from ...domain.errors import IllegalMove, InvalidInput, SendledgerError
from . import (
    broadcast,
    channels,
    chat,
    check,
    demo,
    maintenance_commands,
    operator_commands,
    output,
    query_commands,
    replay,
    send,
    simulate,
    stats,
    status,
    verify,
    worker_commands,
)
from .deferred_sighup import deferred_sighup
from .log_output import report_fatal_error
from .options import EXIT_BAD_INPUT, EXIT_FAILED, ConfigPath, add_source_options

COMMANDS: dict[str, Callable[..., object]] = {
    "demo": demo.run_demo,
    "chat": chat.run_chat,
    "send": send.send_messages,
    "broadcast": broadcast.run_broadcast,
    "run": worker_commands.run_worker,
    "console": worker_commands.serve_console,
    "status": status.show_status,
    "list": query_commands.list_messages,
    "history": query_commands.show_history,
    "follow": query_commands.follow_events,
    "export": query_commands.export_messages,
    "stats": stats.print_report,
    "channels": channels.list_adapters,
    "check": check.check_channels,
    "retry": operator_commands.retry_messages,
    "cancel": operator_commands.cancel_messages,
    "resolve": operator_commands.resolve_message,
    "pause": operator_commands.pause_channel,
    "resume": operator_commands.resume_channel,
    "verify": verify.verify_ledger,
    "checkpoint": verify.print_checkpoint,
    "rebuild": maintenance_commands.rebuild_projections,
    "erase": maintenance_commands.erase_conversation,
    "prune": maintenance_commands.prune_messages,
    "copy": maintenance_commands.copy_ledger,
    "backup": maintenance_commands.back_up_ledger,
    "mark-restored": maintenance_commands.mark_restored,
    "replay": replay.replay_conversations,
    "simulate": simulate.run_simulation,
}
_RELOADING_COMMANDS = ("run", "console")
"""They deliver a deferred SIGHUP themselves, once they can reload."""


def run_command_line(arguments: Sequence[str] | None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Typer's own tracebacks can show local variables, and so credentials.
    app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback()(_accept_global_options)
    for name, command in COMMANDS.items():
        app.command(name)(_wrap_command(name, add_source_options(command)))
    app(arguments, prog_name="sendledger")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        output.print_lines(f"sendledger {version('sendledger')}")
        raise typer.Exit


def _accept_global_options(
    config: ConfigPath = None,
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Chat messages that survive crashes."""


def _wrap_command(name: str, command: Callable[..., object]) -> Callable[..., None]:
    @wraps(command)
    def run_command(**arguments: object) -> None:
        if name not in _RELOADING_COMMANDS:
            deferred_sighup.deliver()
        try:
            if inspect.iscoroutine(result := command(**arguments)):
                asyncio.run(result)
        except SendledgerError as error:
            report_fatal_error(error)
            raise typer.Exit(EXIT_BAD_INPUT if isinstance(error, InvalidInput | IllegalMove) else EXIT_FAILED) from None

    return run_command
