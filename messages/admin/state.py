"""`messages.state`: adds the operator commands and the maintenance methods to the queries."""

import asyncio
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Unpack

from ...domain.channel import PausedByOperator, Resumed
from ...domain.errors import InvalidInput, InvalidMessage
from ...domain.inbound.state import Inbound
from ...domain.outbound.state import Outbound
from ...domain.search_filters import Filters, TimeValue
from ...domain.settings import format_suggestion
from ...domain.target import split_address
from ...replay import restore
from ...replay.channel.runtime import append_channel_event, load_channel_state
from ...store.event_store import EventStore
from ...store.hash_chain import Checkpoint, read_chain_end
from ...store.maintenance import database_copy
from ...store.maintenance.problems import Verification
from ...store.maintenance.rebuild import ProgressCallback
from .. import broadcast
from ..broadcast import BroadcastProgress
from ..validation import check_name
from .bulk_commands import (
    CANCEL,
    RETRY,
    BulkResult,
    OperatorCommand,
    apply_to_matches,
    create_resolve_command,
    create_step_command,
)
from .erasure import Eraser
from .erasure_policy import PruneCount, PrunePolicy, UnresolvedStatus
from .filters import build_query, prepare_query, to_unix_seconds
from .queries import MessageRef, Queries
from .verification import verify_ledger

DEFAULT_ACTOR = "operator"


class State(Queries):
    """`messages.state`, which reads and administers the ledger. No method needs a running engine.

    A `message` parameter takes a result, a receipt, an id or a key. It raises `NotFound` if no message matches, and
    `InvalidInput` if several conversations use the key. An invalid filter raises `InvalidInput`. Every method raises
    `StoreError` if the database fails.
    """

    # Operator commands. Each records an event, whose actor is the parameter `by`.

    async def retry(self, message: MessageRef, *, by: str = DEFAULT_ACTOR) -> Outbound | Inbound:
        """Queue a failed `message` or dead letter at the end of its conversation, and return its new state.

        Raises `IllegalMove` for any other status.
        """
        return await self._apply_command(await self.find(message), RETRY, by)

    async def cancel(self, message: MessageRef, *, by: str = DEFAULT_ACTOR) -> Outbound | Inbound:
        """Cancel a waiting, failed, unknown or dead-letter `message`, and return its new state.

        An undeliverable message is dismissed. An inbound event that has asked a question keeps its status until a
        worker has removed the buttons. Raises `IllegalMove` for any other status.
        """
        return await self._apply_command(await self.find(message), CANCEL, by)

    async def resolve(
        self,
        message: MessageRef,
        *,
        sent: bool,
        attempt: int | None = None,
        platform_id: str | None = None,
        by: str = DEFAULT_ACTOR,
    ) -> Outbound:
        """Record the unknown unit of `message` as `sent`, under `platform_id`, or else resend it. Return the new state.

        Raises `IllegalMove` if the outcome is known, or if `attempt` is not the latest attempt.
        """
        state = await self.get(message)
        attempt = state.attempts if attempt is None else attempt
        command = create_resolve_command(sent=sent, attempt=attempt, platform_id=platform_id)
        return await self._apply_command(state, command, by)

    async def resolve_step(
        self, id: str, *, completed: bool, result: object = None, attempt: int | None = None, by: str = DEFAULT_ACTOR
    ) -> Inbound:
        """Record the held step of the inbound event `id` as `completed` with `result`, or else let it run again.

        The handler then runs again. Return the new state. Raises `IllegalMove` if no step has an unknown outcome, or
        if `attempt` is not the handler's latest attempt.
        """
        command = create_step_command(completed=completed, result=result, attempt=attempt)
        return await self._apply_command(await self.inbound(id), command, by)

    async def retry_all(
        self, *, by: str = DEFAULT_ACTOR, dry_run: bool = False, **filters: Unpack[Filters]
    ) -> BulkResult:
        """`retry` every match of `filters`, oldest first. Return the count and a sample; `dry_run` changes nothing."""
        return await self._apply_to_matches(RETRY, filters, by, dry_run)

    async def cancel_all(
        self, *, by: str = DEFAULT_ACTOR, dry_run: bool = False, **filters: Unpack[Filters]
    ) -> BulkResult:
        """`cancel` every match of `filters`. Return the count and a sample; `dry_run` changes nothing.

        Raises `InvalidInput` if there are filters and all are None.
        """
        if filters and all(value is None for value in filters.values()):
            raise InvalidInput(f"every filter is None ({', '.join(filters)}): to cancel everything, pass no filter")
        return await self._apply_to_matches(CANCEL, filters, by, dry_run)

    async def resolve_all(
        self, *, sent: bool, by: str = DEFAULT_ACTOR, dry_run: bool = False, **filters: Unpack[Filters]
    ) -> BulkResult:
        """`resolve` every held match of `filters`. Return the count and a sample; `dry_run` changes nothing.

        Skips a message that a worker can still resolve by itself. Raises `InvalidInput` if no filter is set.
        """
        if all(value is None for value in filters.values()):
            raise InvalidInput('no filter is set: to resolve every held message, pass status="unknown_after_send"')
        return await self._apply_to_matches(create_resolve_command(sent=sent, held_only=True), filters, by, dry_run)

    async def cancel_broadcast(self, key: str, *, by: str = DEFAULT_ACTOR) -> BroadcastProgress:
        """Cancel the waiting messages of the broadcast `key`, stop it from recording more, and return its progress.

        Raises `NotFound` if there is no such broadcast.
        """
        async with self._engine.open_store() as store:
            return await broadcast.cancel(store, key, by)

    async def pause(self, channel: str, *, by: str = DEFAULT_ACTOR, known_channels: Collection[str] = ()) -> bool:
        """Stop every worker's calls on `channel` until `resume`, and return False if an operator has already done so.

        The channel still receives events and accepts messages. Raises `InvalidInput` as `require_channel` does.
        """
        await self.require_channel(channel, known_channels)
        async with self._engine.open_store() as store:
            if (state := await load_channel_state(store, channel)).operator_pause is not None:
                return False
            await append_channel_event(store, state, PausedByOperator(store.runtime.now(), by))
        await asyncio.sleep(0)  # This process's worker applies the event in the next iteration of the loop.
        return True

    async def resume(self, channel: str, *, by: str = DEFAULT_ACTOR) -> bool:
        """End any pause of `channel`, and return whether it had one.

        Raises `InvalidInput` if this instance has channels, and neither it nor the ledger knows `channel`.
        """
        if self._engine.adapters:
            await self.require_channel(channel)
        async with self._engine.open_store() as store:
            if not (state := await load_channel_state(store, channel)).is_paused:
                return False
            await append_channel_event(store, state, Resumed(store.runtime.now(), by, ends_operator_pause=True))
        await asyncio.sleep(0)  # As in `pause`.
        return True

    async def require_channel(self, channel: str, known_channels: Collection[str] = ()) -> None:
        """Raise `InvalidInput` unless this instance, `known_channels` or any worker has, or has had, `channel`."""
        names = {*self._engine.adapters, *known_channels}
        if channel not in names and channel not in (all_names := await self.get_health(names)):
            raise InvalidMessage(f"unknown channel {channel!r}: {format_suggestion(channel, all_names)}")

    async def _apply_command[A: Outbound | Inbound](self, state: A, command: OperatorCommand, actor: str) -> A:
        async with self._engine.open_store() as store:
            await store.run_with_open_store(store.sync_store.drain_outbox)
            return await store.update_with_retry(
                state, lambda latest: command.decide(latest, store.runtime.now(), actor)
            )

    async def _apply_to_matches(
        self, command: OperatorCommand, filters: Filters, actor: str, dry_run: bool
    ) -> BulkResult:
        async with self._engine.open_store() as store:
            query = await prepare_query(store, build_query(filters))
            return await apply_to_matches(store, command, query, actor, dry_run=dry_run)

    # Maintenance. All except `copy_from` raise `InvalidConfig` if the database holds no ledger.
    # A `progress` parameter is called with the amount done and the total.

    async def erase(
        self,
        address: str | None = None,
        *,
        sender: str | None = None,
        by: str = DEFAULT_ACTOR,
        dry_run: bool = False,
        scrub: bool = True,
    ) -> int:
        """Replace every message of the conversation `address` with a tombstone that names `by`. Return their number.

        Instead of `address`, `sender` is a person as `channel:id`, whose data is erased in every conversation.
        `dry_run` only counts. `scrub` rewrites SQLite's file; for many addresses, only the last call needs it.
        Raises `InvalidInput` unless exactly one of the two is set and valid.
        """
        if (address is None) == (sender is None):
            raise InvalidInput(f"pass either address or sender, got address={address!r}, sender={sender!r}")
        eraser = Eraser(self._store, "erased", by, dry_run, scrub)
        if sender is not None:
            build_query({"sender": check_name("sender", sender)})
            return await self._run_on_ledger(partial(eraser.erase_sender, *split_address(sender)))
        assert address is not None
        build_query({"to": check_name("address", address)})
        if split_address(address)[0] in self._engine.adapters:
            destination = self._engine.draft_builder.parse_address(address)
            address = f"{destination.channel}:{destination.conversation}"
        return await self._run_on_ledger(partial(eraser.erase_conversation, address))

    async def prune(
        self,
        before: TimeValue,
        *,
        include: Collection[UnresolvedStatus] = (),
        by: str = DEFAULT_ACTOR,
        dry_run: bool = False,
        scrub: bool = True,
        progress: ProgressCallback | None = None,
    ) -> PruneCount:
        """Erase the finished messages whose last event is older than `before`, and return their number.

        `include` adds the statuses `failed`, `unknown_after_send` or `dead_letter`; any other raises `InvalidInput`.
        The result's `kept` counts those not included. `by`, `dry_run` and `scrub` are as for `erase`.
        """
        policy = PrunePolicy(to_unix_seconds("before", before), include)
        eraser = Eraser(self._store, "pruned", by, dry_run, scrub)
        return await self._run_on_ledger(partial(eraser.prune, policy, progress))

    async def checkpoint(self) -> str:
        """Return a short digest of the whole history. Keep it outside the database, and pass it to `verify` later."""
        return str(await self._run_on_ledger(partial(self._store.database.read, read_chain_end)))

    async def verify(
        self, progress: ProgressCallback | None = None, *, checkpoints: str | Iterable[str] = ()
    ) -> Verification:
        """Check the log, its attachments, the projections and `checkpoints`, and return the problems. Changes nothing.

        Raises `InvalidInput` for a malformed checkpoint.
        """
        parsed = [Checkpoint.parse(text) for text in ([checkpoints] if isinstance(checkpoints, str) else checkpoints)]
        return await self._run_on_ledger(partial(verify_ledger, self._store, parsed, progress))

    async def rebuild(self, progress: ProgressCallback | None = None) -> int:
        """Recompute every projection from the log, while workers run. Return the number of streams."""
        return await self._run_on_ledger(partial(self._store.rebuild, progress))

    async def copy_from(self, source: str, progress: ProgressCallback | None = None) -> int:
        """Copy the ledger at the URL `source`, which becomes read-only, into this one. Return the number of events.

        Raises `InvalidInput` if this ledger is not empty.
        """
        runtime = self._engine.runtime
        source_store = EventStore(runtime.create_database(source), self._store.models, runtime)
        with closing(source_store.database):
            return await self._engine.run_in_thread(partial(database_copy.move, source_store, self._store, progress))

    async def backup(self, destination: str | Path, progress: ProgressCallback | None = None) -> int:
        """Write a snapshot to the new SQLite file `destination`, while workers run. Return its last position."""
        await self.require_ledger()
        return await self._engine.run_in_thread(
            partial(database_copy.back_up, self._store, Path(destination), progress)
        )

    async def mark_restored(self) -> int:
        """Mark waiting messages as possibly sent, after a restore by another tool. Return their number."""
        await self.require_ledger()
        return await self._engine.run_in_thread(partial(restore.mark_restored, self._store))

    async def _run_on_ledger[T](self, function: Callable[[], T]) -> T:
        await self.require_ledger()
        return await self._run_blocking(function)
