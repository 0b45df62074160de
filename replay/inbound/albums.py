"""Finds the recorded items of an album, including those that have left the queue."""

from msgspec.structs import replace

from ...domain.inbound.state import Inbound
from ...projections.search import Search, search
from ...store.sql import SqlSession
from ..state_queries import load_inbound_states

MAX_ITEM_DISTANCE = 20
"""How many of the sender's events are searched on each side of an item."""
MAX_ITEM_DELAY_SECONDS = 86400.0


def list_other_items(session: SqlSession, item: Inbound) -> list[Inbound]:
    """Return the items of the album of `item` that no filter has dropped."""
    envelope, sender = item.envelope, item.envelope.incoming.sender
    query = Search(
        channel=envelope.channel,
        conversation=envelope.conversation,
        direction="inbound",
        sender=sender.id if sender else None,
        since=item.accepted_at - MAX_ITEM_DELAY_SECONDS,
        limit=MAX_ITEM_DISTANCE,
    )
    position = search(session, Search(id=item.id))[0].position
    queries = (replace(query, before=position, newest_first=True), replace(query, after=position))
    events = load_inbound_states(session, [row.id for side in queries for row in search(session, side)])
    return [other for other in events if other.dropped is None and item.is_in_album_of(other)]


def find_asker_id(session: SqlSession, items: list[Inbound]) -> str | None:
    """Return the id of the turn whose question one of `items` has answered."""
    item_ids = {item.id for item in items}
    turns = load_inbound_states(session, sorted({item.merged_into for item in items if item.merged_into}))
    return next((turn.id for turn in turns if item_ids.intersection(_list_answer_ids(turn))), None)


def load_answers(session: SqlSession, asker: Inbound) -> list[Inbound]:
    return load_inbound_states(session, _list_answer_ids(asker))


def _list_answer_ids(asker: Inbound) -> list[str]:
    return [id for question in asker.questions if question.answer and (id := question.answer.inbound_id)]
