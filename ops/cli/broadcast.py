"""`sendledger broadcast`: records a file of recipients, and monitors, cancels or retries it by its key."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from ...domain.broadcast import get_broadcast_stream
from ...domain.errors import InvalidInput, NotFound
from . import output
from .bootstrap import create_messages, get_actor_name, get_os_actor, open_state, read_config, require_config
from .log_output import log_to_stderr
from .options import DEFAULT_SOURCE, EXIT_FAILED, AsJson, Attach, ConfigSource, DryRun, Encoding, NoWait, Plain, Tags
from .send import STDIN, parse_attachments, read_text
from .status import report_blocked_channels
lazy from ...messages import Messages
lazy from ...messages.admin.state import State
lazy from ...messages.admin.submission import Submitter
lazy from ...messages.broadcast import BroadcastProgress
lazy from ...messages.config import Config
lazy from ...messages.options import SendOptions
lazy from ...messages.validation import Draft
lazy from ..batch.plan import Plan
lazy from ..batch.records import RecordFile
lazy from ..batch.rows import Row, merge_options, read_broadcast_rows
lazy from .batch_files import open_record_file, print_dry_run, validate_file
lazy from .send_runner import run_worker_while

POLL_SECONDS = 0.5
SLEEP_FACTOR = 50
"""A poll counts every message, so the sleep is at least this multiple of its duration. That keeps the total linear."""


async def run_broadcast(
    key: Annotated[str, typer.Argument(metavar="KEY", help="Identifies the broadcast. The same key resumes it.")],
    text: Annotated[str, typer.Argument(metavar="[TEXT]", help="Default text. May have {column} placeholders.")] = "",
    file: Annotated[str | None, typer.Option(metavar="F", help="CSV or JSON Lines with to and optional text.")] = None,
    encoding: Encoding = None,
    no_wait: NoWait = False,
    plain: Plain = False,
    attach: Attach = None,
    tag: Tags = None,
    cancel: Annotated[bool, typer.Option("--cancel", help="Cancel its unsent messages.")] = False,
    retry: Annotated[bool, typer.Option("--retry", help="Queue its failed messages again.")] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    config: ConfigSource = DEFAULT_SOURCE,
) -> None:
    """Send to a file of recipients, at low priority. Without --file, show the progress."""
    if text == file == STDIN:
        raise InvalidInput("only one of TEXT and --file can come from stdin")
    if cancel + retry + (file is not None) > 1 or (file is None and (text or attach or tag or encoding or dry_run)):
        raise InvalidInput("pass --file with the content to send, or --cancel, or --retry, or only KEY")
    if file is not None and config.database is not None:
        raise InvalidInput("--file needs the channels of a configuration file: pass --config instead of --database")
    settings = read_config(config) if file is None else require_config(config.path)
    if file is not None:
        options: SendOptions = {"plain": plain, "tags": tag or (), "attachments": parse_attachments(attach)}
        record_file = open_record_file(file, encoding, ("to",) if text else ("to", "text"))
        messages, plan = _create_plan(settings, key, record_file, read_text(text), options)
        with plan:
            await validate_file(messages, record_file, plan, as_json=as_json)
            if dry_run:
                if plan.has_ledger:
                    with suppress(NotFound):
                        await _check_not_cancelled(messages.state, key)
                print_dry_run(plan, as_json=as_json)
                return
            await _record_plan(messages, key, plan)
        if not no_wait:
            log_to_stderr(logging.WARNING)
            await run_worker_while(messages, partial(_wait_for_broadcast, messages.state, key))
    state = await open_state(settings)
    if cancel:
        await state.cancel_broadcast(key, by=get_actor_name())
    elif retry:
        await _check_not_cancelled(state, key)
        await state.retry_all(key=get_broadcast_stream(key), by=get_actor_name())
    _report_progress(progress := await state.broadcast(key), as_json)
    if progress.waiting:
        await report_blocked_channels(state, settings.channels)
    if file is not None and progress.counts.keys() & {"failed", "unknown_after_send"}:
        raise typer.Exit(EXIT_FAILED)


async def _check_not_cancelled(state: State, key: str) -> None:
    if (await state.broadcast(key)).cancelled_by is not None:
        raise InvalidInput(f"the broadcast {key!r} was cancelled")


def _create_plan(config: Config, key: str, file: RecordFile, text: str, options: SendOptions) -> tuple[Messages, Plan]:
    read_rows = partial(read_broadcast_rows, file, text, plain=options["plain"])
    messages, actor = create_messages(config, (row.to for row in read_rows())), get_os_actor()
    defaults = Submitter(messages).build_broadcast_options(key, text, options)

    def create_draft(row: Row) -> Draft:
        return messages.draft(row.to, row.text, **merge_options(defaults, row.options)).with_actor(actor)

    return messages, Plan(file.errors, read_rows(), create_draft)


async def _record_plan(messages: Messages, key: str, plan: Plan) -> None:
    pages, total = plan.iterate_pages(), plan.message_count
    with output.show_progress("Recording") as on_progress:
        await Submitter(messages).record_broadcast(key, pages, get_actor_name(), lambda done: on_progress(done, total))


async def _wait_for_broadcast(state: State, key: str) -> None:
    with output.show_progress("Sending") as on_progress:
        while True:
            started_at = time.monotonic()
            if not (progress := await state.broadcast(key)).waiting:
                return
            on_progress(progress.total - progress.waiting, progress.total)
            await asyncio.sleep(max(POLL_SECONDS, SLEEP_FACTOR * (time.monotonic() - started_at)))


def _report_progress(progress: BroadcastProgress, as_json: bool) -> None:
    if as_json:
        output.print_json([progress._asdict() | {"total": progress.total}])
        return
    output.print_lines(f"{progress.key}: {output.format_counts(progress.counts) or 'no messages'}")
    if progress.cancelled_by is not None:
        output.print_stderr(f"it was cancelled by {progress.cancelled_by}")
    elif not progress.all_recorded:
        output.print_stderr("not every recipient is recorded yet: if recording has stopped, run it again with --file")
    elif progress.waiting:
        output.print_stderr("the remaining messages are on disk, for a running worker or `sendledger run` to send")
