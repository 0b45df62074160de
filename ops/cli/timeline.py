"""Formats a message's timeline and the event feed, as text or JSON."""

import json
from collections.abc import Sequence

from ...domain.formatting import format_timestamp
from ...domain.outbound.state import Outbound
from ...messages.admin.event_labels import get_label
from ...messages.admin.export import serialize_event
from ...messages.admin.queries import FeedEntry
from ...messages.admin.timeline import Step, Timeline, describe_event, format_excerpt
from ...messages.admin.transcripts import SentReply
from . import output

_STYLES = {"plain": "", "good": "green", "warning": "yellow", "bad": "red"}


def print_steps(steps: Sequence[Step], *, indent: int = 0, elapsed: bool = False) -> None:
    """With `elapsed`, times are relative to the first event."""

    def format_time(step: Step) -> str:
        return f"+{step.at - steps[0].at:.3f} s" if elapsed else format_timestamp(step.at)

    rows = [(step.version, format_time(step), step.type.replace("_", " "), _describe_step(step)) for step in steps]
    styles = [_STYLES[step.tone] for step in steps]
    output.print_table(("#", "AT", "EVENT", "DESCRIPTION"), rows, styles=styles, indent=indent)


def serialize_step(step: Step) -> dict[str, object]:
    fields = {name: getattr(step, name) for name in ("words", "status", "by", "text")}
    return serialize_event(step.version, step.event) | fields


def format_feed_entry(entry: FeedEntry, as_json: bool) -> str:
    event = entry.event
    if as_json:
        fields = {"position": entry.position, "id": entry.stream, "topic": entry.topic, "version": entry.version}
        return json.dumps(fields if event is None else fields | serialize_event(entry.version, event))
    if event is None:
        return f"{entry.position}  {entry.stream}  {entry.topic} cannot be read"
    description = ": ".join(filter(None, (get_label(entry.topic), describe_event(event))))
    return f"{entry.position}  {format_timestamp(event.at)}  {entry.stream}  {description}"


def serialize_links(timeline: Timeline) -> dict[str, object]:
    replies = [
        {"id": reply.result.id, "status": reply.result.status, "platform_ids": _get_platform_ids(reply)}
        for reply in timeline.replies
    ]
    current = None
    if revision := timeline.current_revision:
        current = {
            "id": revision.id,
            "action": revision.action,
            "at": format_timestamp(revision.at),
            "text": revision.body.text,
        }
    return {"cause": _get_cause_id(timeline), "replies": replies, "revision": current}


def print_links(timeline: Timeline) -> None:
    if revision := timeline.current_revision:
        change = "deleted" if revision.action == "delete" else f"edited to {format_excerpt(revision.body.text)}"
        output.print_lines("", f"{change} at {format_timestamp(revision.at)}, by the message {revision.id}")
    if cause_id := _get_cause_id(timeline):
        output.print_lines("", f"caused by {cause_id}")
    if rows := [
        (reply.result.id, reply.result.status, ", ".join(_get_platform_ids(reply)) or "-", format_excerpt(reply.text))
        for reply in timeline.replies
    ]:
        output.print_lines("")
        output.print_table(("CAUSED", "STATUS", "PLATFORM IDS", "TEXT"), rows)


def _describe_step(step: Step) -> str:
    if step.type == "preview_edited" and step.text is not None:
        return f"{step.words}: the text is {format_excerpt(step.text, from_end=True)}"
    return f"{step.words}: {step.details}" if step.details else step.words


def _get_cause_id(timeline: Timeline) -> str | None:
    return timeline.state.intent.cause if isinstance(timeline.state, Outbound) else None


def _get_platform_ids(reply: SentReply) -> tuple[str, ...]:
    return reply.result.receipt.platform_ids if reply.result.receipt else ()
