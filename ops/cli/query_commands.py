"""The commands that read messages: `list`, `history`, `follow` and `export`."""

import sys
from contextlib import aclosing
from typing import Annotated

import typer

from ...domain.formatting import format_timestamp
from ...domain.search_filters import Filters
from . import output
from .bootstrap import open_state, read_config
from .options import DEFAULT_SOURCE, AsJson, ConfigSource, IdOrKey, Limit, add_filter_options, parse_time
lazy from ...messages.admin.queries import Summary
lazy from . import timeline

PAGE_SIZE = 1000

_ROW_FORMAT = "{:24}  {:24}  {:9}  {:18}  {:20}  {:20}  {}"
_JSON_FIELDS = ("id", "key", "direction", "to", "status", "detail", "relation", "position")


@add_filter_options
async def list_messages(
    filters: Filters,
    newest: Annotated[bool, typer.Option("--newest", help="Newest first.")] = False,
    after: Annotated[int | None, typer.Option(metavar="POSITION", min=0, help="A position from --json.")] = None,
    limit: Limit = None,
    as_json: AsJson = False,
    config: ConfigSource = DEFAULT_SOURCE,
) -> None:
    """Search messages, oldest first."""
    state, row_count = await open_state(read_config(config)), 0
    while page := await state.list(
        after=None if newest else after,
        before=after if newest else None,
        newest_first=newest,
        limit=min((limit or sys.maxsize) - row_count, PAGE_SIZE),
        **filters,
    ):
        if not (output.print_json(map(_serialize, page)) if as_json else print_summaries(page, header=not row_count)):
            return
        after, row_count = page[-1].position, row_count + len(page)
    if not row_count and not as_json:
        output.print_stderr("no messages")


def print_summaries(page: list[Summary], *, header: bool) -> bool:
    if header:
        output.print_lines(_ROW_FORMAT.format("ID", "ACCEPTED", "DIRECTION", "STATUS", "CHAT", "KEY", "DETAIL"))
    return output.print_lines(*map(_format_row, page))


async def show_history(
    message: IdOrKey,
    version: Annotated[int | None, typer.Option(metavar="N", min=1, help="Stop after this event.")] = None,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="Stop at this time.")] = None,
    as_json: AsJson = False,
    config: ConfigSource = DEFAULT_SOURCE,
) -> None:
    """Show the events of one message."""
    state = await open_state(read_config(config))
    history = await state.timeline(message)
    steps, verb = history.steps, "is"
    if version is not None or at is not None:
        past_state = await state.find(history.state.id, version=version, at=None if at is None else parse_time(at))
        steps, verb = [step for step in steps if step.version <= past_state.version], "was"
    if as_json:
        first, *rest = map(timeline.serialize_step, steps)
        output.print_json([first | timeline.serialize_links(history), *rest])
        return
    output.print_lines(f"{history.state.id} {verb} {steps[-1].status}", "")
    timeline.print_steps(steps)
    timeline.print_links(history)


async def follow_events(
    after: Annotated[
        int | None, typer.Option(metavar="POSITION", min=0, help="Start after this position. 0 is the whole log.")
    ] = None,
    limit: Limit = None,
    as_json: AsJson = False,
    config: ConfigSource = DEFAULT_SOURCE,
) -> None:
    """Show new events as they are recorded."""
    state, event_count = await open_state(read_config(config)), 0
    head, lines = await state.position(), list[str]()
    async with aclosing(state.feed(head if after is None else after)) as feed:
        async for entry in feed:
            event_count += 1
            lines.append(timeline.format_feed_entry(entry, as_json))
            # Past events are printed a page at a time, and new ones at once.
            if entry.position >= head or len(lines) == PAGE_SIZE or event_count == limit:
                if not output.print_lines(*lines) or event_count == limit:
                    return
                lines.clear()


@add_filter_options
async def export_messages(
    filters: Filters,
    as_csv: Annotated[bool, typer.Option("--csv", help="One row per message, not JSON Lines with events.")] = False,
    config: ConfigSource = DEFAULT_SOURCE,
) -> None:
    """Write messages and their text to stdout."""
    state = await open_state(read_config(config))
    async for chunk in state.export("csv" if as_csv else "jsonl", **filters):
        if not output.print_unescaped(chunk):
            return


def _serialize(summary: Summary) -> dict[str, object]:
    return {name: getattr(summary, name) for name in _JSON_FIELDS} | {"at": format_timestamp(summary.accepted_at)}


def _format_row(summary: Summary) -> str:
    cells = (summary.direction, summary.status, summary.to, summary.key or "-", summary.detail or "")
    return _ROW_FORMAT.format(summary.id, format_timestamp(summary.accepted_at), *cells).rstrip()
