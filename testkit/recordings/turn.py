"""What the recording shows about one inbound event."""

from itertools import islice

from msgspec.structs import replace

from ...domain.inbound import events as e
from ...domain.inbound import questions
from ...domain.inbound.incoming import Incoming
from ...domain.inbound.state import Inbound
from ...domain.live.events import FinalRecorded
from ...domain.outbound.state import Outbound
from .ledger import Stream, get_end_time

_ENGINE_DROP_REASONS = ("own_message", "failure_echo", "unsupported")


class RecordedTurn:
    def __init__(self, stream: Stream) -> None:
        self.state: Inbound = stream.after
        self.id, self.address = self.state.id, self.state.envelope.address
        self.position = stream.positions[0]
        self.ended_at = get_end_time(stream)
        start_times = (event.at for event in stream.events if isinstance(event, e.HandlerStarted))
        retraction_count = sum(isinstance(event, e.HandedOver) and event.is_retraction for event in stream.events)
        self.started_at = next(islice(start_times, retraction_count, None), self.ended_at)
        self.is_interrupted = self.state.is_dismissed or any(
            isinstance(event, e.Interrupted) for event in stream.events
        )
        self.was_retried = any(isinstance(event, e.Retried) for event in stream.events)
        self.replayed: Inbound | None = None
        """The event's latest state in the replay."""
        self.boundary_count = 0
        self._step_starts = [event for event in stream.events if isinstance(event, e.StepStarted)]
        self.asked_times = self._list_asked_times(stream) if self.state.questions else []
        """When each question outside a step was first opened, and when the chat showed it."""

    def _list_asked_times(self, stream: Stream) -> list[tuple[float, float]]:
        waits = (event for event in reversed(stream.events) if isinstance(event, e.Asked | e.Answered))
        shown_times, times = {event.code: event.at for event in waits}, dict[str, tuple[float, float]]()
        for opened in (question.opened for question in self.state.questions):
            if opened.name.removeprefix(e.NAMED_PREFIX).rpartition("/")[0] not in self.state.steps:
                times.setdefault(opened.name or opened.code, (opened.at, shown_times.get(opened.code, opened.at)))
        return list(times.values())

    @property
    def is_replayable(self) -> bool:
        """False if the turn is unfinished, or if no handler or filter of the bot decided its outcome."""
        state = self.state
        if state.dropped in _ENGINE_DROP_REASONS or (state.dropped == "dismissed" and not state.attempts):
            return False
        return state.job.state == "done" or state.wait_deadline is not None

    @property
    def depends_on_timing(self) -> bool:
        state, incoming = self.state, self.state.envelope.incoming
        is_related = state.questions or state.merged_into or state.dropped or state.envelope.bypasses_queue
        return bool(self.is_interrupted or is_related or incoming.is_album_item)

    @property
    def is_running(self) -> bool:
        """Whether the replay has work left for it that needs no answer."""
        return self.replayed is None or self.replayed.job.state == "ready"

    def list_member_ids(self) -> list[str]:
        """Return the other events that the handler received: those collected into the turn, and its answers."""
        answers = (question.answer for question in self.state.questions if question.answer)
        return [*self.state.collected, *(answer.inbound_id for answer in answers if answer.inbound_id)]

    def is_in_step(self, at: float) -> bool:
        """Return whether a step was running at that time. A replay does not repeat what its function did."""
        for start in self._step_starts:
            step = self.state.steps[start.name]
            if start.at <= at <= (outcome.at if (outcome := step.completion or step.failure) else self.ended_at):
                return True
        return False

    def may_omit(self, message: Stream) -> bool:
        """Return whether the replay need not produce `message`, which the recording attributes to this turn."""
        state: Outbound = message.after
        if not state.has_content:
            return False
        # A step can open a status line that the handler later completes as its reply.
        at = next((event.at for event in message.events if isinstance(event, FinalRecorded)), state.accepted_at)
        is_later = at > self.ended_at and self.state.job.state == "done"
        return is_later or self.is_interrupted or self.is_in_step(at)

    def is_obsolete_notice(self, message: Outbound) -> bool:
        """Return whether `message` is the failure notice of a dead letter that an operator retried with success."""
        return self.was_retried and self.state.status != "dead_letter" and message.intent.key == f"{self.id}:notice"

    def translate_answer(self, answer: Inbound, lag_seconds: float) -> Incoming:
        """Return the event of `answer`, with the code that the same question has in the replay."""
        incoming, recorded = answer.envelope.incoming, self.state.questions
        if lag_seconds and incoming.timestamp is not None:
            # A text that is dated before its question is no answer.
            incoming = replace(incoming, timestamp=incoming.timestamp + lag_seconds)
        answer_ids = [question.answer and question.answer.inbound_id for question in recorded]
        index = answer_ids.index(answer.id) if answer.id in answer_ids else None
        if index is None or self.replayed is None or (coded := questions.parse_coded_answer(incoming)) is None:
            return incoming
        for replayed_index, question in enumerate(self.replayed.questions):
            # Format 1 recorded no name.
            name = recorded[index].opened.name
            if question.is_open and (question.opened.name == name if name else replayed_index == index):
                text = questions.format_coded_answer(coded.word, question.opened.code)
                if incoming.kind == "action":
                    return replace(incoming, value=text)
                if question.opened.code != coded.code:
                    return replace(incoming, body=replace(incoming.body, text=text))
        return incoming
