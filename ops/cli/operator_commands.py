"""`retry`, `cancel`, `resolve`, `pause` and `resume`. Each records an event that names the operator's account."""

from typing import Annotated

import typer

from ...domain.errors import InvalidInput
from ...domain.formatting import format_count
from ...domain.search_filters import Filters
from . import output
from .bootstrap import get_actor_name, open_state, read_config
from .options import DEFAULT_SOURCE, ConfigSource, DryRun, add_filter_options
from .query_commands import print_summaries
lazy from ...domain.inbound.state import Inbound
lazy from ...domain.outbound.state import Outbound
lazy from ...messages.admin.bulk_commands import BulkResult
lazy from ...messages.admin.step_results import parse_result
lazy from ...messages.admin.timeline import get_listed_status

OptionalMessage = Annotated[
    str | None, typer.Argument(metavar="[ID_OR_KEY]", help="One message. Without it, all that the filters match.")
]
Channel = Annotated[str, typer.Argument(metavar="CHANNEL", help="The channel's name.")]


@add_filter_options
async def retry_messages(
    filters: Filters, message: OptionalMessage = None, dry_run: DryRun = False, config: ConfigSource = DEFAULT_SOURCE
) -> None:
    """Queue failed messages or dead letters again."""
    state = await open_state(read_config(config))
    _check_selection(message, filters, dry_run)
    if message is None:
        _report_bulk_result(await state.retry_all(by=get_actor_name(), dry_run=dry_run, **filters), "retried", dry_run)
    else:
        _report_status(await state.retry(message, by=get_actor_name()))


@add_filter_options
async def cancel_messages(
    filters: Filters, message: OptionalMessage = None, dry_run: DryRun = False, config: ConfigSource = DEFAULT_SOURCE
) -> None:
    """Cancel waiting messages, or dismiss failed ones and dead letters."""
    state, actor = await open_state(read_config(config)), get_actor_name()
    _check_selection(message, filters, dry_run)
    if message is None:
        _report_bulk_result(await state.cancel_all(by=actor, dry_run=dry_run, **filters), "cancelled", dry_run)
    else:
        _report_status(await state.cancel(message, by=actor))


@add_filter_options
async def resolve_message(
    filters: Filters,
    message: OptionalMessage = None,
    sent: Annotated[bool, typer.Option("--sent", help="Record that it is in the chat.")] = False,
    resend: Annotated[bool, typer.Option("--resend", help="Send it again, at the risk of a duplicate.")] = False,
    attempt: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The attempt that you checked. Fails if there is a later one."),
    ] = None,
    completed: Annotated[bool, typer.Option("--completed", help="Record that the held step had its effect.")] = False,
    result: Annotated[
        str | None, typer.Option(metavar="JSON", help="What the completed step returns. The default is null.")
    ] = None,
    rerun: Annotated[bool, typer.Option("--rerun", help="Run the held step again.")] = False,
    dry_run: DryRun = False,
    config: ConfigSource = DEFAULT_SOURCE,
) -> None:
    """Resolve messages, or a handler's step, whose outcome is unknown."""
    if sent + resend + completed + rerun != 1:
        raise InvalidInput("pass either --sent or --resend for a message, or --completed or --rerun for a step")
    if result is not None and not completed:
        raise InvalidInput(f"--result {result!r} requires --completed")
    value = parse_result("--result", result or "")
    state, actor = await open_state(read_config(config)), get_actor_name()
    _check_selection(message, filters, dry_run, "unknown_after_send")
    if message is None:
        if completed or rerun or attempt is not None:
            raise InvalidInput("--completed, --rerun and --attempt require one id or key, not filters")
        bulk_result = await state.resolve_all(sent=sent, by=actor, dry_run=dry_run, **filters)
        _report_bulk_result(bulk_result, "resolved as sent" if sent else "queued to be sent again", dry_run)
        return
    target = await state.find(message)
    if isinstance(target, Inbound) != (completed or rerun):
        flags = "--completed or --rerun" if isinstance(target, Inbound) else "--sent or --resend"
        raise InvalidInput(f"{target.id} is an {target.message.direction} message, so pass {flags}")
    if isinstance(target, Inbound):
        _report_status(
            await state.resolve_step(target.id, completed=completed, result=value, attempt=attempt, by=actor)
        )
    else:
        _report_status(await state.resolve(target.id, sent=sent, attempt=attempt, by=actor))


async def pause_channel(channel: Channel, config: ConfigSource = DEFAULT_SOURCE) -> None:
    """Stop sending on a channel until `resume`. It still receives, and accepts messages."""
    state = await open_state(settings := read_config(config))
    is_changed = await state.pause(channel, by=get_actor_name(), known_channels=settings.channels)
    output.print_lines(f"{channel} is {'' if is_changed else 'already '}paused, until `sendledger resume {channel}`")


async def resume_channel(channel: Channel, config: ConfigSource = DEFAULT_SOURCE) -> None:
    """Resume a paused channel."""
    state = await open_state(settings := read_config(config))
    if not (is_changed := await state.resume(channel, by=get_actor_name())):
        await state.require_channel(channel, settings.channels)
    output.print_lines(f"{channel} is {'resumed' if is_changed else 'not paused'}")


def _check_selection(message: str | None, filters: Filters, dry_run: bool, example_status: str = "failed") -> None:
    if (message is not None) == bool(filters) or (message is not None and dry_run):
        raise InvalidInput(
            f"pass either one id or key, or filters such as --status {example_status}; --dry-run needs filters"
        )


def _report_status(message: Outbound | Inbound) -> None:
    is_cancelling = isinstance(message, Inbound) and message.cancelled_by and message.job.state != "done"
    output.print_lines(f"{message.id} is {'being cancelled' if is_cancelling else get_listed_status(message)}")
    if message.status in ("pending", "received", "waiting"):
        arguments = "--until-idle" if message.status == "pending" else "MODULE:NAME"
        output.print_stderr(f"a running worker will process it; if there is none, use `sendledger run {arguments}`")


def _report_bulk_result(result: BulkResult, verb: str, dry_run: bool) -> None:
    if dry_run and result.sample:
        print_summaries(result.sample, header=True)
    output.print_lines(f"{format_count(result.messages, 'message')} {'would be ' if dry_run else ''}{verb}")
