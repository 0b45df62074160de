"""Decides an inbound event's next action. A handler attempt is counted before it runs."""

from typing import NamedTuple

from ..actions import (
    Action,
    Append,
    Done,
    EndTurn,
    MoveToDeadLetter,
    Observation,
    Policy,
    Query,
    ResumeHandler,
    RunHandler,
    Sleep,
)
from ..options import ChannelOptions
from . import commands, filters
from . import events as e
from .state import Inbound

INTERRUPT_POLL_SECONDS = 1.0
"""How often an event in backoff checks for a newer message that interrupts it."""


class Screening(NamedTuple):
    """The filters that can be applied only just before a handler runs."""

    drop_reason: e.DropReason | None
    has_handler: bool


class Batch(NamedTuple):
    """The queued events that join a turn: the rest of its album, or in `collect` mode its sender's next messages."""

    ids: tuple[str, ...] = ()
    is_addressed: bool = False
    """Whether one of them, or an item of the album that has left the queue, addresses the bot."""
    has_command: bool = False
    asker_id: str | None = None
    """The turn whose question another item of the album has answered."""


def decide_next_action(state: Inbound, observation: Observation, policy: Policy) -> Action:
    at, options, facts = observation.now.wall, policy.options, observation.facts
    if state.job.state != "ready":
        return Done()
    if state.cancelled_by is not None:
        return EndTurn(commands.complete_cancellation(state, at))
    if state.status == "waiting":
        return ResumeHandler()
    if state.status != "received":
        # The executor never asks while its own handler runs, so this handler's worker has stopped.
        return Append([commands.create_crash_event(at)])
    # An attempt that ends in the first crash was not isolated, so another handler may have caused that crash.
    is_first_crash = state.crashes == 1 and state.is_last_failure_crash
    if state.held_step or (state.counted_failures >= options.handler_attempts and not is_first_crash):
        return MoveToDeadLetter(commands.finish(state, e.DeadLettered(at)))
    if (delay := observation.get_remaining_seconds(state.backoff)) > 0 and not is_interruptible(state, options):
        return Sleep(delay)
    screening: Screening | None = facts.get("screening")
    if screening is None:
        return Query("screening")
    if screening.drop_reason is not None:
        return Append(commands.finish(state, e.Dropped(at, screening.drop_reason)))
    if is_interruptible(state, options):
        if "newer_message_id" not in facts:
            return Query("newer_message_id")
        if facts["newer_message_id"] is not None:
            return EndTurn(commands.finish(state, e.Interrupted(at, facts["newer_message_id"])))
        if delay > 0:
            return Sleep(min(delay, INTERRUPT_POLL_SECONDS))
    incoming = state.envelope.incoming
    is_burst = options.dispatch == "collect" and incoming.kind == "message" and screening.has_handler
    if (incoming.is_album_item or is_burst) and not (state.attempts or state.collected):
        batch: Batch | None = facts.get("batch")
        if batch is None:
            return Query("batch")
        if batch.asker_id is not None:
            return Append(commands.finish(state, e.Merged(at, batch.asker_id)))
        if incoming.is_album_item and filters.lacks_mention(incoming, options) and not batch.is_addressed:
            return Append(commands.finish(state, e.Dropped(at, "not_mentioned")))
        if batch.ids and (screening.has_handler or batch.has_command):
            return Append([e.Collected(at, batch.ids)])
    if not screening.has_handler:
        return Append(commands.finish(state, e.Dropped(at, "no_handler")))
    return RunHandler(is_isolated=state.crashes > 0 and commands.is_last_attempt(state, options))


def is_interruptible(state: Inbound, options: ChannelOptions) -> bool:
    return options.dispatch == "interrupt" and state.envelope.incoming.kind == "message"
