"""Recognises the ledger's own messages when a platform delivers them as inbound events.

The primary check looks up the platform id in the receipt index. The text is compared only if no receipt can match:
the send has an unknown outcome, or the channel confirms sends without ids.
"""

from ...domain.batch import Unit
from ...domain.inbound.events import DropReason
from ...domain.inbound.filters import NO_ECHO_MATCH, EchoMatch, get_echo_drop_reason
from ...domain.inbound.incoming import Incoming
from ...domain.inbound.state import Inbound, InboundEnvelope
from ...domain.outbound.state import Outbound
from ...projections import receipt_index
from ...projections.search import Search
from ...store import stream_reader
from ...store.async_event_store import AsyncEventStore
from ...store.sql import SqlSession
from ...store.subscriptions import Subscription
from ..channel.runtime import ChannelRuntime
from ..state_queries import search_outbound_states

UNCONFIRMED_ECHO_WINDOW_SECONDS = 600.0
"""How long matching text counts as the echo of a send with an unknown outcome."""
NO_ID_ECHO_WINDOW_SECONDS = 60.0
"""The same for a send confirmed without an id. It is shorter because it applies to every send of such a channel."""
MAX_COMPARED_SENDS = 50


def may_be_echo(incoming: Incoming, channel: ChannelRuntime) -> bool:
    receiver = channel.adapter.receiver
    may_be_own = incoming.from_bot or (receiver is not None and receiver.may_echo(incoming))
    return may_be_own and not incoming.own and incoming.kind in ("message", "command", "edit")


def match_receipt(session: SqlSession, channel: str, incoming: Incoming) -> EchoMatch:
    if not incoming.platform_id:
        return NO_ECHO_MATCH
    ids_by_channel = receipt_index.find_message_ids(session, incoming.target.id, incoming.platform_id)
    if channel in ids_by_channel:
        return EchoMatch(is_own=True)
    for state in stream_reader.load_states(session, list(ids_by_channel.values())).values():
        if isinstance(state, Outbound) and state.intent.origin is not None:
            return EchoMatch(origin=state.intent.origin)
    return NO_ECHO_MATCH


def is_reply_to_own_message(session: SqlSession, channel: str, incoming: Incoming) -> bool:
    parent_id = incoming.reply_to
    return parent_id is not None and channel in receipt_index.find_message_ids(session, incoming.target.id, parent_id)


async def detect_echo(store: AsyncEventStore, channel: ChannelRuntime, state: Inbound) -> DropReason | None:
    """Check a recorded event again before its first handler invocation, since the receipt may have arrived."""
    incoming = state.envelope.incoming
    if state.attempts or not may_be_echo(incoming, channel):
        return None
    echo_match = await _match_after_sends(store, channel, state.envelope)
    if echo_match == NO_ECHO_MATCH and not channel.adapter.capabilities.receipt_ids and not incoming.from_bot:
        echo_match = EchoMatch(is_own=await store.read(lambda session: _matches_recent_send(session, state)))
    return get_echo_drop_reason(incoming, echo_match)


async def _match_after_sends(store: AsyncEventStore, channel: ChannelRuntime, envelope: InboundEnvelope) -> EchoMatch:
    """Wait for the conversation's calls in flight and then match, because an echo can arrive before its receipt."""
    incoming = envelope.incoming
    queries = [
        Search(status=status, conversation=envelope.conversation, newest_first=True)
        for status in ("sending", "unknown_after_send", "pending")
    ]
    candidates = [
        await store.wait(Subscription(state, None), channel.options.timeout) if state.status == "sending" else state
        for state in await store.read(lambda session: search_outbound_states(session, queries))
    ]
    echo_match = await store.read(lambda session: match_receipt(session, channel.name, incoming))
    if echo_match != NO_ECHO_MATCH:
        return echo_match
    window_start = store.runtime.now() - UNCONFIRMED_ECHO_WINDOW_SECONDS
    for state in candidates:
        is_unconfirmed = state.doubtful or state.status == "sending"
        if is_unconfirmed and state.updated_at > window_start and _has_same_text(state.unit, incoming):
            return EchoMatch(state.intent.channel == channel.name, state.intent.origin)
    return NO_ECHO_MATCH


def _matches_recent_send(session: SqlSession, state: Inbound) -> bool:
    envelope, window_start = state.envelope, state.message.timestamp - NO_ID_ECHO_WINDOW_SECONDS
    queries = [
        Search(session=key, direction="outbound", newest_first=True, limit=MAX_COMPARED_SENDS)
        for key in {envelope.session, envelope.address}
    ]
    return any(
        _has_same_text(unit, envelope.incoming)
        for sent in search_outbound_states(session, queries)
        if sent.intent.address == envelope.address
        and sent.accepted_at <= state.accepted_at
        and sent.updated_at > window_start
        for unit in sent.units[: sent.next_unit_index]
    )


def _has_same_text(unit: Unit, incoming: Incoming) -> bool:
    return incoming.body.text.strip() in (unit.text.strip(), unit.plain)
