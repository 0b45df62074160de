"""Describes the step and question events of an inbound message, without digests, codes or whole results."""

from ...domain.event import Event
from ...domain.formatting import format_timestamp
from ...domain.inbound import events as e
from ...domain.inbound.state import Inbound

RESULT_EXCERPT_LENGTH = 80
MAX_LISTED_ITEMS = 5


def describe_turn_event(event: Event, state: Inbound | None) -> str | None:
    """Return None for an event of any other type. Without `state`, a question is identified only when it opens."""
    if isinstance(event, e.StepEvent):
        return ", ".join([event.name, *_list_step_details(event)])
    if isinstance(event, e.QuestionEvent):
        question = None if state is None else state.get_question(event.code)
        opened = event if isinstance(event, e.QuestionOpened) else question and question.opened
        name = f"question {opened.name.removeprefix(e.NAMED_PREFIX)}" if opened and opened.name else "question"
        return ", ".join([name, *_list_question_details(event)])
    return f"by {event.by}" if isinstance(event, e.CancellationRequested) else None


def _list_step_details(event: e.StepEvent) -> list[str]:
    details: list[str | bool | None] = []
    match event:
        case e.StepStarted(restored_at=float()):
            details = ["assumed, since it may have run after the restored backup was made"]
        case e.StepStarted():
            details = [event.number > 1 and f"attempt {event.number}", not event.is_idempotent and "not idempotent"]
        case e.StepCompleted():
            details = [f"result {_truncate(event.result)}", event.by and f"by {event.by}"]
        case e.StepFailed():
            retry = event.delay is not None and f"retry in {event.delay:.1f} s"
            details = [event.error, event.may_have_run and "it may have had its effect", retry]
        case e.StepCleared():
            details = [f"by {event.by}" if event.by else "reconcile found no effect"]
    return [detail for detail in details if isinstance(detail, str)]


def _list_question_details(event: e.QuestionEvent) -> list[str]:
    match event:
        case e.QuestionOpened():
            people = [f"for {_format_items(event.user_ids)}"] if event.user_ids else []
            return [f"in {event.address}", *people, _format_items(event.labels) or "any text"]
        case e.Asked():
            return [f"until {format_timestamp(event.expires_at)}"]
        case e.Answered(inbound_id=None):
            return ["timed out" if event.has_timed_out else "could not be sent"]
        case e.Answered():
            text = ("yes" if event.approved else "no") if event.text is None else event.text
            return [f'{event.sender.id if event.sender else "the person"} answered "{_truncate(text)}"']
    return []


def _format_items(items: tuple[str, ...]) -> str:
    omitted_count = len(items) - MAX_LISTED_ITEMS
    return " / ".join(items[:MAX_LISTED_ITEMS]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def _truncate(text: str) -> str:
    return text if len(text) <= RESULT_EXCERPT_LENGTH else f"{text[:RESULT_EXCERPT_LENGTH]}..."
