"""The `stats` command: prints a report as a table, JSON Lines or CSV."""

from typing import Annotated, Any, cast, get_args

import typer
lazy from msgspec.structs import asdict

from ...domain.errors import InvalidInput
from ...domain.formatting import format_timestamp
from . import output
from .bootstrap import open_state, read_config
from .options import DEFAULT_SOURCE, TIME_FORMAT, AsJson, ConfigSource, parse_time
lazy from ...domain.failure import FailureKind
lazy from ...domain.outcomes import OUTCOME_DIRECTIONS
lazy from ...messages.admin.export import format_csv
lazy from ...messages.admin.reports import Grouping, Report, ReportRow

_DELAY_FIELDS = ("delay_p50", "delay_p95", "delay_p99")
_PERIOD_LENGTHS = {"minute": 16, "hour": 16, "day": 10, "week": 10, "month": 7}
"""The number of characters of a period's ISO 8601 start that the table shows."""
_BY_HELP = "Comma-separated: channel, direction, and one of minute, hour, day, week and month."


async def print_report(
    since: Annotated[str | None, typer.Option(metavar="TIME", help=f"Count from this time: {TIME_FORMAT}.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Count up to this time.")] = None,
    channel: Annotated[str | None, typer.Option(metavar="NAME", help="Only this channel.")] = None,
    by: Annotated[list[str] | None, typer.Option(metavar="GROUPS", help=_BY_HELP)] = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with a column for each count.")] = False,
    config: ConfigSource = DEFAULT_SOURCE,
) -> None:
    """Count outcomes and failure kinds, and show delay percentiles."""
    if as_json and as_csv:
        raise InvalidInput("pass either --json or --csv, not both")
    first, last = (None if text is None else parse_time(text) for text in (since, until))
    state = await open_state(read_config(config))
    # `stats` splits the names and validates them.
    groupings = cast("Grouping", ",".join(by or ()))
    report = await state.stats(since=first, until=last, channel=channel, by=groupings)
    rows = report.rows if report.by else [report.total]
    if as_json:
        output.print_json(map(_serialize_row, rows))
    elif as_csv:
        output.print_unescaped(_format_as_csv(rows))
    elif report.rows:
        _print_table(report, rows)
    else:
        output.print_stderr("no outcomes")


def _serialize_row(row: ReportRow) -> dict[str, Any]:
    return asdict(row) | {"start": None if row.start is None else format_timestamp(row.start)}


def _format_as_csv(rows: list[ReportRow]) -> str:
    failure_columns = {f"failures_{kind}": kind for kind in get_args(FailureKind.__value__)}
    columns = ["start", "channel", "direction", *OUTCOME_DIRECTIONS, *failure_columns, *_DELAY_FIELDS]
    records = (
        _serialize_row(row) | row.outcomes | {name: row.failures.get(kind, 0) for name, kind in failure_columns.items()}
        for row in rows
    )
    return format_csv([columns, *([record[name] for name in columns] for record in records)])


def _print_table(report: Report, rows: list[ReportRow]) -> None:
    """Outcomes that never occurred have no column."""
    outcomes = [name for name, count in report.total.outcomes.items() if count]

    def format_values(row: ReportRow) -> list[str]:
        delays = (_format_delay(getattr(row, name)) for name in _DELAY_FIELDS)
        return [*(f"{row.outcomes[name]:,}" for name in outcomes), *delays, output.format_counts(row.failures)]

    table = [[*(_format_group(row, name) for name in report.by), *format_values(row)] for row in rows]
    if len(rows) > 1:
        table.append(["total", *[""] * (len(report.by) - 1), *format_values(report.total)])
    output.print_table([name.upper() for name in (*report.by, *outcomes, "p50", "p95", "p99", "failures")], table)


def _format_delay(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:,.{3 if seconds < 1 else 1 if seconds < 100 else 0}f}s"


def _format_group(row: ReportRow, name: str) -> str:
    if name in _PERIOD_LENGTHS:
        return format_timestamp(row.start or 0)[: _PERIOD_LENGTHS[name]]
    return str(getattr(row, name))
