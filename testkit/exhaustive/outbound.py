"""The environment of one outbound message: its workers, the platform, the clock, an operator and the next message.

Every event comes from a production decider or command, and every aggregate from `Outbound.apply`. This module only
enumerates what can happen around them. A call takes three steps, between which anything else can happen: its start is
committed, the platform handles it, and its result is committed.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf
from typing import Any

from msgspec.structs import replace

from ...domain.actions import Append, CallPlatform, Done, Fact, Observation, Policy, Query, Render, RunHooks, Sleep
from ...domain.batch import Unit, get_unit_key
from ...domain.content import Body
from ...domain.event import Event
from ...domain.failure import CRASHED_BEFORE_WRITE, Failure
from ...domain.outbound import decider, operator_commands, retry_policy
from ...domain.outbound.intent import Intent
from ...domain.outbound.state import IntentRecorded, Outbound
from ...domain.receipt import ReceiptPart, Verdict
from ...domain.target import Target
from ..machines.environment import (
    BUSY,
    NO_RESPONSE,
    REJECTIONS,
    STREAM_ID,
    ChannelModel,
    create_changeset,
    create_policy,
)
from . import abstraction, invariants
from .bounds import LATE_ARRIVAL_TICKS, Bounds, Scenario
from .search import Step
from .system_state import NOW, CallResult, PendingCall, Post, Request, SystemState

DEADLINE_PASSED = Failure("transient", "the deadline passed before the request was written", not_posted=True)

INTENT = Intent("qa", "ann", Target("direct", "ann"), Body("text"), inf, required_hooks=("hook",))
OBSERVATION = Observation(NOW, 0.0, NOW, NOW, {})

type _Command = Callable[[Outbound, float, str], Sequence[Event]]
type Steps = Iterator[Step[SystemState]]


class _MissingHooks(ChannelModel):
    def satisfies(self, required_hooks: object) -> bool:
        return False


class OutboundModel:
    rejections: tuple[Failure, ...] = (BUSY, *REJECTIONS)

    def __init__(self, scenario: Scenario, bounds: Bounds) -> None:
        self._scenario = scenario
        self._bounds = bounds
        self._policy = create_policy(scenario.options, scenario.capabilities)
        self._policy_without_hooks = self._policy._replace(hooks=_MissingHooks())
        self._later_message = IntentRecorded(NOW.wall, INTENT).create_state("1" * len(STREAM_ID), 1)

    def create_initial_state(self) -> SystemState:
        return SystemState(IntentRecorded(NOW.wall, INTENT).create_state(STREAM_ID, 1))

    def abstract_state(self, state: SystemState) -> SystemState:
        return abstraction.abstract_state(state, self._scenario.capabilities, self._bounds)

    def check_invariants(self, state: SystemState) -> None:
        invariants.check_state(state)
        action = _decide(state, self._policy_without_hooks)
        assert isinstance(action, Sleep | Done), "P10: a worker without the producer's hooks processes the message"

    def is_terminal(self, state: SystemState) -> bool:
        is_active = state.owner_call or state.stale_calls or state.delayed_requests
        return state.message.job.state == "done" and not is_active

    def describe_step(self, label: str, after: SystemState) -> str:
        event_names = ", ".join(event.get_type_name() for event in after.last_events)
        return f"{label}: {event_names} ({after.message.status})" if event_names else label

    def iter_normal_steps(self, state: SystemState) -> Steps:
        job_state = state.message.job.state
        # Hooks have a partition of their own, so they can run during the owner's call.
        if job_state == "finalizing" or (job_state != "done" and state.owner_call is None):
            yield Step("the owner decides", partial(self._perform_next_action, state))
        yield from self._iter_call_steps(state)
        for request in state.delayed_requests:
            label = f"the delayed request for {_describe_request(request)} arrives"
            yield Step(label, partial(self._deliver_delayed_request, state, request))
        if self._can_advance_time(state):
            yield Step("one tick passes", partial(self._advance_time, state))
        if not state.is_later_message_posted and not self._blocks_later_message(state.message):
            yield Step("the next message is posted", partial(replace, state, is_later_message_posted=True))

    def _advance_time(self, state: SystemState) -> SystemState:
        return abstraction.advance_time(state)

    def _can_advance_time(self, state: SystemState) -> bool:
        """No request takes effect after its late-arrival window, and only a fault keeps the owner from writing one."""
        is_writing = state.owner_call is not None and state.owner_call.request is not None
        return not is_writing and all(request.age + 1 < LATE_ARRIVAL_TICKS for request in state.delayed_requests)

    def _blocks_later_message(self, message: Outbound) -> bool:
        partition = self._later_message.get_queue_placement().partition
        return message.job.state != "done" and message.get_queue_placement().partition == partition

    # The workers

    def _append(self, state: SystemState, events: Sequence[Event]) -> SystemState:
        history = state.history
        for event in events:
            history = invariants.record_in_history(state, history, event, self._scenario)
        message = create_changeset(state.message, events).after
        return replace(state, message=message, history=history, last_events=tuple(events))

    def _perform_next_action(self, state: SystemState) -> SystemState:
        message = state.message
        match action := _decide(state, self._policy):
            case Append():
                return self._append(state, action.events)
            case Render():
                return self._append(state, [retry_policy.create_batch_event(message, self._render(message), NOW.wall)])
            case RunHooks():
                if "after_send_success" in action.kinds:
                    state = replace(state, history=replace(state.history, has_run_success_hook=True))
                return self._append(state, [decider.decide_on_hook_results(message, (), NOW.wall)])
            case CallPlatform():
                return self._start_call(state, action)
        assert isinstance(action, Sleep | Done), f"error: unexpected action {action}"
        return state

    def _render(self, message: Outbound) -> list[Unit]:
        return [Unit(text=f"part {index}") for index in range(self._bounds.parts)]

    def _start_call(self, state: SystemState, action: CallPlatform) -> SystemState:
        assert action.start_event or action.operation != "send", "P1: a request is made without a committed attempt"
        if action.start_event is not None:
            state = self._append(state, [action.start_event])
        key = get_unit_key(state.message.id, action.unit)
        request = None if action.check else Request(action.unit, key, state.is_later_message_posted)
        return replace(state, owner_call=PendingCall(action, request), journal_result=None)

    def _iter_call_steps(self, state: SystemState) -> Steps:
        for worker, call in _iter_calls(state):
            if call.result is not None:
                yield Step(f"{worker} commits its result", partial(self._record_result, state, call))
            elif call.request is None:
                yield Step(f"the platform answers the lookup of {worker}", partial(_answer_lookup, state, call))
            elif self._is_past_deadline(call.request):
                yield Step(f"{worker} misses its deadline", partial(_set_result, state, call, DEADLINE_PASSED))
            else:
                label = f"the platform accepts {_describe_request(call.request)} from {worker}"
                yield Step(label, partial(self._accept_request, state, call))

    def _is_past_deadline(self, request: Request) -> bool:
        return request.age >= self._scenario.options.timeout

    def _get_result(self, call: PendingCall) -> object:
        return call.result

    def _record_result(self, state: SystemState, call: PendingCall) -> SystemState:
        events = decider.decide_on_result(state.message, call.action, self._get_result(call), OBSERVATION, self._policy)
        state = self._append(_replace_call(state, call, None), events)
        if isinstance(call.result, tuple) and state.message.live is None:
            recorded_ids = [part.platform_id for part in state.message.parts + state.message.duplicates]
            assert recorded_ids.count(call.result[0].platform_id) == 1, "P2: a receipt is not recorded exactly once"
        return state

    # The platform

    def _apply_request(self, state: SystemState, request: Request) -> tuple[SystemState, CallResult]:
        """Return the next state, and the platform's response."""
        for post in state.posts:
            if post.key == request.key and post.age < self._scenario.capabilities.idempotency_window:
                return state, (ReceiptPart(post.platform_id),)
        self._check_post(state, request)
        post = Post(request.unit.index, request.key, f"p{len(state.posts)}", request.unit.text)
        return replace(state, posts=(*state.posts, post)), (ReceiptPart(post.platform_id),)

    def _check_post(self, state: SystemState, request: Request) -> None:
        invariants.check_post(state, request, self._scenario)

    def _accept_request(self, state: SystemState, call: PendingCall, failure: Failure | None = None) -> SystemState:
        assert call.request is not None
        state, result = self._apply_request(state, call.request)
        return _set_result(state, call, failure or result)

    def _deliver_delayed_request(self, state: SystemState, request: Request) -> SystemState:
        remaining_requests = tuple(other for other in state.delayed_requests if other is not request)
        return self._apply_request(replace(state, delayed_requests=remaining_requests), request)[0]

    # Faults and commands

    def iter_faults(self, state: SystemState) -> Steps:
        for worker, call in _iter_calls(state):
            yield from self._iter_platform_faults(state, worker, call)
            yield from self._iter_crashes(state, worker, call)
        if state.owner_call is not None and len(state.stale_calls) + 1 < self._bounds.workers:
            stale_calls = (*state.stale_calls, state.owner_call)
            freeze = partial(replace, state, owner_call=None, stale_calls=stale_calls)
            yield Step("the owner freezes, and another worker takes over", freeze)
        message = state.message
        # Only the owner's decisions read the expiry time, so an earlier expiry has the same effect as one before them.
        if message.expires_at == inf and message.job.state == "ready" and state.owner_call is None:
            expire = partial(replace, state, message=replace(message, expires_at=NOW.wall))
            yield Step("the message expires", expire)

    def _iter_platform_faults(self, state: SystemState, worker: str, call: PendingCall) -> Steps:
        request = call.request
        if call.result is not None or (request is not None and self._is_past_deadline(request)):
            return
        yield Step(f"the request of {worker} is lost", partial(_set_result, state, call, NO_RESPONSE))
        if request is None:
            return
        for failure in self.rejections:
            label = f"the platform rejects {_describe_request(request)} from {worker} ({failure.kind})"
            yield Step(label, partial(_set_result, state, call, failure))
        label = f"the platform accepts {_describe_request(request)} from {worker}, and its response is lost"
        yield Step(label, partial(self._accept_request, state, call, NO_RESPONSE))
        label = f"the request of {worker} is delayed, and gets no response"
        yield Step(label, partial(_set_result, _delay_request(state, request), call, NO_RESPONSE))

    def _iter_crashes(self, state: SystemState, worker: str, call: PendingCall) -> Steps:
        crashed, request = _replace_call(state, call, None), call.request
        yield Step(f"{worker} crashes, and its journal is lost", partial(replace, crashed))
        if request is not None and not self._is_past_deadline(request):
            yield Step(f"{worker} crashes with its request in flight", partial(_delay_request, crashed, request))
        if state.message.status == "sending" and call.action.start_event == state.message.attempt:
            keep_journal = partial(replace, crashed, journal_result=call.result or CRASHED_BEFORE_WRITE)
            yield Step(f"{worker} crashes, and its journal is kept", keep_journal)

    def iter_commands(self, state: SystemState) -> Steps:
        message = state.message
        commands: dict[str, _Command] = {}
        if message.status in ("pending", "unknown_after_send", "failed"):
            commands["cancels the message"] = operator_commands.cancel
        if message.status == "failed":
            commands["retries the message"] = operator_commands.retry
        if message.status == "unknown_after_send":
            resolve = partial(operator_commands.resolve, attempt=message.attempts)
            commands["resends the part"] = partial(resolve, sent=False)
            if any(post.index == message.next_unit_index for post in state.posts):
                commands["resolves the part as sent"] = partial(resolve, sent=True)
        for label, command in commands.items():
            yield Step(f"an operator {label}", partial(self._run_command, state, command))

    def _run_command(self, state: SystemState, command: _Command) -> SystemState:
        return self._append(state, command(state.message, NOW.wall, "operator"))


def _decide(state: SystemState, policy: Policy) -> object:
    facts: dict[Fact, Any] = {
        "attempt_result": state.journal_result,
        "preview_result": None,
        "revisions": [],
        "overtaking_message_id": "later" if state.is_later_message_posted else None,
    }
    action = decider.decide_next_action(state.message, replace(OBSERVATION, facts=facts), policy)
    assert not isinstance(action, Query), f"error: unexpected action {action}"
    return action


def _describe_request(request: Request) -> str:
    unit = request.unit
    if unit.target_part is not None:
        return f"the {unit.action} of {unit.target_part.platform_id}"
    return f"part {unit.index}" if unit.index >= 0 else f"preview {-unit.index}"


def _iter_calls(state: SystemState) -> Iterator[tuple[str, PendingCall]]:
    if state.owner_call is not None:
        yield "the owner", state.owner_call
    for call in state.stale_calls:
        yield "a replaced worker", call


def _replace_call(state: SystemState, call: PendingCall, replacement: PendingCall | None) -> SystemState:
    if call is state.owner_call:
        return replace(state, owner_call=replacement)
    calls = (replacement if other is call else other for other in state.stale_calls)
    return replace(state, stale_calls=tuple(filter(None, calls)))


def _set_result(state: SystemState, call: PendingCall, result: CallResult) -> SystemState:
    return _replace_call(state, call, PendingCall(call.action, None, result))


def _delay_request(state: SystemState, request: Request) -> SystemState:
    return replace(state, delayed_requests=(*state.delayed_requests, request))


def _answer_lookup(state: SystemState, call: PendingCall) -> SystemState:
    key = get_unit_key(state.message.id, call.action.unit)
    parts = [ReceiptPart(post.platform_id) for post in state.posts if post.key == key and post.text is not None]
    return _set_result(state, call, Verdict("sent", (parts[-1],)) if parts else Verdict("not_sent"))
