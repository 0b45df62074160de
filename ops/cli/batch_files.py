"""The steps that `send --file` and `broadcast` share: opening a file, validating it and reporting a dry run."""

import json
import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from ...domain.errors import InvalidInput
from ...domain.formatting import format_count, format_timestamp
from ...domain.relation import Reply
from ...messages import Messages
from ...messages.validation import Draft
from ..batch.errors import MAX_LISTED_ITEMS, format_line_numbers, format_list, truncate_text
from ..batch.plan import Plan
from ..batch.records import DEFAULT_ENCODING, RecordFile
from .output import print_json, print_lines, print_stderr

MAX_PREVIEW_LENGTH = 1000


def open_record_file(file: str, encoding: str | None, required_columns: Sequence[str]) -> RecordFile:
    """A pipe can be read only once, so it is buffered."""
    source: bytes | Path = Path(file)
    try:
        if file == "-":
            source = sys.stdin.buffer.read()
        elif not Path(file).is_file():
            source = Path(file).read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read {file}: {error.strerror}") from None
    return RecordFile("stdin" if file == "-" else file, source, encoding or DEFAULT_ENCODING, required_columns)


async def validate_file(messages: Messages, file: RecordFile, plan: Plan, *, as_json: bool) -> None:
    """Prints every invalid row and then raises `InvalidInput`, or else prints what will be skipped."""
    await plan.validate(messages)
    if errors := file.errors.by_line:
        if as_json:
            print_json({"line": line, "error": errors[line]} for line in sorted(errors))
        for summary_line in file.errors.format_summary():
            print_stderr(summary_line)
        raise InvalidInput(
            f"{file.name} has {format_count(len(errors), 'invalid row')}, and nothing was recorded; "
            f"columns found: {file.format_columns()}"
        )
    if unused_names := [repr(name) for column, name in file.columns.items() if column not in file.used_columns]:
        print_stderr(f"unused columns in {file.name}: {format_list(unused_names)}")
    if file.header_line > 1:
        print_stderr(f"ignored in {file.name}: everything above the header on line {file.header_line}")
    if plan.duplicate_lines:
        rows, lines = format_count(len(plan.duplicate_lines), "row"), format_line_numbers(plan.duplicate_lines)
        print_stderr(f"skipped {rows} identical to an earlier row: {lines}")


def print_dry_run(plan: Plan, *, as_json: bool) -> None:
    """Prints every message as JSON, or the first `MAX_LISTED_ITEMS` new ones as text."""
    entries = ((line, draft) for line, _, draft in plan.iterate_messages())
    if as_json:
        for line, draft in entries:
            print_json([{"line": line, **_serialize_draft(draft), "skipped": line in plan.recorded_lines}])
        return
    new_entries = ((line, draft) for line, draft in entries if line not in plan.recorded_lines)
    print_lines(*(f"line {line}: {_format_draft(draft)}" for line, draft in islice(new_entries, MAX_LISTED_ITEMS)))
    new_count = plan.message_count - len(plan.recorded_lines)
    if new_count > MAX_LISTED_ITEMS:
        print_lines(f"and {new_count - MAX_LISTED_ITEMS:,} more, which --json lists")
    _print_totals(new_count, len(plan.recorded_lines))


def print_single_dry_run(draft: Draft, is_recorded: bool, *, as_json: bool) -> None:
    if as_json:
        print_json([_serialize_draft(draft) | {"skipped": is_recorded}])
    else:
        print_lines(_format_draft(draft))
        _print_totals(int(not is_recorded), int(is_recorded))


def _print_totals(new_count: int, recorded_count: int) -> None:
    suffix = f"; {recorded_count:,} already recorded" if recorded_count else ""
    print_lines(f"{format_count(new_count, 'message')} would be sent{suffix}")


def _serialize_draft(draft: Draft) -> dict[str, object]:
    intent, body = draft.intent, draft.intent.body
    return {
        "key": intent.key,
        "to": intent.address,
        "text": body.text,
        "plain": body.plain,
        "silent": body.silent,
        "send_at": None if intent.send_at is None else format_timestamp(intent.send_at),
        "expire_after": intent.expire_after,
        "reply_to": intent.relation.reply_to if isinstance(intent.relation, Reply) else None,
        "attachments": [attachment.url or attachment.name for attachment in body.attachments],
        "tags": list(intent.tags),
    }


def _format_draft(draft: Draft) -> str:
    fields = _serialize_draft(draft)
    names = ("plain", "silent", "send_at", "reply_to", "attachments")
    options = "".join(f" {name}={json.dumps(fields[name])}" for name in names if fields[name])
    return f"{fields['to']}{options}: {truncate_text(draft.intent.body.text, MAX_PREVIEW_LENGTH)}"
