"""`rebuild`, `erase`, `prune`, `copy`, `backup` and `mark-restored`."""

import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, cast

import typer

from ...domain.errors import InvalidInput
from ...domain.formatting import format_count
from .bootstrap import get_actor_name, open_state, read_config
from .options import DEFAULT_SOURCE, ConfigSource, DryRun, parse_time
from .output import print_lines, print_stderr, show_progress
lazy from ...messages import Messages
lazy from ...messages.admin.erasure_policy import UnresolvedStatus

Yes = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")]
NoScrub = Annotated[
    bool, typer.Option("--no-scrub", help="Skip rewriting SQLite's file, which blocks writers. Old bytes stay in it.")
]


async def rebuild_projections(config: ConfigSource = DEFAULT_SOURCE) -> None:
    """Recompute every projection from the log."""
    state = await open_state(read_config(config))
    with show_progress("Rebuilding") as on_progress:
        stream_count = await state.rebuild(on_progress)
    print_lines(f"rebuilt the projections from {format_count(stream_count, 'stream')}")


async def erase_conversation(
    address: Annotated[
        str | None, typer.Argument(metavar="[ADDRESS]", help="channel:target, as `list` shows it.")
    ] = None,
    sender: Annotated[str | None, typer.Option(metavar="CHANNEL:ID", help="A person, in every conversation.")] = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    no_scrub: NoScrub = False,
    config: ConfigSource = DEFAULT_SOURCE,
) -> None:
    """Permanently remove a conversation, or one person's data."""
    if (address is None) == (sender is None):
        raise InvalidInput("pass either ADDRESS or --sender CHANNEL:ID")
    erase = partial((await open_state(read_config(config))).erase, address, sender=sender)
    if (dry_run or not yes) and not _confirm_removal(await erase(dry_run=True), "erased", dry_run):
        return
    count = await erase(by=get_actor_name(), scrub=not no_scrub)
    print_lines(f"{format_count(count, 'message')} erased")
    if not count and sender is not None:
        print_stderr(f"no message belongs to the sender {sender!r}: `sendledger export` shows the stored sender ids")
    elif not count:
        print_stderr(f"no message has the address {address!r}: `sendledger list` shows the stored addresses")


async def prune_messages(
    before: Annotated[str, typer.Option(metavar="TIME", help="ISO 8601, or an age such as 90d.")],
    include: Annotated[
        list[str] | None, typer.Option(metavar="STATUS", help="Also remove failed, unknown_after_send or dead_letter.")
    ] = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    no_scrub: NoScrub = False,
    config: ConfigSource = DEFAULT_SOURCE,
) -> None:
    """Permanently remove old finished messages."""
    state, cutoff = await open_state(read_config(config)), parse_time(before)
    statuses = cast("list[UnresolvedStatus]", include or [])  # `prune` validates them.
    if dry_run or not yes:
        count = await state.prune(cutoff, include=statuses, dry_run=True)
        if not _confirm_removal(count, "pruned", dry_run):
            _report_retained(count.kept, "would be kept")
            return
    with show_progress("Pruning") as on_progress:
        count = await state.prune(
            cutoff, include=statuses, by=get_actor_name(), scrub=not no_scrub, progress=on_progress
        )
    print_lines(f"{format_count(count, 'message')} pruned")
    _report_retained(count.kept, "kept")


async def copy_ledger(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The old database's URL, as in sqlite:///bot.db.")],
    config: ConfigSource = DEFAULT_SOURCE,
) -> None:
    """Copy another ledger into the configured database, which must be empty. The source becomes read-only."""
    with show_progress("Copying") as on_progress:
        event_count = await Messages(read_config(config).database).state.copy_from(source, on_progress)
    print_lines(f"copied {format_count(event_count, 'event')}")


async def back_up_ledger(
    destination: Annotated[Path, typer.Argument(metavar="DESTINATION", help="A new file, in SQLite's format.")],
    config: ConfigSource = DEFAULT_SOURCE,
) -> None:
    """Write a snapshot of the ledger, while workers run."""
    state = await open_state(read_config(config))
    with show_progress("Backing up") as on_progress:
        position = await state.backup(destination, on_progress)
    print_lines(f"wrote {destination}, up to position {position:,}")


async def mark_restored(config: ConfigSource = DEFAULT_SOURCE) -> None:
    """After a restore by another tool, treat waiting messages as possibly sent."""
    state = await open_state(read_config(config))
    print_lines(f"{format_count(await state.mark_restored(), 'waiting message')} will be reconciled or held")


def _report_retained(counts: Mapping[UnresolvedStatus, int], verb: str) -> None:
    for status, count in sorted(counts.items()):
        remedy = f"`--include {status}` removes those that no unfinished work needs"
        print_lines(f"{format_count(count, 'old message')} with status {status} {verb}: {remedy}")


def _confirm_removal(count: int, verb: str, dry_run: bool) -> bool:
    plan = f"{format_count(count, 'message')} would be {verb}"
    if dry_run:
        print_lines(plan)
        return False
    if not sys.stdin.isatty():
        raise InvalidInput(f"{plan}, which cannot be undone: add --yes")
    return typer.confirm(f"{plan}, which cannot be undone. Continue?", abort=True, err=True)
