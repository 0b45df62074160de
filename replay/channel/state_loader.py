"""Loads the current states of channels. The requests of one iteration of the event loop share one query."""

import asyncio

from ...domain.channel import ChannelState, get_channel_stream
from ...domain.event import Aggregate
from ...store.async_event_store import AsyncEventStore


class ChannelStateLoader:
    def __init__(self, store: AsyncEventStore) -> None:
        self._store = store
        self._streams: list[str] = []
        """Those of the query that has not started."""
        self._query: asyncio.Task[dict[str, Aggregate]] | None = None

    async def load(self, channel: str) -> ChannelState:
        """Raises `StoreError`."""
        self._streams.append(stream := get_channel_stream(channel))
        if self._query is None:
            self._query = asyncio.create_task(self._run_query(), name="channel states query")
        return coerce_channel_state(stream, (await asyncio.shield(self._query)).get(stream))

    async def _run_query(self) -> dict[str, Aggregate]:
        streams, self._streams, self._query = self._streams, [], None
        return await self._store.load(streams)


def coerce_channel_state(stream: str, state: Aggregate | None) -> ChannelState:
    # An unreadable stream starts again at its next snapshot.
    return state if isinstance(state, ChannelState) else ChannelState(stream, state.version if state else 0)
