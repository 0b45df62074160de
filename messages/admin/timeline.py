"""A message's history, described for display. Every string in it is plain, untrusted text."""

import re
from collections.abc import Iterable, Iterator
from itertools import starmap
from typing import Any

import msgspec

from ...domain.batch import Unit
from ...domain.content import Body
from ...domain.event import Aggregate, Event, InitialEvent
from ...domain.failure import Failure
from ...domain.inbound.events import Answered, CancellationRequested, Dropped, Interrupted, ReplySuperseded
from ...domain.inbound.state import Inbound, InboundEnvelope, Received
from ...domain.live.events import FinalRecorded, PreviewEdited, PreviewStarted
from ...domain.outbound.events import DeliveryReported
from ...domain.outbound.intent import Intent
from ...domain.outbound.state import IntentRecorded, Outbound
from ...domain.receipt import ReceiptPart
from ...domain.search_filters import ListedStatus
from ...domain.tombstone import Tombstone
from ...domain.value import Value
from ...projections.message_index import Summary
from ...projections.message_index import get_listed_status as get_listed_status
from .attempts import Attempt, list_attempts
from .event_labels import TONES, Tone, get_label
from .revisions import Revision, get_current_revision
from .transcripts import SentReply
from .turn_details import describe_turn_event

EXCERPT_LENGTH = 40

type AnyMessage = Outbound | Inbound | Tombstone
"""The state of a message in either direction, or what remains of it after an erasure."""

# These match stored field names, not Python attribute names.
_HIDDEN_FIELDS = re.compile("at|anchor|ticks|clock|deadline|holder|behind|raw|kept|position|accepted_at")
_TEXT_FIELDS = re.compile("text|added")


class HistoryEntry(Value, frozen=True):
    """One event of a message: its number, its type's name, its time in Unix seconds, and its fields."""

    version: int
    type: str
    at: float
    event: Event


class Step(HistoryEntry, frozen=True):
    """One event of a `Timeline`, described for display."""

    words: str
    """The event's label."""
    details: str
    """The event's own fields, in one line."""
    tone: Tone
    status: ListedStatus
    """The message's status after this event."""
    by: str | None
    """The actor, if an operator caused this event."""
    text: str | None
    """The full text that this event records. For a live edit, the preview's text after it."""


class Timeline(Value, frozen=True):
    """The result of `State.timeline`."""

    state: AnyMessage
    steps: list[Step]
    cause: Summary | None
    """The message that this one replies to, revises or follows."""
    replies: list[SentReply]
    revisions: list[Revision]
    """Its edits and deletes, in the order accepted."""

    @property
    def current_revision(self) -> Revision | None:
        """The edit or delete that took effect last. None if the chat shows the original."""
        return get_current_revision(self.revisions)

    @property
    def attempts(self) -> list[Attempt]:
        """Each send attempt, with the platform's response."""
        return list_attempts(step.event for step in self.steps)


def iter_steps(id: str, history: Iterable[tuple[str, int, Event]]) -> Iterator[Step]:
    state: Aggregate | None = None
    for _, version, event in history:
        if state is not None:
            state = state.apply(event)
        elif isinstance(event, InitialEvent):
            state = event.create_state(id, version)
        assert isinstance(state, Outbound | Inbound | Tombstone)
        description = (get_label(event.TOPIC), describe_event(event, state), _get_tone(event))
        actor, text = _get_actor(event), _get_text(event, state)
        yield Step(version, event.get_type_name(), event.at, event, *description, get_listed_status(state), actor, text)


def describe_event(event: Event, state: AnyMessage | None = None) -> str:
    return describe_turn_event(event, state if isinstance(state, Inbound) else None) or _format_fields(event)


def _get_stored_fields(value: msgspec.Struct) -> dict[str, Any]:
    """Use the stored field names, which the `data` of an exported event also has."""
    return dict(zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True))


def _get_tone(event: Event) -> Tone:
    is_undeliverable = isinstance(event, DeliveryReported) and event.delivery == "undeliverable"
    return "bad" if is_undeliverable else TONES.get(event.TOPIC, "plain")


def _get_actor(event: Event) -> str | None:
    if isinstance(event, Dropped):
        return event.detail if event.reason == "dismissed" else None
    if isinstance(event, CancellationRequested):
        return event.by if event.is_dismissal else None
    # In these two events, `by` is a message id.
    return None if isinstance(event, Answered | Interrupted) else _get_stored_fields(event).get("by")


def _get_text(event: Event, state: AnyMessage) -> str | None:
    match event:
        case IntentRecorded() | FinalRecorded():
            return event.intent.body.text
        case Received():
            return event.envelope.incoming.body.text
        case ReplySuperseded():
            return event.body.text
        case PreviewStarted():
            return event.text
        case PreviewEdited() if isinstance(state, Outbound) and state.live is not None:
            return state.live.previews[event.preview_index].text
    return None


def _format_fields(struct: msgspec.Struct) -> str:
    fields = [(name, value) for name, value in _get_stored_fields(struct).items() if value not in (None, (), "")]
    visible = [(name, value) for name, value in fields if value is not False and not _HIDDEN_FIELDS.fullmatch(name)]
    return ", ".join(starmap(_format_field, visible))


def _format_field(name: str, value: object) -> str:
    match value:
        case Intent():
            key = "" if value.key is None else f", key {value.key}"
            if value.reaction is not None:
                return f"{value.action} {value.reaction.emoji} in {value.address}{key}"
            viewer = "" if value.body.visible_to is None else f", visible to {value.body.visible_to}"
            return f"{value.action} to {value.address}{viewer}{key}, {_format_field('body', value.body)}"
        case InboundEnvelope(incoming=incoming):
            kind = " ".join(filter(None, (incoming.kind, incoming.value)))
            sender = f" from {incoming.sender.id}" if incoming.sender else ""
            return f"{kind}{sender} in {value.address}, {_format_field('body', incoming.body)}"
        case Body():
            return ", ".join([format_excerpt(value.text), *(f"file {item.name}" for item in value.attachments)])
        case Failure():
            return str(value)
        case (Unit(), *others):
            return f"{len(others) + 1} units" if others else "1 unit"
        case ReceiptPart():
            return f"unit {value.index} has platform id {value.platform_id or '(none)'}"
        case msgspec.Struct():
            return f"{name} ({_format_fields(value)})"
        case float() if name in ("delay", "seconds"):
            return f"wait {value:.1f} s"
        case str() if _TEXT_FIELDS.fullmatch(name):
            return f"{name} {format_excerpt(value)}"
        case tuple():
            return ", ".join(_format_field(name, item) for item in value)
    return f"{name.replace('_', ' ')} {value}"


def format_excerpt(text: str, *, from_end: bool = False) -> str:
    if len(text) <= EXCERPT_LENGTH:
        return f'"{text}"'
    return f'"...{text[-EXCERPT_LENGTH:]}"' if from_end else f'"{text[:EXCERPT_LENGTH]}..."'
