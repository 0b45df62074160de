"""Plans the addition or removal of a reaction, from the earlier reactions to the same message.

Reactions to one message share a tag, and run in a partition apart from the conversation's messages. They are deferred
as revisions are, so that an unconfirmed one cannot undo a later one.
"""

from functools import partial
from typing import NamedTuple

from ...domain.batch import Unit
from ...domain.clock import ClockReading
from ...domain.event import Event
from ...domain.failure import Failure
from ...domain.options import ChannelOptions
from ...domain.outbound import events as e
from ...domain.outbound.deferral import decide_on_deferral, defer_until_posted
from ...domain.outbound.intent import format_reaction_tag
from ...domain.outbound.result import is_finished
from ...domain.outbound.retry_policy import create_batch_event
from ...domain.outbound.state import Outbound
from ...domain.receipt import Action, ReceiptPart
from ...projections import receipt_index
from ...projections.search import Search, search
from ...store import stream_reader
from ...store.sql import SqlSession
from ..delivery_store import DeliveryStore
from .revision_history import cancel_message

MAX_RELATED_REACTIONS = 200
"""Older reactions to the same message are not read."""
_UNSENT_STATUSES = ("failed", "pending")


class _ReactionHistory(NamedTuple):
    part: ReceiptPart | None
    """The platform message to react to. None if it is not posted."""
    related_reactions: tuple[Outbound, ...] = ()
    may_be_posted_later: bool = False


async def plan_reaction(state: Outbound, store: DeliveryStore, now: ClockReading, options: ChannelOptions) -> Event:
    """Return `BatchRendered`, or the `Deferred`, `Suppressed` or `Failed` event that says why there is no batch."""
    intent = state.intent
    assert intent.reaction is not None
    history = await store.read(partial(_read_history, state=state))
    if history is None:  # A direct send has no ledger.
        history = _ReactionHistory(intent.target_parts[0])
    if (part := history.part) is None and not history.may_be_posted_later:
        detail = f"{intent.reacted_message_id} is not in the chat, or has no platform id"
        return e.Failed(now.wall, Failure("not_found", detail, not_posted=True))
    if part is None:
        return defer_until_posted(state, history.related_reactions, now)
    if deferred := decide_on_deferral(state, history.related_reactions, now, options):
        return deferred
    related, emoji, is_removal = history.related_reactions, intent.reaction.emoji, intent.action == "remove_reaction"
    if any(other.id == intent.removal_id and (other.is_rendered or is_finished(other)) for other in related):
        # A stalled worker recorded this after recovery had released the removal.
        return e.Suppressed(now.wall, "its turn has ended")
    earlier = [other for other in related if _is_earlier_reaction(other, part)]
    with_same_emoji = [other for other in earlier if _get_emoji(other) == emoji]
    for other in earlier:
        # An operator's retry puts it behind this reaction, which its remaining units would then undo.
        if other.status in _UNSENT_STATUSES and _conflicts_with(other, emoji, intent.action):
            await cancel_message(store, now.wall, "a later reaction", other, _UNSENT_STATUSES)
    additions = [other for other in with_same_emoji if other.intent.action == "add_reaction"]
    if is_removal and additions and not any(other.parts or other.doubtful for other in additions):
        return e.Suppressed(now.wall, "the reaction was never added")
    units = [Unit(text=emoji, action=intent.action, target_part=part)]
    if is_removal and (remaining := [other for other in _list_shown_emoji(earlier) if other != emoji]):
        # Where a bot has one reaction at a time, a removal clears whichever is shown.
        units.append(Unit(text=remaining[-1], action="add_reaction", target_part=part))
    return create_batch_event(state, units, now.wall)


def _read_history(session: SqlSession, state: Outbound) -> _ReactionHistory:
    intent, may_be_posted_later = state.intent, False
    part, message_id = next(iter(intent.target_parts), None), intent.reacted_message_id
    if message_id is None:
        assert part is not None and part.platform_id is not None
        message_id = receipt_index.find_message_ids(session, intent.target.id, part.platform_id).get(intent.channel)
    elif isinstance(message := stream_reader.load_states(session, [message_id]).get(message_id), Outbound):
        part = next((shown for shown in message.shown_parts if shown.platform_id), None)
        may_be_posted_later = not is_finished(message)
    subject_ids = filter(None, (message_id, None if part is None else part.platform_id))
    queries = [
        Search(
            channel=intent.channel,
            tag=format_reaction_tag(intent.channel, intent.target, id),
            newest_first=True,
            limit=MAX_RELATED_REACTIONS,
        )
        for id in subject_ids
    ]
    ids = [summary.id for query in queries for summary in search(session, query) if summary.id != state.id]
    others = stream_reader.load_states(session, ids)
    related = [other for id in reversed(ids) if isinstance(other := others.get(id), Outbound) and other.intent.reaction]
    return _ReactionHistory(part, tuple(related), may_be_posted_later)


def _is_earlier_reaction(reaction: Outbound, part: ReceiptPart) -> bool:
    """The parts of one message share a tag, so a rendered reaction may be for another part."""
    if not reaction.units:
        return is_finished(reaction)
    return (target := reaction.units[0].target_part) is not None and target.platform_id == part.platform_id


def _conflicts_with(reaction: Outbound, emoji: str, action: Action) -> bool:
    """Return whether the unsent `reaction` changes `emoji` next, or would reverse `action` on it in a later unit."""
    if not reaction.is_rendered:
        return _get_emoji(reaction) == emoji
    next_unit, *later_units = reaction.units[reaction.next_unit_index :]
    return next_unit.text == emoji or any(unit.text == emoji and unit.action != action for unit in later_units)


def _get_emoji(state: Outbound) -> str:
    assert state.intent.reaction is not None
    return state.intent.reaction.emoji


def _list_shown_emoji(reactions: list[Outbound]) -> list[str]:
    """Return the emoji that `reactions` have added, and cannot have removed, oldest first."""
    shown: list[str] = []
    applied = (
        reaction
        for reaction in reactions
        if reaction.parts or (reaction.doubtful and reaction.intent.action == "remove_reaction")
    )
    for reaction in sorted(applied, key=lambda reaction: reaction.posted_at or reaction.updated_at):
        shown = [emoji for emoji in shown if emoji != _get_emoji(reaction)]
        if reaction.intent.action == "add_reaction":
            shown.append(_get_emoji(reaction))
    return shown
