"""Decides the checks that look for a unit or a preview whose post has an unknown outcome.

The first check starts at once. A message that it finds is there, but one that it misses can still arrive, so absence
counts only in a check that starts after the late-arrival window.

A platform without a history may need a placeholder to decide: see `adapters.support.id_search`. The adapter asks for
one, and the next check is recorded before it starts, like any call that can post. That check also deletes the
placeholder. If its outcome is unknown, the following checks wait for its late-arrival window, and look for it too.
"""

from msgspec.structs import replace

from ..actions import CallPlatform, Check, Observation, Policy, RecordedCall, Sleep
from ..event import Event
from ..failure import Failure
from ..receipt import Verdict
from . import events as e
from .reducers import CheckProgress
from .state import Outbound
from .unknown_outcome_policy import get_remaining_late_arrival_wait

MAX_PLACEHOLDERS = 6
"""For one unknown outcome. One is enough unless a placeholder is lost, or the chat has other unknown messages."""
EXTRA_PLACEHOLDERS_PER_LOSS = 4
"""A lost placeholder has to be read too, and the wait for its window adds candidates to the range."""
MAX_COUNTED_LOSSES = 6


def decide_check(
    state: Outbound,
    action: CallPlatform,
    calls: tuple[RecordedCall, RecordedCall],
    may_defer: bool,
    observation: Observation,
    policy: Policy,
) -> CallPlatform | Sleep:
    """Return `action` as the next check, or the wait before it. `calls` are the first and last that may have posted."""
    progress, now, options = state.check_progress or CheckProgress(), observation.now, policy.options
    lost_placeholders = progress.unconfirmed_placeholders
    first_call, last_call = calls[0], lost_placeholders[-1] if lost_placeholders else calls[1]
    delay = max(
        get_remaining_late_arrival_wait(call, now, observation.first_seen_at, options) for call in (*calls, last_call)
    )
    if delay > 0 and (progress.has_checked_early or lost_placeholders):
        return Sleep(delay)
    check = Check(first_call, last_call, delay <= 0, may_defer, progress.needs_placeholder, len(lost_placeholders))
    if not progress.needs_placeholder:
        return replace(action, check=check)
    start_event = e.PlaceholderStarted(now.wall, now.wall + options.timeout, now.monotonic_time, now.boot_id)
    return replace(action, check=check, start_event=start_event, version=action.version + 1)


def get_placeholder_limit(lost_placeholder_count: int) -> int:
    return MAX_PLACEHOLDERS + EXTRA_PLACEHOLDERS_PER_LOSS * min(lost_placeholder_count, MAX_COUNTED_LOSSES)


def has_unconfirmed_placeholder(state: Outbound, start_event: Event | None) -> bool:
    return state.check_progress is not None and start_event in state.check_progress.unconfirmed_placeholders[-1:]


def decide_on_result(
    state: Outbound, action: CallPlatform, result: Verdict | Failure, at: float
) -> tuple[list[Event], Verdict | Failure | None]:
    """Return the events that record the progress of a check, and its result if the caller has to act on that."""
    assert action.check is not None
    may_be_shown = isinstance(result, Failure) and result.is_ambiguous
    is_removed = not may_be_shown and has_unconfirmed_placeholder(state, action.start_event)
    events: list[Event] = [e.PlaceholderRemoved(at)] if is_removed else []
    if state.version != action.version:
        return events, None
    if isinstance(result, Verdict) and result.needs_placeholder:
        progress = state.check_progress or CheckProgress()
        limit = get_placeholder_limit(action.check.lost_placeholder_count)
        if progress.placeholder_count < limit:
            return [*events, e.CheckDeferred(at, result.detail, needs_placeholder=True)], None
        result = Verdict("unresolved", detail=f"{limit} placeholders were not enough", is_final=True)
    # The next check waits for the method's cooldown, and continues the search. `max_checks` must not end it.
    if isinstance(result, Failure) and result.is_method_scoped and result.retry_after and at < state.expires_at:
        return [*events, e.CheckDeferred(at, str(result))], None
    if action.check.is_settled or (isinstance(result, Verdict) and (result.outcome == "sent" or result.is_final)):
        return events, result
    return [*events, e.CheckDeferred(at, result.detail)], None
