"""Renders the tables of metrics and targets, and describes the machine."""

import os
import platform
import re
import sqlite3
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryFile
from time import perf_counter

from rich import box
from rich.table import Column, Table

from .scenario import SUBJECT_NAME, Metrics, Results, Scenario, TargetResult, compute_median

MAX_METRIC_COLUMNS = 8
"""A table with more metrics has a row for each."""
FSYNC_SAMPLES = 200


def describe_environment(scenarios: Sequence[Scenario]) -> str:
    peers = {peer.package for scenario in scenarios for peer in scenario.implementations if peer.package}
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    return (
        f"{_get_processor_name()}, {os.cpu_count()} cores, {memory:.0f} GiB, load {os.getloadavg()[0]:.1f}, "
        f"{_measure_fsync_seconds() * 1000:.2f} ms an fsync\n"
        f"{platform.platform()}, Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}\n"
        + ", ".join(f"{package} {version(package)}" for package in [SUBJECT_NAME, *sorted(peers)])
    )


def render_metrics(scenario: Scenario, results: Results) -> Table:
    headings = list(dict.fromkeys(metric for runs in results.values() for metric in runs[0]))
    rows: list[Sequence[str]] = [["", "size", *headings]]
    for implementation in scenario.implementations:
        cells = [_format_cell(results[implementation.name], heading) for heading in headings]
        rows.append([implementation.name, f"{implementation.size:,}", *cells])
    if len(headings) > MAX_METRIC_COLUMNS:
        rows = list(zip(*rows, strict=True))
    numbers = [Column(heading, justify="right") for heading in rows[0][1:]]
    table = _create_table(f"{scenario.name}: {scenario.title}", Column(""), *numbers)
    for row in rows[1:]:
        table.add_row(*row)
    if (runs := len(results[scenario.implementations[0].name])) > 1:
        table.caption = f"Median of {runs} runs (lowest to highest)"
    return table


def render_targets(target_results: Sequence[tuple[str, TargetResult]]) -> Table:
    table = _create_table("Targets", *map(Column, ["scenario", "", "measured", "target", ""]))
    for scenario, (subject, measured, target, is_met) in target_results:
        table.add_row(scenario, subject, measured, target, {True: "met", False: "MISSED"}.get(is_met))
    return table


def _create_table(title: str, *columns: Column) -> Table:
    return Table(*columns, title=f"\n{title}", title_justify="left", box=box.MARKDOWN, min_width=80)


def _format_cell(runs: Sequence[Metrics], metric: str) -> str:
    if metric not in runs[0]:
        return ""
    values = [run[metric] for run in runs]
    spread = f" ({min(values):,.0f} to {max(values):,.0f})" if len(runs) > 1 else ""
    return f"{compute_median(runs, metric):,.0f}{spread}"


def _get_processor_name() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.machine()


def _measure_fsync_seconds() -> float:
    """Near zero if the temporary directory is in memory, which makes the durable results meaningless."""
    with TemporaryFile(buffering=0) as file:
        started_at = perf_counter()
        for _ in range(FSYNC_SAMPLES):
            file.write(bytes(4096))
            os.fsync(file.fileno())
        return (perf_counter() - started_at) / FSYNC_SAMPLES
