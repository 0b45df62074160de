"""`sendledger status`, and the warnings about blocked channels that other commands print."""

import time
from collections.abc import Collection
from typing import Annotated

import typer

from ...domain.formatting import format_count, format_timestamp
from . import output
from .bootstrap import open_state, read_config
from .options import DEFAULT_SOURCE, AsJson, ConfigSource
lazy from ...domain.channel import PausedByOperator
lazy from ...domain.outbound.transitions import STATUSES
lazy from ...messages.admin.health import MAX_LISTED_CHANNELS, ChannelHealth, summarize_health
lazy from ...messages.admin.state import State

BACKLOG_SAMPLE_SIZE = 1000


async def show_status(
    show_all: Annotated[bool, typer.Option("--all", help="List every channel, however many there are.")] = False,
    as_json: AsJson = False,
    config: ConfigSource = DEFAULT_SOURCE,
) -> None:
    """Count messages by status, and show each channel's worker, pause and polls."""
    settings = read_config(config)
    state = await open_state(settings)
    counts = dict.fromkeys(map(str, STATUSES), 0) | await state.counts()
    channels = list((await state.get_health(settings.channels)).values())
    if settings.channels and (warning := await describe_unconfigured_backlog(state, settings.channels)):
        output.print_stderr(warning)
    if as_json:
        output.print_json([{"counts": counts, "channels": list(map(_serialize_health, channels))}])
        return
    output.print_table(("STATUS", "MESSAGES"), [(status, f"{count:,}") for status, count in counts.items()])
    if show_all or len(channels) <= MAX_LISTED_CHANNELS:
        _print_channels(channels)
        return
    summary = summarize_health(channels)
    _print_channels([health for health in summary.listed if health.problems])
    state_counts = output.format_counts(summary.counts)
    output.print_lines("", f"{len(channels):,} channels: {state_counts}. `--all` lists every channel")


def _print_channels(channels: list[ChannelHealth]) -> None:
    if channels:
        output.print_lines("")
        output.print_table(("CHANNEL", "STATE"), [(health.channel, _describe_channel(health)) for health in channels])
    if listeners := [health for health in channels if health.listening or health.last_good_poll or health.poll_problem]:
        output.print_lines("")
        output.print_table(("LISTENING", "LAST GOOD POLL", "PROBLEM"), map(_format_listener_row, listeners))


async def describe_unconfigured_backlog(state: State, channels: Collection[str]) -> str | None:
    """Name the renamed or removed channels that have pending messages. Those soon become the oldest ones."""
    pending_channels = {summary.channel for summary in await state.list(status="pending", limit=BACKLOG_SAMPLE_SIZE)}
    if not (names := ", ".join(sorted(pending_channels.difference(channels)))):
        return None
    return f"messages are waiting for {names}, not configured here: only a worker with that channel sends them"


async def report_blocked_channels(state: State, channels: Collection[str]) -> None:
    health_by_name = await state.get_health(channels)
    for name in channels:
        if pause := _describe_pause(health_by_name[name]):
            output.print_stderr(f"{name} is {pause}")
        if missing_hooks := health_by_name[name].problems.get("needs_hooks"):
            output.print_stderr(
                f"{name} has {missing_hooks}, and later messages to the same chats wait too: "
                "start that application, or `sendledger run MODULE:NAME`"
            )


def _describe_channel(health: ChannelHealth) -> str:
    problems = health.problems
    descriptions = [problems.get("locked"), _describe_pause(health), problems.get("needs_hooks")]
    if "dead_worker" in problems:
        descriptions.insert(0, f"dead worker: {problems['dead_worker']}")
    elif not health.has_worker:
        descriptions.append("no worker is running")
    elif "deaf" in problems:
        descriptions.append("not receiving")
    if health.waiting and not health.has_worker:
        descriptions.append(f"{format_count(health.waiting, 'message')} waiting")
    return "; ".join(filter(None, descriptions)) or "ready"


def _describe_pause(health: ChannelHealth) -> str | None:
    if isinstance(pause := health.pause, PausedByOperator):
        return f"paused since {format_timestamp(pause.at)} by {pause.by}, until `sendledger resume {health.channel}`"
    if pause is not None:
        auth_remedy = "it resumes when the platform accepts its credentials again, or when they change"
        remedy = auth_remedy if pause.reason == "auth" else "it resumes once the platform responds"
        return f"paused since {format_timestamp(pause.at)} ({pause.failure}); {remedy}"
    if health.cooldown_seconds:
        return f"cooling down for {health.cooldown_seconds:.1f} s more, as the platform requested"
    return None


def _format_listener_row(health: ChannelHealth) -> tuple[str, str, str]:
    if (at := health.last_good_poll) is not None:
        last_poll = f"{format_timestamp(at)} ({max(0.0, time.time() - at):,.0f} s ago)"
    else:
        # A listener's health is stored only when its worker renews the lease.
        last_poll = "never" if health.poll_problem else "not reported yet"
    return health.channel, last_poll, health.poll_problem or "none"


def _serialize_health(health: ChannelHealth) -> dict[str, object]:
    pause = health.pause
    return {
        "channel": health.channel,
        "paused": "operator" if isinstance(pause, PausedByOperator) else pause and pause.reason,
        "since": format_timestamp(pause.at) if pause else None,
        "detail": health.problems.get("paused"),
        "cooldown": round(health.cooldown_seconds, 3),
        "last_good_poll": format_timestamp(health.last_good_poll) if health.last_good_poll else None,
        "poll_problem": health.poll_problem,
        "needs_hooks": health.problems.get("needs_hooks"),
        "locked": health.problems.get("locked"),
        "has_worker": health.has_worker,
        "waiting": health.waiting,
        "problems": health.problems,
    }
