"""Writes messages as JSON Lines or CSV, a page at a time."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import msgspec

from ...domain.content import Body
from ...domain.event import Event
from ...domain.formatting import escape_control_characters, format_timestamp
from ...domain.inbound.state import Inbound
from ...domain.outbound.state import Outbound
from ...domain.outcomes import MAX_TIME
from ...projections.message_index import Summary
from ...store.changeset import Changeset
from ...store.outbox_reader import load_streams
from ...store.sql import SqlSession
from .revisions import Revision, get_current_revision, read_revisions

type Format = Literal["jsonl", "csv"]
"""The format of an export."""

_SUMMARY_COLUMNS = ("id", "direction", "to", "status", "detail", "key", "relation", "cause", "sender")
COLUMNS = (
    *_SUMMARY_COLUMNS,
    *("at", "updated_at", "text", "attachments", "tags", "platform_ids"),
    *("channel", "action", "posted_at", "current_text", "deleted_at", "revisions"),
)
"""New columns go last, since a program may read them by index."""

_FORMULA_PREFIX = re.compile("\\s*[=+\\-@\uff1d\uff0b\uff0d\uff20]")


def serialize_event(version: int, event: Event) -> dict[str, Any]:
    data = msgspec.to_builtins(event)
    del data["at"]
    return {"version": version, "type": event.get_type_name(), "at": format_timestamp(event.at), "data": data}


def format_header(format: Format) -> str:
    return format_csv([COLUMNS]) if format == "csv" else ""


def format_page(session: SqlSession, page: Sequence[Summary], format: Format) -> str:
    streams = load_streams(session, [summary.id for summary in page])
    entries = [
        (_build_record(summary, stream, read_revisions(session, stream.after)), stream)
        for summary in page
        if (stream := streams.get(summary.id))
    ]
    if format == "csv":
        return format_csv([record[name] for name in COLUMNS] for record, _ in entries)
    return "".join(f"{json.dumps(record | {'events': _serialize_events(stream)})}\n" for record, stream in entries)


def _build_record(summary: Summary, stream: Changeset[Any], revisions: list[Revision]) -> dict[str, object]:
    state = stream.after
    record = dict.fromkeys(COLUMNS) | {name: getattr(summary, name) for name in _SUMMARY_COLUMNS}
    if stream.events:
        record |= {"at": format_timestamp(summary.accepted_at), "updated_at": format_timestamp(stream.events[-1].at)}
    if isinstance(state, Outbound):
        record |= {"tags": state.intent.tags, "platform_ids": state.receipt.platform_ids if state.receipt else ()}
        record |= {"action": state.intent.action, "posted_at": _format_optional_time(state.posted_at)}
    elif isinstance(state, Inbound):
        record |= {"tags": (), "platform_ids": tuple(filter(None, [state.envelope.incoming.platform_id]))}
        record |= {"posted_at": _format_optional_time(state.envelope.incoming.timestamp)}
    else:
        return record
    body, current = state.message.body, get_current_revision(revisions)
    text = (isinstance(state, Outbound) and state.intent.describe_reaction()) or body.text
    record |= {"channel": summary.channel, "text": text, "attachments": _list_attachment_names(body)}
    if current is not None and current.action == "delete":
        record["deleted_at"] = format_timestamp(current.at)
    else:
        record["current_text"] = text if current is None else current.body.text
    return record | {"revisions": tuple(map(_serialize_revision, revisions))}


def _serialize_revision(revision: Revision) -> dict[str, object]:
    return {
        "id": revision.id,
        "action": revision.action,
        "status": revision.status,
        "applied": revision.is_applied,
        "at": format_timestamp(revision.at),
        "text": None if revision.action == "delete" else revision.body.text,
        "attachments": _list_attachment_names(revision.body),
    }


def _list_attachment_names(body: Body) -> tuple[str, ...]:
    return tuple(file.name for file in body.attachments)


def _format_optional_time(at: float | None) -> str | None:
    """A platform's timestamp can be any number."""
    return format_timestamp(at) if at and 0 < at < MAX_TIME else None


def _serialize_events(stream: Changeset[Any]) -> list[dict[str, object]]:
    """A replay orders the events of different messages by `at`, and several commits can share a millisecond."""
    first_version = stream.after.version - len(stream.events) + 1
    return [
        serialize_event(version, event) | {"at": format_timestamp(event.at, "microseconds")}
        for version, event in enumerate(stream.events, first_version)
    ]


def _format_cell(value: object) -> str:
    text = "\n".join(map(_format_item, value)) if isinstance(value, tuple) else "" if value is None else str(value)
    text = "\n".join(map(escape_control_characters, text.split("\n")))
    # A spreadsheet evaluates a cell that starts like a formula, quoted or not.
    return f"'{text}" if _FORMULA_PREFIX.match(text) else text


def _format_item(item: str | dict[str, object]) -> str:
    """A revision's text is quoted as in JSON, so that it takes one line and cannot imitate another revision."""
    if isinstance(item, str):
        return item
    description = f"{item['at']} {item['action']}{'' if item['applied'] else f' ({item["status"]})'}"
    return description if item["text"] is None else f"{description}: {json.dumps(item['text'], ensure_ascii=False)}"


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    csv.writer(buffer := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(map(_format_cell, row) for row in rows)
    return buffer.getvalue()
