"""Computes the overview's charts. Coordinates are percentages, so a chart scales without distorting its labels."""

from collections.abc import Callable, Iterable
from math import floor, log10
from typing import NamedTuple

from ...messages.admin.console import ConsoleState
from ...messages.admin.health import ChannelHealth
from ...messages.admin.traffic import TIME_RANGES, TimeBucket, Traffic
from .templating import format_datetime, format_duration, format_number

DEFAULT_RANGE = "24h"
CATCH_UP_SECONDS = 2.0


class Bar(NamedTuple):
    x: float
    height: float
    style: str


class Chart(NamedTuple):
    title: str
    unit: str
    legend: dict[str, str]
    tick_labels: list[str]
    """From top to bottom."""
    column_width: float
    bars: list[Bar]
    tooltips: dict[float, str]
    """By the x coordinate of their column."""


class _Series(NamedTuple):
    name: str
    style: str
    get_value: Callable[[TimeBucket], float | None]
    get_offset: Callable[[TimeBucket], float] = lambda bucket: 0


async def load_chart_values(
    state: ConsoleState, range_name: str, channels: Iterable[ChannelHealth]
) -> dict[str, object]:
    """Return the variables of `charts.html`. A catch-up would wait for a stalled writer, so it is skipped then."""
    is_locked = any("locked" in health.problems for health in channels)
    traffic = await state.get_traffic(range_name, 0 if is_locked else CATCH_UP_SECONDS)
    return {"traffic": traffic, "charts": _build_charts(traffic), "time_ranges": TIME_RANGES}


def _build_charts(traffic: Traffic) -> list[Chart]:
    failed = _Series(
        "Failed, unknown or undeliverable",
        "error",
        lambda bucket: bucket.failed_count,
        lambda bucket: bucket.sent_count,
    )
    sent = _Series("Sent", "primary", lambda bucket: bucket.sent_count)
    p95 = _Series("95th percentile", "secondary", lambda bucket: bucket.p95_latency)
    median = _Series("Median", "primary", lambda bucket: bucket.median_latency)
    backlog = _Series("Waiting", "warning", lambda bucket: bucket.peak_backlog)
    rate_unit = f"messages per {format_duration(traffic.time_range.bucket_seconds)}"
    return [
        _build_chart("Throughput", rate_unit, traffic, [failed, sent], format_number, min_top=2),
        _build_chart("Delay", "from due to posted", traffic, [p95, median], format_duration, min_top=0.002),
        _build_chart("Backlog", "most messages waiting at once", traffic, [backlog], format_number, min_top=2),
    ]


def _build_chart(
    title: str, unit: str, traffic: Traffic, layers: list[_Series], format_value: Callable[[float], str], min_top: float
) -> Chart:
    """Each series in `layers` is drawn over the previous one."""
    width = 100 / len(traffic.buckets)
    points, tooltips = [], {}
    for index, bucket in enumerate(traffic.buckets):
        x = width * index
        values = [(series, value) for series in layers if (value := series.get_value(bucket)) is not None]
        points += [(x, value + series.get_offset(bucket), series.style) for series, value in values if value]
        lines = [f"{series.name}: {format_value(value)}" for series, value in reversed(values)]
        tooltips[x] = "\n".join([format_datetime(bucket.start), *lines])
    top = _round_up(max([min_top, *(value for _, value, _ in points)]))
    bars = [Bar(x, max(1.0, 100 * value / top), style) for x, value, style in points]
    legend = {series.name: series.style for series in reversed(layers)}
    return Chart(title, unit, legend, [format_value(top), format_value(top / 2), "0"], width, bars, tooltips)


def _round_up(value: float) -> float:
    """Return a round number whose half is also round, for the middle tick."""
    scale = 10.0 ** floor(log10(value))
    return next(factor * scale for factor in (1, 2, 4, 6, 8, 10) if factor * scale >= value)
