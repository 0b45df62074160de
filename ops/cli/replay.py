"""`sendledger replay`."""

import logging
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from ...domain.formatting import format_count, format_timestamp
from ...domain.search_filters import Filters
from . import output
from .options import EXIT_FAILED, AsJson, add_filter_options
lazy from ...messages.loader import load_application
lazy from ...testkit.recordings.comparison import Difference
lazy from ...testkit.recordings.run import ReplayResult, iter_differences
lazy from ...testkit.sandbox.loader import load_with_placeholders

EXIT_INCOMPLETE = 3


@add_filter_options
def replay_conversations(
    filters: Filters,
    target: Annotated[str, typer.Argument(metavar="MODULE:NAME", help="Your Messages object.")],
    source: Annotated[
        str | None,
        typer.Option(metavar="FILE_OR_URL", help="A ledger or an export.  [default: the bot's own ledger]"),
    ] = None,
    crash: Annotated[bool, typer.Option("--crash", help="Also crash each turn at every boundary.")] = False,
    run_steps: Annotated[
        bool, typer.Option("--run-steps", help="Call the function of a step that has no recorded result.")
    ] = False,
    allow_skipped: Annotated[
        bool, typer.Option("--allow-skipped", help="Exit with status 0, not 3, if an event is skipped.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run recorded conversations against your present code, and print what differs. Effects outside steps do run."""
    # The bot's own output must not mix with the report, which already has each failure that matters.
    with redirect_stdout(sys.stderr):
        messages, _ = load_with_placeholders(partial(load_application, target))
    logging.getLogger("sendledger").setLevel(logging.CRITICAL)
    totals, addresses = ReplayResult(), set[str]()
    differences = iter_differences(messages, source, filters, totals, crash=crash, run_steps=run_steps)
    while True:
        with redirect_stdout(sys.stderr):
            if (difference := next(differences, None)) is None:
                break
        addresses.add(difference.address)
        if as_json:
            output.print_json([asdict(difference) | {"at": difference.at and format_timestamp(difference.at)}])
        else:
            output.print_lines(*_format_difference(difference), "")
    for line in _format_totals(totals, len(addresses)):
        (output.print_stderr if as_json else output.print_lines)(line)
    if addresses:
        raise typer.Exit(EXIT_FAILED)
    if totals.is_incomplete and not allow_skipped:
        raise typer.Exit(EXIT_INCOMPLETE)


def _format_difference(difference: Difference) -> list[str]:
    lines = [f"{difference.address}  messages that are not replies"]
    if difference.at is not None:
        lines = [f"{difference.address}  {format_timestamp(difference.at)}  {difference.inbound_id}"]
        lines += _format_entry("user", difference.text)
    for label, texts in (("saw", difference.recorded), ("now", difference.replayed)):
        lines += [line for text in texts or ["(nothing)"] for line in _format_entry(label, text)]
    return lines + [line for note in difference.notes for line in _format_entry("note", note)]


def _format_entry(label: str, text: str) -> list[str]:
    return [f"  {'' if index else label:<6}{line}".rstrip() for index, line in enumerate(text.split("\n"))]


def _format_totals(totals: ReplayResult, differing_count: int) -> list[str]:
    lines = []
    for reason, count in totals.skipped.items():
        ids = totals.skipped_ids[reason]
        lines.append(f"skipped {format_count(count, 'event')}: {reason}")
        lines += [f"  {id}" for id in ids] + ([f"  and {count - len(ids):,} more"] if count > len(ids) else [])
    for name, count in totals.changed_arguments.items():
        calls = format_count(count, "call")
        lines.append(f"the step {name!r} has other arguments in {calls}, and got its recorded result")
    events = format_count(totals.turn_count, "event")
    conversations = format_count(totals.conversation_count, "conversation")
    crashes = f", with {totals.crash_count:,} crashes" if totals.crash_count else ""
    outcome = f"differences in {differing_count:,}" if differing_count else "no differences"
    skipped = f", {sum(totals.skipped.values()):,} skipped" if totals.skipped else ""
    return [*lines, f"replayed {events} in {conversations}{crashes}: {outcome}{skipped}"]
