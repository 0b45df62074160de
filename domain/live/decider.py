"""Decides the preview calls of a live message, and the cleanup after it has ended.

Every call that changes a preview is recorded before it is made. A call whose result is never recorded leaves an
unconfirmed post or edit in `Live`, and cleanup resolves it once its response has arrived or its late-arrival window has
passed. A cleanup task is idempotent, so if the message changes during its call, the task is not recorded as finished
and is decided again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..actions import FINAL, Action, Append, CallPlatform, Observation, Operation, Policy, Query, Sleep
from ..batch import Unit
from ..event import Event
from ..failure import Failure
from ..outbound import reconciliation
from ..outbound import unknown_outcome_policy as recovery
from ..outbound.result import is_finished
from ..outbound.state import Outbound
from ..receipt import ReceiptPart, Verdict
from . import events as e
from .state import Live, Preview

_BEING_REVISED = Failure("transient", "an edit or a delete of the message is in progress", not_posted=True)
_CANNOT_RECONCILE = Failure("not_found", "this channel does not support reconciliation", not_posted=True)
_DISCARDED = Failure("not_found", "the previews were discarded when the message failed", not_posted=True)


class PreviewUpdate(NamedTuple):
    """One change to one preview."""

    preview_index: int
    """An index equal to the number of previews posts a new one."""
    unit: Unit
    has_content: bool = True
    stream_text: str | None = None
    """For a preview in the platform's native stream: the text that it shows now."""
    progress: str | None = None
    revision_attempt_count: int | None = None


def get_live(state: Outbound) -> Live:
    assert state.live is not None
    return state.live


def create_preview_call(
    state: Outbound,
    update: PreviewUpdate,
    observation: Observation,
    policy: Policy,
    operation: Operation = "update_preview",
) -> CallPlatform:
    live, now = get_live(state), observation.now
    index, unit, has_content, stream_text, progress, attempt_count = update
    header = (now.wall, live.call_count + 1, now.wall + policy.options.timeout, now.monotonic_time, now.boot_id)
    unit = _create_preview_unit(unit, live.call_count + 1)
    event: e.PreviewCall
    if index == len(live.previews):
        event = e.PreviewStarted(*header, unit.text, has_content, stream_text is not None, progress)
    else:
        prefix_length = _get_common_prefix_length(live.previews[index].text, unit.text)
        suffix = unit.text[prefix_length:]
        event = e.PreviewEdited(*header, index, prefix_length, suffix, has_content, progress, attempt_count)
        unit = replace(unit, action="edit", target_part=live.previews[index].part)
    previous_parts = tuple(preview.part for preview in live.previews[:index])
    timeout = policy.options.expire_after
    return CallPlatform(operation, unit, state.version + 1, timeout, FINAL, event, previous_parts, None, stream_text)


def decide_on_discarded_previews(state: Outbound, at: float) -> e.PreviewsAbandoned | None:
    """Abandon a retried batch that edits a discarded preview. Its deletion can take effect after the edit."""
    live = get_live(state)
    if not live.reused_preview_count or state.doubtful:
        return None
    retained_parts = (None, *(preview.part for preview in live.previews))
    is_valid = all(unit.target_part in retained_parts for unit in state.units[state.next_unit_index :])
    return None if is_valid else e.PreviewsAbandoned(at, _DISCARDED)


def decide_next_action(state: Outbound, observation: Observation, policy: Policy) -> Action:
    """Decide the next step of a job in the state `cleanup`."""
    live = get_live(state)
    if (delay := observation.get_remaining_seconds(live.cleanup_backoff)) > 0:
        return Sleep(delay)
    match live.cleanup_task:
        case "delete":
            # No preview's key has the fallback suffix, so with it the stream version makes a unique key.
            part = live.parts_to_delete[0]
            unit = Unit(part.kind, action="delete", target_part=part, index=-state.version, fallback=True)
            return CallPlatform("delete_preview", unit, state.version, policy.options.expire_after)
        case "mark_interrupted":
            unit = Unit("text", policy.unit_rules.append_interrupted_marker(live.previews[live.marker_index].text))
            update = PreviewUpdate(live.marker_index, unit)
            return create_preview_call(state, update, observation, policy, "interrupt_preview")
        case "reapply_edit":
            return _decide_reapplication(state, observation, policy)
    return _decide_reconciliation(state, observation, policy)


def decide_on_result(
    state: Outbound, action: CallPlatform, result: Any, observation: Observation, policy: Policy
) -> list[Event]:
    at, failure = observation.now.wall, result if isinstance(result, Failure) else None
    events: list[Event] = []
    if isinstance(call := action.start_event, e.PreviewCall):
        if not _is_result_recorded(get_live(state), call, result):
            event = e.PreviewFailed(at, call.number, failure) if failure else e.PreviewShown(at, call.number, result)
            events.append(event)
    elif action.operation == "repost_preview" and failure is None and result:
        # The retry may be the call that posted it, so this is recorded even if the message has changed.
        events.append(e.PreviewShown(at, -action.unit.index, replace(result[0], kind="text")))
    is_stale = state.version != action.version or state.job.state != "cleanup"
    is_reapplied = failure is None and isinstance(call, e.PreviewEdited) and call.revision_attempt_count is not None
    if is_stale or is_reapplied or (events and state.apply(events[0]).job.state != "cleanup"):
        return events
    return [*events, _finish_or_retry(state, _create_finished_event(state, action, result, at), observation, policy)]


def _is_result_recorded(live: Live, call: e.PreviewCall, result: object) -> bool:
    """A result is decided on again after a commit with an unknown outcome, which may have recorded it."""
    has_new_id = isinstance(result, ReceiptPart) and result.platform_id not in (None, *live.posted_ids)
    return not live.expects_result(call.number) and not has_new_id


def _decide_reapplication(state: Outbound, observation: Observation, policy: Policy) -> Action:
    """Write the correct content again: after a late response, and once no earlier edit can take effect."""
    previews, at = get_live(state).previews, observation.now.wall
    delay, index = min(
        (_get_reapplication_delay(preview, observation, policy), index)
        for index, preview in enumerate(previews)
        if preview.needs_reapplication
    )
    if delay > 0:
        return Sleep(delay)
    preview = previews[index]
    revisions: Sequence[Outbound] | None = observation.facts.get("revisions")
    if revisions is None:
        return Query("revisions")
    # A revision runs in another partition. If one has started since the reapplication, that may have overwritten it.
    attempt_count = sum(revision.attempts for revision in revisions)
    reapplication = preview.reapplication if preview.is_confirmed else None
    if reapplication is not None and reapplication.revision_attempt_count == attempt_count:
        return Append([_create_settled_event(state, index, None, at)])
    if not all(map(is_finished, revisions)):
        event = _create_settled_event(state, index, _BEING_REVISED, at)
        return Append([_finish_or_retry(state, event, observation, policy)])
    messages = [state, *revisions] if state.status == "sent" else []
    applied_units = [
        unit
        for message in messages
        for unit in message.units[: message.next_unit_index]
        if unit.target_part is not None and unit.target_part.platform_id == preview.part.platform_id
    ]
    if not applied_units:
        update = PreviewUpdate(index, Unit("text", preview.text), revision_attempt_count=attempt_count)
        return create_preview_call(state, update, observation, policy, "interrupt_preview")
    if applied_units[-1].action == "delete":
        return Append([e.PreviewSettled(at, None, index)])
    update = PreviewUpdate(index, replace(applied_units[-1], prepared=None), revision_attempt_count=attempt_count)
    return create_preview_call(state, update, observation, policy)


def _get_reapplication_delay(preview: Preview, observation: Observation, policy: Policy) -> float:
    if preview.may_be_overwritten:
        return 0.0
    return max(
        recovery.get_remaining_late_arrival_wait(edit, observation.now, observation.first_seen_at, policy.options)
        for edit in preview.unconfirmed_edits
    )


def _create_settled_event(state: Outbound, index: int, failure: Failure | None, at: float) -> e.PreviewSettled:
    preview = get_live(state).previews[index]
    return e.PreviewSettled(at, failure, index, preview.may_be_overwritten and bool(preview.unconfirmed_edits))


def _decide_reconciliation(state: Outbound, observation: Observation, policy: Policy) -> Action:
    """Find a preview whose post has an unknown outcome: in a call journal, by a search or by an idempotent retry."""
    live, options = get_live(state), policy.options
    post, at = live.unconfirmed_posts[0], observation.now.wall
    if "preview_result" not in observation.facts:
        return Query("preview_result")
    match observation.facts["preview_result"]:
        case Failure(is_ambiguous=False) as failure if post.number not in live.reposted_numbers:
            return Append([e.PreviewFailed(at, post.number, failure)])
        case (part,):
            return Append([e.PreviewShown(at, post.number, part)])
    unit = _create_preview_unit(Unit("text", post.text), post.number)
    action = CallPlatform("reconcile_preview", unit, state.version, options.expire_after, first_attempt_at=post.at)
    if policy.capabilities.reconcile:
        may_defer = live.cleanup_failures == 0 and options.max_attempts > 1
        return reconciliation.decide_check(state, action, (post, post), may_defer, observation, policy)
    if post.native or not recovery.is_within_idempotency_window(
        post.clock_reading, observation.now, policy.capabilities, options
    ):
        return Append([e.PreviewSought(at, _CANNOT_RECONCILE, post.number)])
    if post.number not in live.reposted_numbers:
        return Append([e.PreviewRepostStarted(at, post.number)])
    return replace(action, operation="repost_preview")


def _create_finished_event(state: Outbound, action: CallPlatform, result: Any, at: float) -> e.CleanupFinished:
    live, failure = get_live(state), result if isinstance(result, Failure) else None
    if action.operation == "delete_preview":
        return e.PreviewRemoved(at, failure, live.parts_to_delete[0].platform_id)
    if isinstance(action.start_event, e.PreviewEdited):
        if live.cleanup_task == "mark_interrupted":
            return e.PreviewMarked(at, failure)
        return _create_settled_event(state, action.start_event.preview_index, failure, at)
    post = live.unconfirmed_posts[0]
    if isinstance(result, Verdict) and result.outcome == "unresolved":
        detail = f"reconciliation was unresolved: {result.detail}"
        failure = Failure("unknown" if result.is_final else "transient", detail, not_posted=True)
    parts = () if failure else result.parts if isinstance(result, Verdict) else result
    preview_parts = tuple(replace(part, kind="preview" if post.native else "text") for part in parts)
    return e.PreviewSought(at, failure, post.number, preview_parts)


def _finish_or_retry(state: Outbound, event: e.CleanupFinished, observation: Observation, policy: Policy) -> Event:
    failure, failure_count = event.failure, get_live(state).cleanup_failures
    if failure is None or not (failure.is_retryable or failure.is_ambiguous):
        return event
    if failure_count + 1 >= policy.options.max_attempts:
        return event
    return e.CleanupRetryScheduled(event.at, failure, policy.options.compute_backoff(failure_count, observation.jitter))


def _create_preview_unit(unit: Unit, call_number: int) -> Unit:
    """Preview indexes count down from -1, which keeps their idempotency keys apart from the final's."""
    return replace(unit, index=-call_number, fallback=False)


def _get_common_prefix_length(old_text: str, new_text: str) -> int:
    # Usually only the last few characters differ, and comparing the rest in one call is far quicker.
    start = max(0, len(old_text) - 64)
    if not new_text.startswith(old_text[:start]):
        start = 0
    end = min(len(old_text), len(new_text))
    return next((index for index in range(start, end) if old_text[index] != new_text[index]), end)
