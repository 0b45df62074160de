"""The steps of one inbound event. Each calls a rule of `InboundMachine`, which also has the invariants."""

from collections.abc import Callable, Iterator
from functools import partial

from ...domain.inbound.state import Inbound
from ...store.changeset import Changeset
from ..machines.inbound import ANSWER_TIMEOUT_SECONDS, IDEMPOTENT_STEP, USER_ID, InboundMachine
from .bounds import HANDLER_ATTEMPTS, Bounds, InboundScenario
from .inbound_state import InboundSystemState, abstract_state
from .search import Step

type Steps = Iterator[Step[InboundSystemState]]


class _Machine(InboundMachine):
    wording = 0
    last_events: tuple[str, ...] = ()

    def record(self, changeset: Changeset[Inbound]) -> None:
        super().record(changeset)
        self.last_events += tuple(event.get_type_name() for event in changeset.events)

    def crash(self) -> None:
        self.step_calls = tuple(call for call in self.step_calls if call[1] != self.running_attempt)
        self.end_handler_attempt("dies")

    def reword_question(self) -> None:
        self.wording = 1 - self.wording


class InboundModel:
    """The handler makes one call at a time, but is otherwise arbitrary: each attempt can do anything in any order."""

    def __init__(self, scenario: InboundScenario, bounds: Bounds) -> None:
        self._scenario = scenario
        self._bounds = bounds
        self._machine = _Machine()
        self._machine.receive(scenario.ack, HANDLER_ATTEMPTS)
        self._initial_state = self._save()

    def create_initial_state(self) -> InboundSystemState:
        return self._initial_state

    def abstract_state(self, state: InboundSystemState) -> InboundSystemState:
        return abstract_state(state)

    def check_invariants(self, state: InboundSystemState) -> None:
        machine = self._restore(state)
        for invariant in machine.setup_state().invariants:
            invariant.function(machine)

    def is_terminal(self, state: InboundSystemState) -> bool:
        return state.state.job.state == "done" and not state.step_calls

    def describe_step(self, label: str, after: InboundSystemState) -> str:
        return f"{label}: {', '.join(after.last_events)} ({after.state.status})" if after.last_events else label

    def iter_normal_steps(self, state: InboundSystemState) -> Steps:
        step, machine = partial(self._create_step, state), self._machine
        if self._restore(state).can_start_attempt:
            yield step("the owner decides", machine.start_handler_attempt)
        if state.state.job.state == "scheduled":
            yield step("the question expires", machine.expire_awaited_question)
        elif state.awaited_code is not None and not state.is_cancelled:
            yield step("the handler resumes", machine.stop_waiting)
        if _is_between_calls(state):
            yield from self._iter_handler_steps(state)
        if state.is_cancelled and _is_interruptible(state):
            yield step("the handler is interrupted", machine.end_handler_attempt, "is_interrupted")
        for index, (name, attempt) in enumerate(state.step_calls):
            worker = "the owner" if attempt == state.running_attempt else "a replaced worker"
            yield step(f"the step {name} returns to {worker}", machine.end_step_call, index, "returns")
        for index in range(len(state.deadlines)):
            yield step(f"the person approves question {index + 1}", machine.answer, index, True, USER_ID)
            yield step(f"the person declines question {index + 1}", machine.answer, index, False, USER_ID)
            yield step(f"another person approves question {index + 1}", machine.answer, index, True, "eve")
        if any(deadline > state.clock for deadline in state.deadlines.values()):
            yield step("the time to answer passes", machine.pass_time, ANSWER_TIMEOUT_SECONDS + 1)

    def _iter_handler_steps(self, state: InboundSystemState) -> Steps:
        step, machine = partial(self._create_step, state), self._machine
        yield step("the handler returns", machine.end_handler_attempt, "returns")
        if self._scenario.ack == "manual":
            yield step("the handler acks", machine.ack)
        if state.is_cancelled:
            return
        if self._scenario.asks:
            yield step(f"the handler asks in wording {state.wording + 1}", machine.ask, "1", state.wording)
        for name in ("refund", IDEMPOTENT_STEP):
            yield step(f"the handler reaches the step {name}", machine.run_step, name, False)
            if name in state.possibly_run_steps and all(name != other for other, _ in state.step_calls):
                yield step(f"the handler reaches the step {name}, which has not run", machine.run_step, name, True)

    def iter_faults(self, state: InboundSystemState) -> Steps:
        step, machine = partial(self._create_step, state), self._machine
        if state.running_attempt is not None:
            yield step("the owner crashes", machine.crash)
            if _has_own_call(state) and len(state.step_calls) < self._bounds.workers:
                yield step("the owner freezes, and is replaced", machine.end_handler_attempt, "dies")
        elif state.deadlines and not state.is_finished:
            yield step("the handler's question is reworded", machine.reword_question)
        if _is_between_calls(state):
            yield step("the handler raises", machine.end_handler_attempt, "raises")
            yield step("the owner shuts down", machine.end_handler_attempt, "is_handed_over")
        for index, (name, _) in enumerate(state.step_calls):
            yield step(f"the step {name} raises", machine.end_step_call, index, "raises")
            yield step(f"the step {name} is rejected", machine.end_step_call, index, "is_rejected")
        yield step("another message cancels the turn", machine.cancel_turn)

    def iter_commands(self, state: InboundSystemState) -> Steps:
        step, machine = partial(self._create_step, state), self._machine
        yield step("an operator retries the event", machine.retry)
        yield step("an operator dismisses the event", machine.dismiss)
        yield step("an operator resolves the step as completed", machine.resolve_step, True)
        yield step("an operator reruns the step", machine.resolve_step, False)

    def _create_step[*Ts](
        self, state: InboundSystemState, label: str, rule: Callable[[*Ts], None], *arguments: *Ts
    ) -> Step[InboundSystemState]:
        def perform() -> InboundSystemState:
            self._restore(state).last_events = ()
            rule(*arguments)
            return self._save()

        return Step(label, perform)

    def _save(self) -> InboundSystemState:
        return InboundSystemState._make(getattr(self._machine, name) for name in InboundSystemState._fields)

    def _restore(self, state: InboundSystemState) -> _Machine:
        vars(self._machine).update(state._asdict())
        self._machine.reset_observation()
        return self._machine


def _has_own_call(state: InboundSystemState) -> bool:
    return any(attempt == state.running_attempt for _, attempt in state.step_calls)


def _is_interruptible(state: InboundSystemState) -> bool:
    return state.running_attempt is not None and not _has_own_call(state)


def _is_between_calls(state: InboundSystemState) -> bool:
    return _is_interruptible(state) and state.awaited_code is None
