"""One state of an inbound event and its environment, and the abstraction that makes their number finite."""

from typing import NamedTuple

from msgspec.structs import replace

from ...domain.clock import Backoff
from ...domain.inbound.questions import Question
from ...domain.inbound.state import Inbound
from ...domain.inbound.steps import Step
from ..machines.inbound import ANSWER_TIMEOUT_SECONDS

_PAST = -1.0


class InboundSystemState(NamedTuple):
    """The attributes of `InboundMachine` that its rules change."""

    state: Inbound
    clock: float
    running_attempt: int | None
    awaited_code: str | None
    stale_attempts: frozenset[int]
    failure_count: int
    ack_count: int
    is_crash_unattributed: bool
    is_isolated: bool
    is_dead_lettered: bool
    is_finished: bool
    may_be_acked: bool
    is_cancelled: bool
    deadlines: frozendict[str, float]
    expected_answers: frozendict[str, bool]
    withdrawn_codes: frozenset[str]
    step_calls: tuple[tuple[str, int], ...]
    expected_results: frozendict[str, str]
    possibly_run_steps: frozenset[str]
    held_step: str | None
    wording: int
    """The wording in which the handler asks its question."""
    last_events: tuple[str, ...]
    """The event types of the step that led here, for the text of a counterexample."""


def abstract_state(system: InboundSystemState) -> InboundSystemState:
    """Set the clock to 0, and number the latest attempt 2 and all earlier ones 1.

    A deadline is either past or a full timeout away, because backoffs are much shorter than that timeout.
    """
    state = system.state

    def renumber(attempt: int) -> int:
        return 2 if attempt == state.attempts else 1

    def shift(deadline: float) -> float:
        return ANSWER_TIMEOUT_SECONDS if deadline > system.clock else _PAST

    abstract = replace(
        state,
        version=1,
        job=replace(state.job, enqueued_version=1),
        attempts=2 if state.attempts else 0,
        error=None,
        backoff=Backoff(0.0, 1.0) if state.backoff and state.backoff.seconds else None,
        questions=tuple(
            _abstract_question(question, shift(question.opened.expires_at)) for question in state.questions
        ),
        steps=frozendict({name: _abstract_step(step) for name, step in state.steps.items()}),
    )
    return system._replace(
        state=abstract,
        clock=0.0,
        running_attempt=system.running_attempt and renumber(system.running_attempt),
        stale_attempts=frozenset(map(renumber, system.stale_attempts)),
        is_isolated=system.is_isolated and system.running_attempt is not None,
        deadlines=frozendict({code: shift(deadline) for code, deadline in system.deadlines.items()}),
        step_calls=tuple(sorted((name, renumber(attempt)) for name, attempt in system.step_calls)),
        last_events=(),
    )


def _abstract_question(question: Question, deadline: float) -> Question:
    opened, answer = replace(question.opened, at=0.0, expires_at=deadline), question.answer
    return replace(question, opened=opened, answer=answer and replace(answer, at=0.0))


def _abstract_step(step: Step) -> Step:
    completion = step.completion and replace(step.completion, at=0.0)
    failure = replace(step.failure, at=0.0) if step.failure and step.status == "failed" else None
    return Step(replace(step.start, at=0.0, number=1), step.status, completion, failure)
