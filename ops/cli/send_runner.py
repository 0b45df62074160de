"""The implementation of `sendledger send`: records the messages, waits for their results and reports them."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext
from itertools import batched
from typing import NamedTuple, Self

from ...domain.errors import SendledgerError
from ...domain.formatting import format_count
from ...domain.outbound.result import SendResult
from ...messages import Messages
from ...messages.admin.submission import PENDING_STATUSES, ResultPoller, Submitter
from ...messages.config import Config
from ...messages.enqueue import PAGE_SIZE
from ...messages.options import SendOptions
from ...messages.signals import run_until_signal, wait_for_first
from ...messages.validation import Draft
from ..batch.errors import MAX_LISTED_ITEMS
from ..batch.plan import Plan
from ..batch.records import RecordFile
from ..batch.rows import Row, merge_options, read_send_rows
from . import batch_files
from .bootstrap import create_messages, get_os_actor
from .output import format_counts, print_json, print_lines, print_stderr, show_progress
from .status import report_blocked_channels

_FAILURE_STATUSES = ("failed", "partial_failed", "unknown")
_IDLE_REASON = "send_at is in the future, the channel is paused, or an earlier message waits for its producer's hooks"


class SendCommandOptions(NamedTuple):
    timeout: float | None
    """None for `--no-wait`."""
    as_json: bool
    dry_run: bool


class Outcome(NamedTuple):
    """The printed part of a result. It is small, because one is kept for each row of a file."""

    id: str
    status: str
    platform_ids: tuple[str, ...]
    detail: str | None
    durable: bool

    @classmethod
    def from_result(cls, result: SendResult) -> Self:
        platform_ids = result.receipt.platform_ids if result.receipt else ()
        detail = str(result.failure) if result.failure and result.status != "sent" else None
        return cls(result.id, result.status, platform_ids, detail, result.durable)

    def __str__(self) -> str:
        return f"{self.status} {self.id}" + (f" ({self.detail})" if self.detail else "")


async def send_one(config: Config, address: str, text: str, options: SendOptions, command: SendCommandOptions) -> bool:
    """Return False if the message failed or its outcome is unknown."""
    messages = create_messages(config, [address])
    draft = messages.draft(address, text, **options).with_actor(get_os_actor())
    if command.dry_run:
        is_recorded = await Submitter(messages).has_ledger() and await messages.enqueue_many([draft], dry_run=True)
        batch_files.print_single_dry_run(draft, bool(is_recorded), as_json=command.as_json)
        return True
    if config.durability == "required" or command.timeout is None:
        if earlier_results := await messages.enqueue_many([draft], dry_run=True):
            print_stderr("already recorded under this key, so this is the first message's result")
        (result,) = earlier_results or await messages.enqueue_many([draft])
        (outcome,) = await _wait_for_results(messages, {result.id: Outcome.from_result(result)}, command.timeout)
    else:
        outcome = await _send_in_process(messages, draft, config, command.timeout)
    if command.as_json:
        print_json([{"key": options.get("key"), "to": address, **outcome._asdict()}])
    else:
        print_lines(str(outcome))
    if outcome.status == "unknown":
        print_stderr(f"it may be posted: check, then run `sendledger resolve {outcome.id}` with --sent or --resend")
    return outcome.status not in _FAILURE_STATUSES


async def send_file(
    config: Config, file: RecordFile, key_prefix: str | None, options: SendOptions, command: SendCommandOptions
) -> bool:
    """Return False if any row failed or has an unknown outcome."""
    messages, actor = create_messages(config, (row.to for row in read_send_rows(file, key_prefix))), get_os_actor()
    # An invalid --tag is one error, not one for each row, and an attachment is read once.
    options = Submitter(messages).materialize_options(options)

    def create_draft(row: Row) -> Draft:
        row_options = merge_options(options, row.options)
        if "reply_to" in row_options:
            row_options["relation"] = None
        return messages.draft(row.to, row.text, **row_options).with_actor(actor)

    with Plan(file.errors, read_send_rows(file, key_prefix), create_draft) as plan:
        await batch_files.validate_file(messages, file, plan, as_json=command.as_json)
        return await _send_plan(messages, plan, command)


async def _send_plan(messages: Messages, plan: Plan, command: SendCommandOptions) -> bool:
    if plan.recorded_lines:
        skipped = format_count(len(plan.recorded_lines), "row")
        print_stderr(f"skipped {skipped} as already recorded; to send the file again, add --key with a new prefix")
    if command.dry_run:
        batch_files.print_dry_run(plan, as_json=command.as_json)
        return True
    outcomes: dict[str, Outcome] = {}
    with show_progress("Recording") as on_progress:
        for page in plan.iterate_pages():
            outcomes |= {result.id: Outcome.from_result(result) for result in await messages.enqueue_many(page)}
            on_progress(len(outcomes), plan.message_count)
    await _wait_for_results(messages, outcomes, command.timeout)
    (_print_json_rows if command.as_json else _print_summary)(plan, outcomes)
    return not any(outcome.status in _FAILURE_STATUSES for outcome in outcomes.values())


async def run_worker_while(messages: Messages, wait: Callable[[], Awaitable[None]]) -> str | None:
    """Run the engine until `wait` returns. If a signal or an idle engine ends it earlier, return the reason."""
    reason: str | None = "interrupted"

    async def wait_until_idle() -> str:
        await messages.until_idle()
        return _IDLE_REASON

    async def wait_unless_idle() -> None:
        nonlocal reason
        reason = await wait_for_first(wait(), wait_until_idle())

    await run_until_signal(messages, wait_unless_idle)
    return reason


async def _wait_for_results(messages: Messages, outcomes: dict[str, Outcome], timeout: float | None) -> list[Outcome]:
    """Update `outcomes` while this or another process sends the messages."""
    pending_ids = (id for id, outcome in outcomes.items() if outcome.status in PENDING_STATUSES)
    poller = ResultPoller(
        messages.state, pending_ids, lambda result: outcomes.update({result.id: Outcome.from_result(result)})
    )
    reason, total = "--no-wait only records", len(outcomes)
    if timeout is not None and poller.pending_ids:
        with show_progress("Sending") if total > 1 else nullcontext(lambda done, total: None) as on_progress:
            stop_reason = await run_worker_while(
                messages, lambda: poller.wait(timeout, lambda: on_progress(total - len(poller.pending_ids), total))
            )
        reason = stop_reason or f"no outcome in {timeout:g} s"
        # The shutdown has completed the calls that were in flight.
        await poller.poll(all_windows=True)
    if queued_count := sum(outcome.status == "queued" for outcome in outcomes.values()):
        await _report_queued(messages, queued_count, reason)
    return list(outcomes.values())


async def _send_in_process(messages: Messages, draft: Draft, config: Config, timeout: float) -> Outcome:
    """Below the durability `required` there may be no record to poll, so use the engine's own result."""
    result = await run_until_signal(messages, lambda: Submitter(messages).send(draft, config.durability, timeout))
    if result is None:
        raise SendledgerError("interrupted before the outcome was known")
    if not result.durable:
        print_stderr("the ledger has no record of this message")
    elif result.status == "queued":
        await _report_queued(messages, 1, f"no outcome in {timeout:g} s")
    return Outcome.from_result(result)


async def _report_queued(messages: Messages, count: int, reason: str) -> None:
    print_stderr(
        f"{format_count(count, 'message')} queued, not sent yet: {reason}. "
        "The queue is on disk, for a running worker or `sendledger run` to send."
    )
    await report_blocked_channels(messages.state, messages.channels)


def _print_json_rows(plan: Plan, outcomes: dict[str, Outcome]) -> None:
    objects = (
        {"line": line, "key": draft.intent.key, "to": to}
        | outcomes[draft.id]._asdict()
        | {"skipped": line in plan.recorded_lines}
        for line, to, draft in plan.iterate_messages()
    )
    for page in batched(objects, PAGE_SIZE, strict=False):
        print_json(page)


def _print_summary(plan: Plan, outcomes: dict[str, Outcome]) -> None:
    by_line, recorded_lines = dict(zip(plan.lines, outcomes.values(), strict=True)).items(), plan.recorded_lines
    failures = [f"line {line}: {outcome}" for line, outcome in by_line if outcome.status in _FAILURE_STATUSES]
    print_lines(*failures[:MAX_LISTED_ITEMS])
    if len(failures) > MAX_LISTED_ITEMS:
        print_lines(f"and {len(failures) - MAX_LISTED_ITEMS:,} more, which --json lists")
    earlier = _format_totals(outcome for line, outcome in by_line if line in recorded_lines)
    new = _format_totals(outcome for line, outcome in by_line if line not in recorded_lines) or "nothing new"
    print_lines(f"{new}; from earlier runs: {earlier}" if earlier else new)


def _format_totals(outcomes: Iterable[Outcome]) -> str:
    return format_counts(dict(Counter(outcome.status for outcome in outcomes).most_common()))
