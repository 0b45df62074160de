"""The passage of time, and the abstraction that makes the number of states finite.

`abstract_state` removes only what no later decision or invariant depends on, so a state and its abstraction have the
same steps, which lead to states with equal abstractions:

- An age is capped at the longest duration that it is compared with. An attempt with a known outcome has that age.
- A post's age matters only while its key can be requested again.
- An attempt's number only identifies it, so the attempts with a pending call or an open outcome are numbered from 1.
- A backoff is reduced to its remainder.
- A stream version is only compared for equality, so a call keeps only whether its version is current.
- Fields that no later decision reads are reset, such as the counters of a message that cannot be attempted again.
"""

from collections.abc import Callable
from functools import partial
from math import inf

from msgspec.structs import replace

from ...domain.capabilities import Capabilities
from ...domain.clock import Backoff
from ...domain.failure import Failure
from ...domain.live.events import PreviewCall
from ...domain.outbound.events import AttemptStarted
from ...domain.outbound.state import Outbound
from ...domain.outbound.unknown_outcome_policy import CRASHES_PER_ATTEMPT
from ...domain.receipt import ReceiptPart
from .bounds import LATE_ARRIVAL_TICKS, OPTIONS, Bounds
from .system_state import History, PendingCall, Post, Request, SystemState

type _AttemptMapper = Callable[[AttemptStarted], AttemptStarted]

_NO_ATTEMPT = AttemptStarted(0.0, 0, 0, 0.0, "", 0.0, "")
_ANY_FAILURE = Failure("unknown", "")


def advance_time(state: SystemState) -> SystemState:
    """Return `state` one tick later."""

    def shift_attempt(attempt: AttemptStarted) -> AttemptStarted:
        return move_call(attempt, attempt.at - 1)

    def shift_request(request: Request) -> Request:
        return replace(request, age=request.age + 1)

    def shift_call(call: PendingCall) -> PendingCall:
        action = call.action
        if isinstance(action.start_event, AttemptStarted):
            action = replace(action, start_event=shift_attempt(action.start_event))
        return replace(call, action=action, request=call.request and shift_request(call.request))

    message = _map_attempts(state.message, shift_attempt)
    backoff = message.backoff and replace(message.backoff, started_at=message.backoff.started_at - 1)
    return replace(
        state,
        message=replace(message, backoff=backoff),
        owner_call=state.owner_call and shift_call(state.owner_call),
        stale_calls=tuple(map(shift_call, state.stale_calls)),
        delayed_requests=tuple(map(shift_request, state.delayed_requests)),
        posts=tuple(replace(post, age=post.age + 1) for post in state.posts),
    )


def abstract_state(state: SystemState, capabilities: Capabilities, bounds: Bounds) -> SystemState:
    message, history = state.message, state.history
    key_ticks = 0.0 if capabilities.idempotency_window == inf else capabilities.idempotency_window
    # A retry must start `LATE_ARRIVAL_TICKS` before its key expires.
    max_age = max(LATE_ARRIVAL_TICKS, key_ticks - LATE_ARRIVAL_TICKS)
    can_attempt = message.status not in ("committing", "sent", "cancelled")
    has_open_attempt = message.status == "sending" or (can_attempt and message.unknown_outcome is not None)
    calls = (*state.stale_calls, state.owner_call) if state.owner_call else state.stale_calls
    requested_keys = [request.key for request in state.delayed_requests]
    requested_keys += [call.request.key for call in calls if call.request]
    pending_numbers = {start.number for call in calls if isinstance(start := call.action.start_event, AttemptStarted)}
    open_numbers = {attempt.number for attempt in _list_attempts(message)} if has_open_attempt else set()
    ranks = {number: rank for rank, number in enumerate(sorted(pending_numbers | open_numbers), 1)}

    def abstract_attempt(attempt: AttemptStarted) -> AttemptStarted:
        at = max(attempt.at, -max_age) if attempt.number in open_numbers else -max_age
        return replace(move_call(attempt, at), number=ranks[attempt.number])

    def abstract_part(part: ReceiptPart) -> ReceiptPart:
        return replace(part, attempt=ranks[part.attempt] if part.attempt in pending_numbers else 0)

    def abstract_post(post: Post) -> Post:
        can_be_requested = (can_attempt and post.index >= message.next_unit_index) or post.key in requested_keys
        age = min(post.age, key_ticks) if can_be_requested else key_ticks
        return post if age == post.age else replace(post, age=age)

    abstract_call = partial(_abstract_call, version=message.version, abstract_attempt=abstract_attempt)
    closed_attempt = replace(_NO_ATTEMPT, number=len(ranks))
    abstract_message = replace(
        _map_attempts(message, abstract_attempt if has_open_attempt else lambda _: closed_attempt),
        parts=tuple(map(abstract_part, message.parts)),
        duplicates=tuple(map(abstract_part, message.duplicates)),
    )
    is_order_decided = not (can_attempt or requested_keys)
    if is_order_decided:
        history = History(has_run_success_hook=history.has_run_success_hook, resent_indexes=history.resent_indexes)
    return SystemState(
        _reset_unread_fields(abstract_message, bounds, can_attempt=can_attempt),
        state.owner_call and abstract_call(state.owner_call),
        tuple(map(abstract_call, state.stale_calls)),
        state.journal_result if message.status == "sending" else None,
        state.delayed_requests,
        tuple(map(abstract_post, state.posts)),
        state.is_later_message_posted or is_order_decided,
        history,
    )


def _abstract_call(call: PendingCall, version: int, abstract_attempt: _AttemptMapper) -> PendingCall:
    action, request = call.action, call.request
    start_event = abstract_attempt(action.start_event) if isinstance(action.start_event, AttemptStarted) else None
    action = replace(
        action,
        # The result of a send is recorded at any version.
        version=int(start_event is None and action.version == version),
        permit_timeout=0.0,
        start_event=start_event,
        previous_parts=(),
        first_attempt_at=None,
        check=action.check and replace(action.check, first_call=_NO_ATTEMPT, last_call=_NO_ATTEMPT),
    )
    return PendingCall(action, request and replace(request, age=min(request.age, OPTIONS.timeout)), call.result)


def _reset_unread_fields(message: Outbound, bounds: Bounds, *, can_attempt: bool) -> Outbound:
    delay = 0.0 if message.backoff is None else message.backoff.get_remaining_seconds(0.0)
    if (failure := message.failure) is not None:
        failure = replace(failure, detail="") if message.status == "unknown_after_send" else _ANY_FAILURE
    message = replace(
        message,
        version=1,
        job=replace(message.job, enqueued_version=1),
        backoff=Backoff(0.0, delay) if delay > 0 else None,
        posted_at=0.0,
        # With `OPTIONS`, the backoff does not grow.
        consecutive_failures=min(message.consecutive_failures, 1),
        crashes=message.crashes if bounds.faults >= CRASHES_PER_ATTEMPT else 0,
        failure=failure,
    )
    if can_attempt:
        return message
    message = replace(message, consecutive_failures=0, counted_failures=0, crashes=0, resends=0, backoff=None)
    return replace(message, expires_at=inf, may_be_overtaken=False, needs_label=False)


def _list_attempts(message: Outbound) -> list[AttemptStarted]:
    first_attempt = None if message.unknown_outcome is None else message.unknown_outcome.first_attempt
    return [attempt for attempt in (first_attempt, message.attempt) if attempt is not None]


def move_call[C: AttemptStarted | PreviewCall](call: C, at: float) -> C:
    return replace(call, at=at, monotonic_time=at, deadline=at + call.deadline - call.at)


def _map_attempts(message: Outbound, map_attempt: _AttemptMapper) -> Outbound:
    if message.attempt is None:
        return message
    if (unknown_outcome := message.unknown_outcome) is not None:
        unknown_outcome = replace(unknown_outcome, first_attempt=map_attempt(unknown_outcome.first_attempt))
    return replace(message, attempt=map_attempt(message.attempt), unknown_outcome=unknown_outcome)
