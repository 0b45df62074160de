"""Keeps one sender id and one direct chat for a person whom the platform reports under varying ids."""

from msgspec.structs import replace

from ...domain.inbound.incoming import Incoming
from ...projections import sender_identities
from ...projections.search import Search, search
from ...store.sql import SqlSession


def resolve_sender(session: SqlSession, channel: str, incoming: Incoming) -> Incoming:
    """Return `incoming` with the sender id under which the ledger already knows its `stable_sender_id`."""
    sender, stable_id = incoming.sender, incoming.stable_sender_id
    # An id that cannot be stored must not fail the query.
    if sender is None or stable_id is None or not (stable_id + sender.id).isprintable():
        return incoming
    sender_id = _choose_sender_id(session, channel, sender.id, stable_id)
    target = incoming.target if incoming.is_group_chat else replace(incoming.target, id=sender_id)
    return replace(incoming, sender=replace(sender, id=sender_id), target=target)


def _choose_sender_id(session: SqlSession, channel: str, reported_id: str, stable_id: str) -> str:
    """Only `stable_id` links events, because another id, such as a phone number, can be reassigned."""

    def has_direct_history(id: str) -> bool:
        return bool(search(session, Search(channel=channel, conversation=id, sender=id, limit=1)))

    recorded_id = sender_identities.find_sender_id(session, channel, stable_id)
    if reported_id in (stable_id, recorded_id):
        return recorded_id or stable_id
    if sender_identities.find_stable_id(session, channel, reported_id) not in (None, stable_id):
        return stable_id  # The session of `reported_id` belongs to that id's previous owner.
    # Events of format 1 have no stable id, so only the chats' histories show which id they used.
    is_known_by_stable_id = recorded_id == stable_id or has_direct_history(stable_id)
    return stable_id if is_known_by_stable_id and not has_direct_history(reported_id) else reported_id
