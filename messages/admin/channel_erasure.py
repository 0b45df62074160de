"""Removes message text and chat ids from a channel's stream and from its leases."""

from collections.abc import Collection

import msgspec
from msgspec.structs import replace

from ...domain.channel import ChannelState, Paused, SnapshotTaken, get_channel_stream
from ...domain.chat_ids import is_structured, remove_ids
from ...domain.outbound.state import get_send_queue
from ...replay.channel.rate_limiter import remove_chat_state
from ...replay.cluster.shard_assignment import get_lease_names
from ...replay.inbound.listener import decode_listener_health, get_listener_lease
from ...store import leases, stream_reader
from ...store.changeset import Changeset
from ...store.event_store import EventStore
from ...store.maintenance import stream_erasure
from ...store.sql import SqlSession

IN_FLIGHT_SECONDS = 600.0
"""How long after an erasure a call that was in flight may still fail with an error that quotes the message."""
PAUSE_DELAY_SECONDS = 60.0
"""The longest expected time between a message's last event and the pause that its failure caused."""


def erase_from_channel(store: EventStore, channel: str, chat_ids: Collection[str], session: SqlSession) -> None:
    """Remove every failure detail, because any of them may quote the conversation in any encoding."""
    now, id = store.runtime.now(), get_channel_stream(channel)
    lease_records = leases.read_leases(session)
    stored_state = stream_reader.load_states(session, [id]).get(id)
    shard_names = get_lease_names(get_send_queue(channel), session.backend.shards)
    lease_names = [name for name in lease_records if name in shard_names]
    if stored_state is not None or lease_names:
        version = stored_state.version if stored_state else 0
        state = stored_state if isinstance(stored_state, ChannelState) else ChannelState(id, version)
        redacted = replace(state, pause=state.pause and state.pause.redact(), redact_until=now + IN_FLIGHT_SECONDS)
        if state.cursor is not None and is_structured(state.cursor.cursor):
            redacted = replace(redacted, cursor=replace(state.cursor, cursor=remove_ids(state.cursor.cursor, chat_ids)))
            # A running listener has its own copy of the cursor. It restarts from the stored one.
            leases.invalidate_lease(session, get_listener_lease(channel))
        store.append_in_transaction(session, [Changeset(state, [SnapshotTaken(now, redacted)])])
    for name in lease_names:
        if limiter_state := lease_records[name].state:
            stream_erasure.set_lease_state(session, name, remove_chat_state(limiter_state))
    listener = decode_listener_health(lease_records.get(get_listener_lease(channel), leases.UNOWNED).state)
    if listener is not None and listener.problem:
        lease_state = msgspec.json.encode(replace(listener, problem=None)).decode()
        stream_erasure.set_lease_state(session, get_listener_lease(channel), lease_state)


def prune_channels(store: EventStore, cutoff: float, session: SqlSession) -> None:
    store.append_in_transaction(session, list_channel_prunes(store, cutoff, session))


def list_channel_prunes(store: EventStore, cutoff: float, session: SqlSession) -> list[Changeset[ChannelState]]:
    """Return a snapshot for each channel stream that holds a failure detail from before `cutoff`."""

    def is_expired(pause: Paused | None) -> bool:
        return pause is not None and pause.at < cutoff + PAUSE_DELAY_SECONDS and pause != pause.redact()

    changes = []
    for stream in stream_reader.read_streams(session, stream_erasure.list_streams(session, get_channel_stream(""))):
        state = stream.after
        pauses = (event.state.pause if isinstance(event, SnapshotTaken) else event for event in stream.events)
        if any(is_expired(pause) for pause in pauses if isinstance(pause, Paused)):
            redacted = replace(state, pause=state.pause.redact()) if is_expired(state.pause) else state
            changes.append(Changeset(state, [SnapshotTaken(store.runtime.now(), redacted)]))
    return changes
