"""The methods of `messages.state` that read messages, events and channel health."""

import asyncio
import builtins
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Self, Unpack, cast, get_args

from eventsourcing.persistence import MapperDeserialisationError
from msgspec.structs import replace

from ...domain.channel import ChannelState
from ...domain.errors import InvalidInput, NotFound
from ...domain.event import Aggregate, Event
from ...domain.event_registry import JOB_TYPES, Unreadable
from ...domain.inbound.state import Inbound
from ...domain.message import Message
from ...domain.outbound.result import SendResult, build_send_result
from ...domain.outbound.state import Outbound
from ...domain.public_positions import check_position
from ...domain.search_filters import Filters, ListedStatus, TimeValue
from ...domain.tombstone import Tombstone
from ...domain.value import Value
from ...projections.listing import count_messages, list_messages
from ...projections.message_index import Summary as Summary
from ...projections.search import Search
from ...replay.channel.runtime import load_channel_state
from ...replay.inbound.listener import ListenerHealth, decode_listener_health, get_listener_lease
from ...replay.redacted_logging import truncate_for_storage
from ...store import leases
from ...store.async_event_store import POLL_SECONDS
from ...store.event_store import EventStore
from ...store.existence import require_ledger
from ...store.mapper import Recorded, decode
from ...store.outbox_reader import load_streams
from ...store.restore_point import read_position_map
from ...store.sql import SqlSession
from ...store.stream_reader import fold_stored
from .. import broadcast
from ..broadcast import BroadcastProgress
from ..construction import EngineCreated
from ..engine import Engine
from ..lookup import MessageRef as MessageRef
from ..lookup import resolve_id
from ..validation import check_choice
from .bulk_commands import iter_pages
from .export import Format, format_header, format_page
from .filters import build_query, check_non_negative, prepare_query, to_unix_seconds
from .health import ChannelHealth, list_paused_channels, read_health
from .reports import Grouping, Report, build_report_query, read_report
from .revisions import Revision, read_current_revisions, read_revisions
from .sender_export import iter_sender_export
from .timeline import HistoryEntry, Timeline, iter_steps
from .transcripts import SentReply, read_replies, read_transcript

FEED_PAGE_SIZE = 200


class FeedEntry(Value, frozen=True, omit_defaults=False):
    """One event of `State.feed`."""

    position: int
    """Pass it as `after` to continue from this entry."""
    stream: str
    """A message id, or `channel:` and a channel name."""
    version: int
    topic: str
    event: Event | None
    """None if the event cannot be decoded."""


class Queries(EngineCreated):
    def _initialize(self, engine: Engine, channels: frozenset[str] | None = None) -> Self:
        """`channels` restricts `list`, `export`, `stats` and the resolution of an id or a key, but no other query."""
        self._engine = engine
        self._channels = channels
        self._store = engine.sync_store
        return self

    async def require_ledger(self) -> None:
        """Raise `InvalidConfig` if the database holds no ledger. Creates no file or table."""
        await self._engine.run_in_thread(partial(require_ledger, self._store.database))

    async def find(
        self, message: MessageRef, *, version: int | None = None, at: TimeValue | None = None
    ) -> Outbound | Inbound:
        """Return the state of `message`, in either direction: now, after event `version`, or at the time `at`.

        Raises `NotFound` if it has no such event, `MessageErased` if it was erased or pruned, and `InvalidInput`
        if both `version` and `at` are set.
        """
        if at is not None and version is not None:
            raise InvalidInput(f"pass either version or at, not both: got version={version!r}, at={at!r}")
        state = await self._run_lookup(lambda: _load_state(self._store, self._read_id(message), version, at))
        if isinstance(state, Tombstone):
            raise state.create_error()
        assert isinstance(state, JOB_TYPES)
        return state

    async def get(self, message: MessageRef, *, version: int | None = None) -> Outbound:
        """Return an outbound `message` as `find` does. Also raises `NotFound` if it is inbound."""
        if isinstance(state := await self.find(message, version=version), Inbound):
            raise NotFound(f"{state.id} is an inbound message, not an outbound one")
        return state

    async def inbound(self, id: str, *, version: int | None = None) -> Inbound:
        """Return the inbound message `id` as `find` does. Also raises `NotFound` if it is outbound."""
        if isinstance(state := await self.find(id, version=version), Outbound):
            raise NotFound(f"{state.id} is an outbound message, not an inbound one")
        return state

    async def find_many(self, ids: Sequence[str]) -> dict[str, Outbound | Inbound]:
        """Return the messages with these `ids`, by id. Omits missing, erased and unreadable ones."""
        streams = await self._look_up(partial(load_streams, ids=ids))
        return {id: stream.after for id, stream in streams.items() if isinstance(stream.after, JOB_TYPES)}

    async def get_current_revisions(self, messages: Iterable[Outbound | Inbound]) -> dict[str, Revision]:
        """Return the edit or delete that took effect last, by id, for those of `messages` that have one."""
        return await self._look_up(partial(read_current_revisions, originals=builtins.list(messages)))

    async def results(self, messages: Sequence[str]) -> builtins.list[SendResult]:
        """Return the current result of each id or key in `messages`. Ids take one query. Raises as `get` does."""
        async with self._engine.open_store() as store:
            states = await store.load(messages)
        return [
            build_send_result(state if isinstance(state := states.get(name), Outbound) else await self.get(name))
            for name in messages
        ]

    async def history(self, message: MessageRef) -> builtins.list[HistoryEntry]:
        """Return the events of `message`, oldest first."""
        history = await self._run_lookup(lambda: _load_history(self._store, self._read_id(message)))
        return [HistoryEntry(version, event.get_type_name(), event.at, event) for _, version, event in history]

    async def timeline(self, message: MessageRef) -> Timeline:
        """Return the described events of `message`, with its cause and replies. An erased message has one step."""
        return await self._run_lookup(lambda: _load_timeline(self._store, self._read_id(message)))

    async def replies(self, message: MessageRef) -> builtins.list[SentReply]:
        """Return the messages that reply to, revise or follow `message`, with their results."""
        return await self._look_up(lambda sql: read_replies(sql, resolve_id(message, self._channels, sql)))

    async def transcript(self, session: str, limit: int = 50) -> builtins.list[Message]:
        """Return the last `limit` messages of `session`, oldest first. The default session key is the address."""
        return await self._read(partial(read_transcript, key=session, limit=limit))

    async def list(
        self,
        *,
        after: int | None = None,
        before: int | None = None,
        newest_first: bool = False,
        limit: int = 100,
        **filters: Unpack[Filters],
    ) -> builtins.list[Summary]:
        """Return up to `limit` messages that match `filters`, in the order accepted or `newest_first`.

        `after` and `before` are exclusive bounds on a summary's `position`. A negative number raises `InvalidInput`.
        """
        query = replace(build_query(filters, after, before, newest_first, limit), channels=self._channels)
        async with self._engine.open_store() as store:
            read_page = partial(list_messages, query=await prepare_query(store, query))
            return await store.run_admin_work(partial(self._store.database.read, read_page))

    async def find_summary(self, id: str) -> Summary | None:
        """Return the summary that `list` has for the message `id`, if there is such a message."""
        return next(iter(await self._read(partial(list_messages, query=Search(id=truncate_for_storage(id))))), None)

    async def search_identifier(self, identifier: str) -> tuple[str, builtins.list[Summary]]:
        """Try `identifier` as an id, key, platform id, tag and address. Raises `NotFound` if it is none of them.

        Returns the name of the first field that matches, and up to two of its matches.
        """
        identifier = truncate_for_storage(identifier)
        for field in ("id", "key", "platform_id", "tag", *(["to"] if all(identifier.partition(":")) else [])):
            filters = cast(Filters, {field: identifier})
            query = Search(id=identifier) if field == "id" else build_query(filters, newest_first=True, limit=2)
            if matches := await self._read(partial(list_messages, query=query)):
                return field, matches
        raise NotFound(f"no message has the id, key, platform id, tag or address {identifier!r}")

    async def counts(self) -> dict[ListedStatus, int]:
        """Return the number of messages by status."""
        return await self._read(count_messages)

    async def broadcast(self, key: str) -> BroadcastProgress:
        """Return the progress of the broadcast `key`. Raises `NotFound` if there is none."""
        async with self._engine.open_store() as store:
            return await broadcast.read_progress(store, key)

    async def export(self, format: Format = "jsonl", **filters: Unpack[Filters]) -> AsyncIterator[str]:
        """Yield the messages that match `filters`, oldest first, in chunks of whole lines.

        With `sender`, they are that person's data in both directions, without other people's messages.
        Raises `InvalidInput` unless `format` is `jsonl` or `csv`.
        """
        check_choice("format", format, get_args(Format.__value__))
        query = replace(build_query(filters), channels=self._channels)
        async with self._engine.open_store() as store:
            if query.sender is not None:
                async for chunk in iter_sender_export(store, query, format):
                    yield chunk
                return
            yield format_header(format)
            async for page in iter_pages(store, await prepare_query(store, query)):
                yield await store.run_admin_work(
                    partial(self._store.database.read, partial(format_page, page=page, format=format))
                )

    async def position(self) -> int:
        """Return the position of the last event. A `feed` after it yields only new events."""
        return (await self._look_up(read_position_map)).public_head

    async def feed(self, after: int = 0, *, follow: bool = True) -> AsyncGenerator[FeedEntry]:
        """Yield every event after the position `after`, in commit order. With `follow`, wait for new events.

        Raises `InvalidInput` if `after` is negative, is after the end of the log, or was discarded by a restore.
        """
        check_non_negative("the position `after`", after)
        while True:
            # The store is opened for each page, so that the feed survives engine restarts.
            positions = await self._look_up(read_position_map)
            check_position(after, positions.round_down(after))
            read_page = partial(self._store.recorder.select_notifications, stop=positions.head)
            page = await self._run_lookup(partial(read_page, positions.to_log(after) + 1, FEED_PAGE_SIZE))
            for row in page:
                after, event = positions.to_public(row.id), None
                with suppress(MapperDeserialisationError):
                    event = decode(row.topic, row.state)
                yield FeedEntry(after, str(row.originator_id), row.originator_version, row.topic, event)
            if len(page) < FEED_PAGE_SIZE:
                if not follow:
                    return
                await asyncio.sleep(POLL_SECONDS)

    async def channel(self, name: str) -> ChannelState:
        """Return the stored state of the channel `name`: its pause, cooldown and cursor."""
        async with self._engine.open_store() as store:
            return await load_channel_state(store, name)

    async def hearing(self, channel: str) -> ListenerHealth | None:
        """Return the last successful poll and last error of `channel`'s listener, or None if it never listened."""
        lease = (await self._read(leases.read_leases)).get(get_listener_lease(channel), leases.UNOWNED)
        return decode_listener_health(lease.state)

    async def get_health(self, channels: Iterable[str] = ()) -> dict[str, ChannelHealth]:
        """Return the health of `channels`, and of every channel that a worker has served, sorted by name."""
        async with self._engine.open_store() as store:
            return await read_health(store, channels, dict(self._engine.channels.errors))

    async def list_paused_channels(self) -> builtins.list[str]:
        """Return the names of the paused channels. Unlike `get_health`, this does not count the backlog."""
        async with self._engine.open_store() as store:
            return await list_paused_channels(store)

    async def stats(
        self,
        *,
        since: TimeValue | None = None,
        until: TimeValue | None = None,
        channel: str | None = None,
        by: Grouping | Collection[Grouping] = (),
    ) -> Report:
        """Count the outcomes from `since` to `until`, and estimate the delay percentiles of the sent messages.

        `by` groups them by any of `channel` and `direction`, and one of `minute`, `hour`, `day`, `week` and `month`.
        Raises `InvalidInput` for any other name, or if `since` is after `until`.
        """
        query = build_report_query(since, until, channel, by)._replace(channels=self._channels)
        return await self._run_blocking(partial(self._store.read_deferred, partial(read_report, query)))

    def _read_id(self, message: MessageRef) -> str:
        return self._store.database.read(partial(resolve_id, message, self._channels))

    async def _look_up[T](self, read: Callable[[SqlSession], T]) -> T:
        return await self._run_lookup(partial(self._store.database.read, read))

    async def _run_lookup[T](self, function: Callable[[], T]) -> T:
        async with self._engine.open_store() as store:
            return await store.run_lookup(function)

    async def _read[T](self, read: Callable[[SqlSession], T]) -> T:
        return await self._run_blocking(partial(self._store.database.read, read))

    async def _run_blocking[T](self, function: Callable[[], T]) -> T:
        async with self._engine.open_store() as store:
            return await store.run_admin_work(function)


def _load_history(store: EventStore, id: str) -> list[Recorded]:
    """Read the events from the log, or from the outbox if the message is still staged."""
    if history := store.read_history(id):
        return history
    if (staged := store.database.read(partial(load_streams, ids=[id])).get(id)) is None:
        raise NotFound(f"no message has the id {id!r}")
    if isinstance(staged.after, Unreadable):
        raise staged.after.create_error()
    first_version = staged.after.version - len(staged.events) + 1
    return [Recorded(id, version, event) for version, event in enumerate(staged.events, first_version)]


def _load_state(store: EventStore, id: str, version: int | None = None, at: TimeValue | None = None) -> Aggregate:
    if at is not None:
        seconds = to_unix_seconds("at", at)
        version = max((number for _, number, event in _load_history(store, id) if event.at <= seconds), default=None)
        if version is None:
            raise NotFound(f"{id} has no event at or before {at!r}")
    with suppress(NotFound):
        return store.read_state(id, version)
    history = [entry for entry in _load_history(store, id) if version is None or entry.originator_version <= version]
    if not history:
        raise NotFound(f"{id} has no event at version {version}")
    events = [entry.event for entry in history]
    return fold_stored(id, events, history[0].originator_version, history[-1].originator_version)


def _load_timeline(store: EventStore, id: str) -> Timeline:
    state = _load_state(store, id)
    assert isinstance(state, Outbound | Inbound | Tombstone)
    steps = [step for step in iter_steps(id, _load_history(store, id)) if step.version <= state.version]
    cause_id = state.intent.cause if isinstance(state, Outbound) else None
    causes = [] if cause_id is None else store.database.read(partial(list_messages, query=Search(id=cause_id)))
    replies, revisions = store.database.read(lambda sql: (read_replies(sql, id), read_revisions(sql, state)))
    return Timeline(state, steps, next(iter(causes), None), replies, revisions)
