"""Passes each change of a channel's stream to its `ChannelRuntime`.

One task serves every channel. It reads only the part of the log that other processes have appended, so its cost does
not depend on the number of channels.
"""

import asyncio
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial

from sqlalchemy import bindparam, func, select

from ...domain.channel import CHANNEL_STREAM_PREFIX, ChannelState, get_channel_stream
from ...domain.errors import StoreError
from ...domain.event import Aggregate
from ...store import recorder, stream_reader
from ...store.async_event_store import BUSY_POLL_SECONDS, POLL_SECONDS, AsyncEventStore
from ...store.changeset import Commit
from ...store.schema import events
from ...store.sql import CompiledStatement, SqlSession
from .runtime import ChannelRuntime
from .state_loader import coerce_channel_state

_CHANGED_STREAMS = CompiledStatement(
    select(events.c.stream)
    .where(events.c.position > bindparam("after", 0))
    .where(func.substr(events.c.stream, 1, len(CHANNEL_STREAM_PREFIX)) == CHANNEL_STREAM_PREFIX)
)


class ChannelStateWatcher:
    def __init__(self, store: AsyncEventStore) -> None:
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._channels: dict[str, ChannelRuntime] = {}
        """Keyed by stream."""
        self._unloaded: dict[str, ChannelRuntime] = {}
        """The channels whose state has never been read."""
        self._position: int | None = None
        """Every change up to this position is applied. None before the first read."""
        self._is_outdated = asyncio.Event()

    async def add(self, channels: Iterable[ChannelRuntime]) -> None:
        """Load the states of `channels` in one query. If the database is unavailable, `run` loads them later."""
        added = {get_channel_stream(channel.name): channel for channel in channels}
        self._channels |= added
        self._unloaded |= added
        try:
            await self._refresh()
        except StoreError:
            self._is_outdated.set()

    def remove(self, channel: ChannelRuntime) -> None:
        stream = get_channel_stream(channel.name)
        if self._channels.get(stream) is channel:
            del self._channels[stream]
            self._unloaded.pop(stream, None)

    async def run(self) -> None:
        self._store.listeners.append(self._on_commit)
        try:
            while True:
                await self._is_outdated.wait()
                self._is_outdated.clear()
                with suppress(StoreError):
                    await self._refresh()
                    await asyncio.sleep(BUSY_POLL_SECONDS)
                    continue
                self._is_outdated.set()
                await asyncio.sleep(POLL_SECONDS)
        finally:
            self._store.listeners.remove(self._on_commit)

    def _on_commit(self, commit: Commit) -> None:
        for changeset in commit.changesets:
            if type(state := changeset.after) is ChannelState and (channel := self._channels.get(state.id)):
                # The task that appended the event continues first.
                self._loop.call_soon(channel.apply_stored_state, state)
        if self._position is not None and commit.base <= self._position:
            self._position = max(self._position, commit.head)
        else:
            self._is_outdated.set()

    async def _refresh(self) -> None:
        unloaded = self._unloaded.copy()
        head, states = await self._store.read(partial(self._read_changes, self._position, unloaded))
        self._position = max(self._position or 0, head)
        for stream, state in states.items():
            if channel := self._channels.get(stream):
                # A pause from before the start is probed at once, or a short-lived process could never end it.
                channel.apply_stored_state(coerce_channel_state(stream, state), needs_backoff=stream not in unloaded)
        self._unloaded = {
            stream: channel for stream, channel in self._unloaded.items() if unloaded.get(stream) is not channel
        }

    @staticmethod
    def _read_changes(
        position: int | None, unloaded: Collection[str], session: SqlSession
    ) -> tuple[int, dict[str, Aggregate]]:
        head = recorder.get_head_position(session)
        changed = [] if position is None else [stream for (stream,) in session.run(_CHANGED_STREAMS, after=position)]
        streams = [*unloaded, *changed]
        return head, stream_reader.load_states(session, streams) if streams else {}
