"""Drives one inbound event through its decider, and compares its state with what its handlers and users did.

The exhaustive check calls the same rules, and stores the machine's attributes between them, so each is immutable.
"""

from functools import partial
from typing import get_args

from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule

from ...domain.actions import Append, EndTurn, MoveToDeadLetter, ResumeHandler, RunHandler
from ...domain.event import Event
from ...domain.ids import derive_id
from ...domain.inbound import commands, decider, questions, steps
from ...domain.inbound import events as e
from ...domain.inbound.incoming import Incoming
from ...domain.inbound.state import Inbound, InboundEnvelope, Received
from ...domain.message import Sender
from ...domain.options import AckPolicy, ChannelOptions
from ...store.changeset import Changeset
from .base import DeciderMachine
from .environment import STREAM_ID, create_policy

USER_ID = "ann"
ANSWER_TIMEOUT_SECONDS = 100.0
IDEMPOTENT_STEP = "model"

_indexes = st.integers(0, 3)
_step_names = st.sampled_from(["refund", "refund", IDEMPOTENT_STEP])


class InboundMachine(DeciderMachine[Inbound]):
    def __init__(self) -> None:
        super().__init__()
        self.running_attempt: int | None = None
        """The attempt whose handler is running."""
        self.awaited_code: str | None = None
        """The code of the question that it waits for."""
        self.stale_attempts: frozenset[int] = frozenset()
        self.failure_count = self.ack_count = 0
        self.is_crash_unattributed = False
        """The last failure is a crash during an attempt that was not isolated."""
        self.is_isolated = self.is_dead_lettered = False
        self.is_finished = self.may_be_acked = self.is_cancelled = False
        self.deadlines: frozendict[str, float] = frozendict()
        """By the code of each question that was opened."""
        self.expected_answers: frozendict[str, bool] = frozendict()
        self.step_calls: tuple[tuple[str, int], ...] = ()
        """The name and the handler attempt of each call in flight. It can outlast that attempt."""
        self.expected_results: frozendict[str, str] = frozendict()
        self.possibly_run_steps: frozenset[str] = frozenset()
        """The steps that are not idempotent, and that nothing has shown to be without effect."""
        self.held_step: str | None = None
        self.withdrawn_codes: frozenset[str] = frozenset()

    @property
    def can_start_attempt(self) -> bool:
        return self.running_attempt is None and self.state.job.state == "ready"

    def record(self, changeset: Changeset[Inbound]) -> None:
        super().record(changeset)
        self.ack_count += sum(isinstance(event, e.Acked) for event in changeset.events)

    @initialize(ack_policy=st.sampled_from(get_args(AckPolicy.__value__)), max_attempts=st.integers(1, 3))
    def receive(self, ack_policy: AckPolicy, max_attempts: int) -> None:
        self.ack_policy, self.policy = ack_policy, create_policy(ChannelOptions(handler_attempts=max_attempts))
        arrival = InboundEnvelope("qa", "bot", USER_ID, USER_ID, Incoming("1", "message"), ack_policy)
        self.record(Changeset.create_stream(STREAM_ID, Received(self.clock, arrival)))
        if ack_policy in ("immediate", "after_record"):
            self.ack()

    @rule(seconds=st.sampled_from([1.0, ANSWER_TIMEOUT_SECONDS + 1]))
    def pass_time(self, seconds: float) -> None:
        self.advance_clock(seconds)

    # The worker

    @precondition(lambda self: self.can_start_attempt)
    @rule()
    def start_handler_attempt(self) -> None:
        screening = decider.Screening(None, has_handler=True)
        decide = partial(self.get_next_action, decider.decide_next_action, screening=screening)
        while isinstance(action := decide(), Append | ResumeHandler):
            self.append(*action.events if isinstance(action, Append) else [e.HandedOver(self.clock)])
        if self.is_cancelled:
            assert type(action) is EndTurn, "P12: a cancelled turn continues"
            self._finish(*action.events)
            return
        assert self.state.counted_failures == self.failure_count, "P2: attempts are miscounted"
        if self.held_step or self._has_no_attempts_left():
            assert isinstance(action, MoveToDeadLetter), "P2: a handler runs after its last attempt"
            self.is_dead_lettered = True
            self._finish(*action.events)
        else:
            assert isinstance(action, RunHandler) and not self.is_finished, f"P2: unexpected action {action}"
            self.running_attempt, self.is_isolated = self.state.attempts + 1, action.is_isolated
            self.append(commands.start_handler(self.state, self.clock, "worker"))

    @precondition(lambda self: self.running_attempt is not None)
    @rule(ending=st.sampled_from(["raises", "dies", "is_handed_over", "returns", "is_interrupted"]))
    def end_handler_attempt(self, ending: str) -> None:
        assert self.running_attempt is not None
        state, attempt, at = self.state, self.running_attempt, self.clock
        if ending == "dies":
            if self.awaited_code is None:
                self.failure_count += 1
                self.is_crash_unattributed = not self.is_isolated
        elif ending == "raises":
            self.failure_count += 1
            self.is_crash_unattributed = False
            failed = commands.create_failure_event(state, at, "error", self.policy.options, 0.5)
            self.append(*commands.decide_on_handler_result(state, attempt, failed))
        elif ending == "is_handed_over":
            self.append(*commands.decide_on_handler_result(state, attempt, e.HandedOver(at)))
        else:
            event = e.Handled(at) if ending == "returns" else e.Interrupted(at, "newer")
            may_ack = (self.ack_policy, ending) != ("manual", "returns")
            self._finish(*commands.decide_on_handler_result(state, attempt, event), may_ack=may_ack)
        self._forget_attempt()

    @precondition(lambda self: self.can_start_attempt)
    @rule()
    def fail_next_attempt(self) -> None:
        """Combines several steps, so that examples reach the last attempt."""
        self.start_handler_attempt()
        if self.running_attempt is not None:
            self.end_handler_attempt("raises")
            self.start_handler_attempt()

    # The handler

    @precondition(lambda self: self.running_attempt is not None)
    @rule()
    def ack(self) -> None:
        self.may_be_acked = True
        self.append(*commands.ack(self.state, self.clock))

    @rule()
    def nack(self) -> None:
        self.append(*commands.nack(self.state, self.clock, "not yet"))

    @precondition(lambda self: self.running_attempt is not None and self.awaited_code is None)
    @rule(name=st.sampled_from(["1", "2"]), wording=st.integers(0, 1))
    def ask(self, name: str, wording: int) -> None:
        fingerprint = derive_id(name, str(wording))[: questions.CODE_LENGTH]
        deadline = self.clock + ANSWER_TIMEOUT_SECONDS
        candidate = e.QuestionOpened(self.clock, fingerprint, name, fingerprint, "qa:chat", deadline, (USER_ID,))
        if (question := questions.find_reusable_question(self.state, candidate, has_diverged=False)) is None:
            earlier_codes = {earlier.opened.code for earlier in self.state.questions if earlier.opened.name == name}
            self.withdrawn_codes |= earlier_codes - self.expected_answers.keys()
            self.append(*questions.open_question(self.state, candidate))
            question = self.state.questions[-1]
            assert question.opened.code not in self.deadlines, "P12: two questions have one code"
            self.deadlines |= {question.opened.code: deadline}
        code = question.opened.code
        assert code not in self.withdrawn_codes, "P2: the handler gets a question that nobody can answer"
        if code not in self.expected_answers:
            self.awaited_code = code
            assert question.opened.fingerprint == fingerprint, "P12: the handler awaits the answer to another wording"
        elif self.expected_answers[code]:
            assert question.opened.fingerprint == fingerprint, "P12: the handler gets the approval of another wording"
        self.append(*questions.wait_for_answer(question, self.clock))

    @precondition(lambda self: self.can_start_attempt)
    @rule()
    def reword_question(self) -> None:
        """Combines several rules, so that examples reach a withdrawn question."""
        for wording in (0, 1):
            self.start_handler_attempt()
            if self.running_attempt is None:
                return
            self.ask("1", wording)
            if wording == 0:
                self.end_handler_attempt("is_handed_over")

    @precondition(lambda self: self.awaited_code is not None)
    @rule()
    def stop_waiting(self) -> None:
        assert self.awaited_code is not None
        if self.state.job.state == "scheduled":
            self.expire_awaited_question()
        self.append(*commands.end_wait(self.state, self.clock))
        self.awaited_code = None

    @precondition(lambda self: self.state.job.state == "scheduled")
    @rule()
    def expire_awaited_question(self) -> None:
        deadline = self.state.wait_deadline
        assert deadline is not None, "P2: a scheduled event has no deadline"
        self.clock = max(self.clock, deadline)
        expired_codes = {code for code, at in self.deadlines.items() if at <= self.clock} - self.withdrawn_codes
        self.expected_answers = frozendict.fromkeys(expired_codes, False) | self.expected_answers
        self.append(*questions.expire_questions(self.state, self.clock))

    # Its steps

    @precondition(lambda self: self.running_attempt is not None)
    @rule(name=_step_names, is_cleared_by_callback=st.booleans())
    def run_step(self, name: str, is_cleared_by_callback: bool) -> None:
        assert self.running_attempt is not None
        if (call := (name, self.running_attempt)) in self.step_calls:
            return
        is_idempotent = name == IDEMPOTENT_STEP
        match steps.choose_step_action(self.state.steps.get(name), is_idempotent=is_idempotent):
            case "run":
                assert name not in self.expected_results, "P12: a completed step runs again"
                assert name not in self.possibly_run_steps, "P12: a step that is not idempotent runs twice"
                self.append(*steps.start_step(self.state, e.StepStarted(self.clock, name, 1, "", is_idempotent)))
                self.step_calls += (call,)
                self.possibly_run_steps |= set() if is_idempotent else {name}
            case "reconcile":
                assert name in self.possibly_run_steps, "P12: a step with a known outcome is reconciled"
                if is_cleared_by_callback:
                    self.possibly_run_steps -= {name}
                    self.append(e.StepCleared(self.clock, name))
                else:
                    self.held_step = name
                    self.append(e.StepHeld(self.clock, name))
                    self._forget_attempt()

    @precondition(lambda self: self.step_calls)
    @rule(index=_indexes, ending=st.sampled_from(["returns", "raises", "is_rejected"]))
    def end_step_call(self, index: int, ending: str) -> None:
        index %= len(self.step_calls)
        name, attempt = self.step_calls[index]
        self.step_calls = self.step_calls[:index] + self.step_calls[index + 1 :]
        if ending == "returns":
            result = '"later"' if name in self.expected_results else '"first"'
            self.expected_results = frozendict({name: result}) | self.expected_results
            if self.held_step == name and self._is_dead_letter():
                self._reopen()
            self.held_step = None if self.held_step == name else self.held_step
            self.append(*steps.complete_step(self.state, e.StepCompleted(self.clock, name, result)))
        elif attempt == self.running_attempt and name not in self.expected_results:
            if ending == "is_rejected":
                self.possibly_run_steps -= {name}
            self.append(e.StepFailed(self.clock, name, "error", may_have_run=name in self.possibly_run_steps))

    @precondition(lambda self: self.can_start_attempt)
    @rule(ending=st.sampled_from(["dies", "raises"]), is_cleared_by_callback=st.booleans())
    def interrupt_refund(self, ending: str, is_cleared_by_callback: bool) -> None:
        """Combines several rules, so that examples reach a held step and a cleared step."""
        for is_first_attempt in (True, False):
            self.start_handler_attempt()
            if self.running_attempt is None:
                return
            self.run_step("refund", is_cleared_by_callback)
            if is_first_attempt and self.running_attempt is not None:
                self.end_handler_attempt(ending)

    # Users and operators

    @precondition(lambda self: self.deadlines)
    @rule(index=_indexes, approved=st.booleans(), user_id=st.sampled_from([USER_ID, USER_ID, "eve", None]))
    def answer(self, index: int, approved: bool, user_id: str | None) -> None:
        code, deadline = list(self.deadlines.items())[index % len(self.deadlines)]
        is_open = self.clock <= deadline and code not in self.withdrawn_codes
        if user_id == USER_ID and is_open and not (self.is_finished or self.is_cancelled):
            self.expected_answers = frozendict({code: approved}) | self.expected_answers
        click = Incoming("press", "action", sender=None if user_id is None else Sender(user_id))
        question, word = self.state.get_question(code), "yes" if approved else "no"
        if question and (answer := questions.create_answer(question.opened, click, "press", self.clock, word)):
            self.append(*questions.record_answer(self.state, answer))

    @precondition(lambda self: self.state.attempts)
    @rule()
    def cancel_turn(self) -> None:
        self.is_cancelled |= not self.is_finished
        self.append(*commands.request_cancellation(self.state, self.clock, "stop"))

    @precondition(lambda self: self.state.attempts)
    @rule()
    def retry(self) -> None:
        is_dead_letter = self._is_dead_letter()
        events = self.try_command(commands.retry)
        assert bool(events) == is_dead_letter, "retry must succeed exactly for a dead letter"
        if events:
            self._reopen()
            self.append(*events)

    @precondition(lambda self: self.state.steps)
    @rule(has_run=st.booleans())
    def resolve_step(self, has_run: bool) -> None:
        name = self.held_step if self._is_dead_letter() else None
        events = self.try_command(partial(steps.resolve_step, has_run=has_run, attempt=self.state.attempts))
        assert bool(events) == bool(name), "resolve must succeed exactly for a dead letter with a held step"
        if events and name:
            self.possibly_run_steps -= {name}
            self.expected_results |= {name: "null"} if has_run else {}
            self._reopen()
            self.append(*events)

    @precondition(lambda self: self.state.attempts)
    @rule()
    def dismiss(self) -> None:
        if events := self.try_command(commands.dismiss):
            is_running = self.running_attempt is not None and self.awaited_code is None
            assert not is_running, "an event is dismissed while its handler runs"
            if isinstance(events[0], e.CancellationRequested):
                self.append(*events)
                action = self.get_next_action(decider.decide_next_action)
                assert isinstance(action, EndTurn), "a dismissed event continues"
                events, self.running_attempt, self.awaited_code = list(action.events), None, None
            self._finish(*events)

    def _is_dead_letter(self) -> bool:
        return self.is_finished and self.is_dead_lettered and not self.state.dropped

    def _reopen(self) -> None:
        self.is_finished, self.is_dead_lettered, self.failure_count, self.held_step = False, False, 0, None
        self.withdrawn_codes = frozenset(self.deadlines.keys() - self.expected_answers.keys())

    def _forget_attempt(self) -> None:
        assert self.running_attempt is not None
        self.stale_attempts |= {self.running_attempt}
        self.running_attempt = self.awaited_code = None

    def _has_no_attempts_left(self) -> bool:
        return self.failure_count >= self.policy.options.handler_attempts and not self.is_crash_unattributed

    def _finish(self, *events: Event, may_ack: bool = True) -> None:
        self.is_finished = True
        self.may_be_acked |= may_ack
        self.append(*events)

    # Invariants

    @invariant()
    def check_job_is_done_when_finished(self) -> None:
        assert (self.state.job.state == "done") == self.is_finished, f"P2: the job is {self.state.job.state}"

    @invariant()
    def check_stale_attempt_has_no_effect(self) -> None:
        """Until the next attempt starts, a worker that has lost its lease can still record its own outcome."""
        for attempt in self.stale_attempts if self.running_attempt is not None or self.is_finished else ():
            events = commands.decide_on_handler_result(self.state, attempt, e.Handled(self.clock))
            assert not events, "P6: a stale attempt decides the outcome"

    @invariant()
    def check_single_ack_follows_policy(self) -> None:
        assert self.ack_count == self.state.acked == self.may_be_acked, "P6: an ack is early, missing or repeated"

    @invariant()
    def check_only_first_valid_answer_counts(self) -> None:
        answers = {
            question.opened.code: question.answer.approved for question in self.state.questions if question.answer
        }
        assert answers == self.expected_answers, "P12: an invalid answer is recorded"

    @invariant()
    def check_first_step_result_is_kept(self) -> None:
        results = {name: step.completion.result for name, step in self.state.steps.items() if step.completion}
        assert results == self.expected_results, "P12: a step's result is lost or replaced"
