"""The command line.

A command is a plain or async function listed in `app.COMMANDS`. Modules that declare commands import the engine
and Rich lazily, so that `--help` loads neither.
"""

from collections.abc import Sequence

from .deferred_sighup import deferred_sighup
lazy from .app import run_command_line


def main(arguments: Sequence[str] | None = None) -> None:
    """Without `arguments`, this is the process's entry point. It defers SIGHUP before it imports any dependency."""
    if arguments is None:
        deferred_sighup.install()
    run_command_line(arguments)
