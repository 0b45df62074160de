"""Keeps an unconfirmed edit from overwriting a later edit of the same message.

An edit with an unknown outcome is retried at once, although its first request can still take effect. A later edit of
that message is therefore deferred: it leaves the conversation's partition until that request's late-arrival window has
ended, and then enters it again at the back. Any revision that finds a deferred one is deferred behind it, so the
revisions of one message keep their order. The same rules apply among the reactions to one message.
"""

from collections.abc import Sequence

from ..actions import Action, Append, Observation, Sleep
from ..clock import ClockReading
from ..options import ChannelOptions
from . import events as e
from .state import Outbound
from .unknown_outcome_policy import get_remaining_late_arrival_wait

MIN_DELAY_SECONDS = 0.1
"""The delay of a revision that waits only for other revisions. It bounds the rate of repeated deferrals."""
MAX_POLL_SECONDS = 300.0


def decide_on_deferral(
    revision: Outbound, related_messages: Sequence[Outbound], now: ClockReading, options: ChannelOptions
) -> e.Deferred | None:
    """Return the event that defers `revision`, or None if it can be rendered `now`.

    `related_messages` are the message that it revises, and that message's other revisions.
    """
    waiting_numbers, previous = _list_waiting_numbers(related_messages), revision.deferral
    number = _get_sequence_number(revision, waiting_numbers)
    awaited_edits = () if previous is None else previous.awaited_edits
    if any(other < number for other in waiting_numbers):
        return e.Deferred(now.wall, MIN_DELAY_SECONDS, number, now.monotonic_time, now.boot_id, awaited_edits)
    if revision.intent.action == "delete":
        # A late edit cannot restore a deleted message.
        return None
    # The age of an attempt from another boot or machine is unknown, so only a completed deferral shows its expiry.
    expired_edits = set(awaited_edits).union(
        *(message.deferral.awaited_edits for message in related_messages if message.deferral and message.is_rendered)
    )
    delays = {
        edit_id: delay
        for message in related_messages
        if (attempt := message.unconfirmed_edit) is not None
        and (edit_id := f"{message.id}/{attempt.number}") not in expired_edits
        and (delay := get_remaining_late_arrival_wait(attempt, now, now, options)) > 0
    }
    if not delays:
        return None
    awaited_edits = (*awaited_edits, *delays)
    return e.Deferred(now.wall, max(delays.values()), number, now.monotonic_time, now.boot_id, awaited_edits)


def defer_until_posted(reaction: Outbound, related_reactions: Sequence[Outbound], now: ClockReading) -> e.Deferred:
    """Return the event that defers a reaction to a message that is not posted yet. The delay grows with its age."""
    number = _get_sequence_number(reaction, _list_waiting_numbers(related_reactions))
    delay = min(max((now.wall - reaction.accepted_at) / 2, MIN_DELAY_SECONDS), MAX_POLL_SECONDS)
    return e.Deferred(now.wall, delay, number, now.monotonic_time, now.boot_id, ())


def _list_waiting_numbers(messages: Sequence[Outbound]) -> list[int]:
    return [
        message.deferral.sequence_number
        for message in messages
        if message.deferral is not None and message.status == "pending" and not message.is_rendered
    ]


def _get_sequence_number(state: Outbound, waiting_numbers: Sequence[int]) -> int:
    return max(waiting_numbers, default=0) + 1 if state.deferral is None else state.deferral.sequence_number


def decide_next_action(state: Outbound, observation: Observation) -> Action:
    """Decide the next step of a job in the state `deferred`."""
    assert state.deferral is not None
    elapsed = observation.now.min_elapsed_since(state.deferral.clock_reading, observation.first_seen_at)
    delay = state.deferral.delay - elapsed
    return Sleep(delay) if delay > 0 else Append([e.DeferralEnded(observation.now.wall)])
