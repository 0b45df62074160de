"""`verify` and `checkpoint`."""

from pathlib import Path
from typing import Annotated

import typer

from ...domain.errors import InvalidInput
from ...domain.formatting import format_count
from .bootstrap import open_state, read_config
from .options import DEFAULT_SOURCE, EXIT_FAILED, AsJson, ConfigSource
from .output import print_json, print_lines, print_stderr, show_progress

CheckpointFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", exists=True, dir_okay=False, help="Also check these checkpoints, one on each line."),
]


async def print_checkpoint(config: ConfigSource = DEFAULT_SOURCE) -> None:
    """Print a digest of the whole history, to keep elsewhere."""
    print_lines(await (await open_state(read_config(config))).checkpoint())


async def verify_ledger(
    checkpoint: CheckpointFile = None, as_json: AsJson = False, config: ConfigSource = DEFAULT_SOURCE
) -> None:
    """Check that the history is unchanged, and that the projections match it."""
    checkpoints = [] if checkpoint is None else checkpoint.read_text("utf-8-sig", "replace").split()
    if checkpoint is not None and not checkpoints:
        raise InvalidInput(f"{checkpoint} contains no checkpoint")
    state = await open_state(read_config(config))
    with show_progress("Verifying") as on_progress:
        result = await state.verify(on_progress, checkpoints=checkpoints)
    if as_json:
        print_json(problem._asdict() for problem in result.problems)
    else:
        print_lines(*(f"{problem.id or 'the ledger'}: {problem.detail}" for problem in result.problems))
        totals = f"{format_count(result.streams, 'stream')} and {format_count(result.events, 'event')}"
        summary = format_count(len(result.problems), "problem") if result.problems else "no problems"
        print_lines(f"{summary} in {totals}")
    if result.removed_count:
        print_stderr(f"{format_count(result.removed_count, 'message')} erased or pruned after the latest checkpoint")
    if result.problems:
        if all(problem.kind == "projection" for problem in result.problems):
            print_stderr("the log is intact, so `sendledger rebuild` repairs this")
        raise typer.Exit(EXIT_FAILED)
