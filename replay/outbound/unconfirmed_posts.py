"""Finds the calls of a message that may have posted something whose platform id the ledger does not have.

A search by id sees such a post as an own message that nothing accounts for, exactly like the one that it looks for.
"""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from ...adapters.call import Call, UnconfirmedPost
from ...adapters.support.id_search import DATE_TOLERANCE_SECONDS
from ...domain.actions import RecordedCall
from ...domain.event import Event
from ...domain.event_registry import fold
from ...domain.live import events as live
from ...domain.outbound import events as e
from ...domain.outbound.state import Outbound
from ...domain.relation import Reply

RECEIPT_TYPES = (e.PartRecorded, e.Found, e.LateReceiptRecorded, e.ReceiptAmended, e.DuplicateRecorded)

type PostingCall = e.AttemptStarted | live.PreviewStarted


class _Post(NamedTuple):
    call: PostingCall
    text: str
    is_repeatable: bool = False


def compute_window_end(call: RecordedCall, settle_seconds: float) -> float:
    """Return the monotonic time at which the late-arrival window of `call` ends."""
    return call.monotonic_time + call.deadline - call.at + settle_seconds


def iter_unconfirmed_posts(
    state: Outbound, events: Sequence[Event], call: Call, known_ids: Container[str | None], settle_seconds: float
) -> Iterator[UnconfirmedPost]:
    """Yield those of `state`, whose stream is `events`, that the search of `call` can meet.

    A receipt counts only if its id is in `known_ids`, which may have been read before `events`.
    """
    assert call.check is not None
    relation, first_call = state.intent.relation, call.check.first_call
    if ((relation.thread if isinstance(relation, Reply) else None) or state.target.thread) != call.thread:
        return
    for post in _list_posts(state.id, events, known_ids):
        window_end = compute_window_end(post.call, settle_seconds)
        # A message that is dated before `first_call` is never taken for the unit. Dates are rounded.
        is_older = window_end + 2 * DATE_TOLERANCE_SECONDS < first_call.monotonic_time
        if not (is_older and post.call.boot_id == first_call.boot_id) and not _is_searched_for(state, post, call):
            yield UnconfirmedPost(post.text, _is_abandoned(state, events, post, call))


def _list_posts(id: str, events: Sequence[Event], known_ids: Container[str | None]) -> list[_Post]:
    attempts: dict[int, _Post] = {}
    previews: dict[int, _Post] = {}
    state = fold(id, None, events[:1])
    assert isinstance(state, Outbound)
    for event in events[1:]:
        before, state = state, state.apply(event)
        match event:
            case e.AttemptStarted() if state.unit.action == "send":
                attempts[event.number] = _Post(event, state.unit.text, state.unit.is_idempotent)
            case e.RetryScheduled() | e.Failed() | e.UnitSkipped() | e.RepeatRuledOut() | live.PreviewsAbandoned():
                if before.status == "sending":  # The platform rejected the attempt.
                    attempts.pop(before.attempts, None)
            case e.ProvedNotSent() if before.unknown_outcome is not None:
                first_number = before.unknown_outcome.first_attempt.number
                attempts = {number: post for number, post in attempts.items() if number < first_number}
            case _ if isinstance(event, RECEIPT_TYPES) and event.parts[0].platform_id in known_ids:
                attempts.pop(event.parts[0].attempt, None)
            case live.PreviewStarted() if not event.native:
                previews[event.number] = _Post(event, event.text)
            case live.PreviewShown() if event.part is not None and event.part.platform_id in known_ids:
                previews.pop(event.number, None)
            case live.PreviewFailed() if not event.failure.is_ambiguous:
                previews.pop(event.number, None)
            case live.PreviewSought() if not event.failure and all(
                part.platform_id in known_ids for part in event.parts
            ):
                previews.pop(event.number, None)
    return [*attempts.values(), *previews.values()]


def _is_searched_for(state: Outbound, post: _Post, call: Call) -> bool:
    index = post.call.unit if isinstance(post.call, e.AttemptStarted) else -post.call.number
    return (state.id, index) == (call.message_id, call.unit.index)


def _is_abandoned(state: Outbound, events: Sequence[Event], post: _Post, call: Call) -> bool:
    """Return whether the search of `call` may take `post` for its own, because nothing else will use it."""
    assert call.check is not None
    if isinstance(post.call, e.AttemptStarted):
        # A placeholder is abandoned once a later attempt has posted the one that becomes the message.
        attempts = [part.attempt for part in state.parts if part.index == post.call.unit]
        return post.is_repeatable and any(attempt > post.call.number for attempt in attempts)
    assert state.live is not None
    number, is_own = post.call.number, state.id == call.message_id
    if not call.is_preview:
        # Another message's cleanup would delete it, and so would a stalled worker's late receipt.
        return is_own and any(isinstance(event, live.PreviewFailed) and event.number == number for event in events)
    if is_own:
        return state.live.in_flight_call != post.call
    # Of two cleanups, the one with the earlier preview goes first, so that they do not take the same message.
    is_earlier = (post.call.at, state.id) < (call.check.first_call.at, call.message_id)
    if post.call in state.live.unconfirmed_posts:
        return not (is_earlier and state.job.state == "cleanup")
    return post.call in state.live.unmatched_posts
