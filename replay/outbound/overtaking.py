"""Finds a message that was posted in a conversation while an earlier one was held, or had failed."""

from collections.abc import Sequence

from sqlalchemy import bindparam, exists, or_, select

from ...domain.event import Event
from ...domain.live.events import PreviewStarted
from ...domain.outbound.events import AttemptStarted, Failed, Held, Overtaken, PossiblySent, ResendChosen
from ...domain.outbound.state import IntentRecorded, Outbound
from ...projections.message_index import MessageIndex
from ...store import stream_reader
from ...store.schema import events
from ...store.segments import has_topic
from ...store.sql import CompiledStatement, SqlSession

_messages = MessageIndex.table.c
_has_later_call = exists().where(
    events.c.stream == _messages.id,
    events.c.position > bindparam("after", 0),
    has_topic(AttemptStarted.TOPIC, PossiblySent.TOPIC, PreviewStarted.TOPIC),
)
_CALLED_SINCE = CompiledStatement(
    select(_messages.id)
    .where(or_(_messages.session == bindparam("address", ""), _messages.routed_from == bindparam("routed_from", "")))
    .where(_has_later_call)
    .order_by(_messages.position)
)


def find_overtaking_message_id(session: SqlSession, state: Outbound) -> str | None:
    """Return the id of a later message that has been posted, or may have been, since `state` was held.

    The search starts at the first hold that no `Overtaken` follows. Without one, a late receipt has resumed `state`,
    and the search starts at its last hold or failure.
    """
    address = state.intent.address
    for own in stream_reader.read_streams(session, [state.id]):
        last_positions = dict(zip(map(type, own.events), own.positions, strict=True))
        holds = [position for event, position in zip(own.events, own.positions, strict=True) if isinstance(event, Held)]
        new_holds = [position for position in holds if position > last_positions.get(Overtaken, 0)]
        start_position = new_holds[0] if new_holds else last_positions.get(Held) or last_positions[Failed]
        for (id,) in session.run(_CALLED_SINCE, address=address, routed_from=address, after=start_position):
            for other in stream_reader.read_streams(session, [id]):
                if isinstance(message := other.after, Outbound) and message.intent.address == address:
                    is_later = other.positions[0] > own.positions[0] or _is_enqueued_late(other.events[0])
                    if is_later and id != state.id and _may_have_posted(message, other.events):
                        return str(id)
    return None


def _is_enqueued_late(first_event: object) -> bool:
    """A scheduled or reserved message can enter the queue after one that was accepted later."""
    assert isinstance(first_event, IntentRecorded)
    return first_event.intent.send_at is not None or first_event.owner_worker_id is not None


def _may_have_posted(state: Outbound, history: Sequence[Event]) -> bool:
    has_previews = state.live is not None and state.live.call_count > 0
    has_unconfirmed_post = state.doubtful and state.unit.action == "send"
    # A resend clears the unknown outcome, although the first request may still have posted.
    is_resent = state.intent.action == "send" and any(isinstance(event, ResendChosen) for event in history)
    return has_previews or has_unconfirmed_post or is_resent or any(part.action == "send" for part in state.parts)
