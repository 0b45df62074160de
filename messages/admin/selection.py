"""Applies an operator command to messages at the versions that the operator saw, so that repeating it is safe."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

from ...domain.errors import IllegalMove, MessageErased
from ...domain.event_registry import JOB_TYPES, fold
from ...projections.message_index import get_listed_status
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Changeset
from ...store.outbox_reader import load_streams
from .bulk_commands import OperatorCommand

type CommandOutcome = Literal["applied", "stale"]
"""`applied`: by this call, or by an identical earlier one. `stale`: the message has changed in another way."""


async def apply_to_versions(
    store: AsyncEventStore, command: OperatorCommand, versions: Mapping[str, int], actor: str
) -> dict[str, CommandOutcome]:
    await store.run_with_open_store(store.sync_store.drain_outbox)
    outcomes: dict[str, CommandOutcome] = {}

    async def try_command(stream: Changeset[Any]) -> None:
        """Leave no outcome after a version conflict, so that the stream is read again."""
        id, now = stream.after.id, store.runtime.now()
        try:
            if _is_applied(stream, versions[id], command, actor):
                outcomes[id] = "applied"
                return
            changeset = Changeset(stream.after, command.decide(stream.after, now, actor))
            if not changeset.events:
                outcomes[id] = "stale"
            elif await store.append_or_reload(changeset) is changeset.after:
                outcomes[id] = "applied"
        except IllegalMove, MessageErased:
            outcomes[id] = "stale"

    while ids := [id for id in versions if id not in outcomes]:
        streams = await store.read(partial(load_streams, ids=ids))
        outcomes.update({id: "stale" for id in ids if id not in streams})
        await asyncio.gather(*map(try_command, streams.values()))
    return outcomes


def _is_applied(stream: Changeset[Any], version: int, command: OperatorCommand, actor: str) -> bool:
    """Return whether the command's event follows `version`. Raises `IllegalMove` if the status changed otherwise."""
    seen_count = version - stream.after.version + len(stream.events)
    if not isinstance(stream.after, JOB_TYPES) or not 1 <= seen_count <= len(stream.events):
        raise IllegalMove(f"{stream.after.id} has no version {version}")
    state = fold(stream.after.id, None, stream.events[:seen_count], version - seen_count + 1)
    assert isinstance(state, JOB_TYPES)
    seen_status = get_listed_status(state)
    for event in stream.events[seen_count:]:
        if command.decide(state, event.at, actor)[:1] == [event]:
            return True
        state = state.apply(event)
        if (status := get_listed_status(state)) != seen_status:
            raise IllegalMove(f"the status of {state.id} changed from {seen_status} to {status}")
    return False
