"""Turns a `CallPlatform` action into a call of an adapter's method."""

import asyncio
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from ..adapters import Call, Frame, PlatformError, refused
from ..adapters.call import JOURNAL_UNWRITABLE, KnownMessages, ReceiptMatches
from ..domain.actions import CallPlatform
from ..domain.content import Attachment, Reaction
from ..domain.errors import StoreError
from ..domain.failure import Failure
from ..domain.live.events import PreviewEdited, PreviewStarted
from ..domain.outbound.state import Outbound
from ..domain.receipt import ReceiptPart
from ..domain.relation import Reply
from ..projections import receipt_index
from ..projections.search import Search
from ..store.call_journal.writer import JournalEntry
from ..store.sql import SqlSession
from .channel.admission import Permit
from .channel.runtime import ChannelRuntime
from .delivery_store import DeliveryStore
from .outbound.known_ids import read_known_messages
from .redacted_logging import sanitize_error_text
from .state_queries import search_outbound_states
from .tasks import absorb_abort
from .tracing import get_tracer

_UNCONFIRMED_STATUSES = ("sending", "unknown_after_send")
_MAX_UNCONFIRMED_MESSAGES = 1000


class AdapterClient:
    """Builds the `Call` that an adapter receives, and answers that call's queries about other messages' receipts."""

    def __init__(self, channel: ChannelRuntime, store: DeliveryStore) -> None:
        self._channel = channel
        self._adapter = channel.adapter
        self._runtime = channel.runtime
        self._store = store

    async def call(self, state: Outbound, action: CallPlatform, permit: Permit, entry: JournalEntry | None) -> object:
        """Make the call and report its result to the channel. Returns that result, which may be a `Failure`."""
        start, first_attempt_at = action.start_event, action.first_attempt_at
        read_monotonic = self._runtime.read_monotonic
        call = Call(
            state.id,
            state.intent,
            state.target,
            action.unit,
            action.previous_parts,
            state.updated_at if first_attempt_at is None else first_attempt_at,
            first_attempt_at is not None,
            self._read_attachment,
            read_monotonic,
            (read_monotonic() if start is None else start.monotonic_time) + self._adapter.options.timeout,
            services=self._channel,
            expires_at=state.expires_at,
            receipt_lookup=self,
            write_tracker=entry,
            check=action.check,
        )
        # An adapter may write at any time, unless it calls `mark_not_written`.
        if entry is not None and not entry.try_mark_written():
            return JOURNAL_UNWRITABLE
        work = self._send_edit_or_delete(call) if action.operation == "send" else self._invoke(action, call)
        try:
            result = await get_tracer(self._runtime).trace_call(
                self._channel.call_with_timeout(work, call), state, action
            )
        except asyncio.CancelledError as error:
            if start is None or not self._store.is_durable or not absorb_abort(error):
                raise
            # Recorded as a result, since the next owner would count the attempt as a crash.
            return Failure("cancelled", "the worker stopped before the response arrived", call.written is False)
        if entry is not None:
            entry.record_result(result)
        await self._channel.record_call_result(permit, state.target, result, may_post=start is not None)
        return result

    def now(self) -> float:
        return self._runtime.now()

    async def find_matches(self, call: Call, platform_ids: Sequence[str]) -> ReceiptMatches | None:
        def read(session: SqlSession) -> ReceiptMatches:
            # In this order, a message that gets its receipt in between is seen twice rather than never.
            units = tuple(state.unit for state in _list_unconfirmed(session) if self._is_concurrent(state, call))
            return ReceiptMatches(frozenset(id for id in platform_ids if receipt_index.has_receipt(session, id)), units)

        return await self._store.read(read)

    async def read_known_messages(self, call: Call) -> KnownMessages | None:
        return await self._store.read(partial(read_known_messages, call=call, adapter=self._adapter))

    def get_max_elapsed_seconds(self, call: Call) -> float:
        assert call.check is not None
        return self._runtime.read_clock().max_elapsed_since(call.check.first_call.clock_reading)

    def is_elapsed_time_exact(self, call: Call) -> bool:
        assert call.check is not None
        return self._runtime.get_boot_id() == call.check.first_call.boot_id

    def _is_concurrent(self, other: Outbound, call: Call) -> bool:
        """Return whether `other` may have posted a unit in the same chat during the period that `call` searches."""
        if other.id == call.message_id or other.attempt is None or other.status not in _UNCONFIRMED_STATUSES:
            return False
        relation = other.intent.relation
        thread = (relation.thread if isinstance(relation, Reply) else None) or other.target.thread
        is_same_chat = (thread or other.target.id) == (call.thread or call.target.id)
        overlaps = other.attempt.deadline + self._adapter.options.settle > call.first_attempt_at
        return is_same_chat and overlaps and other.unit.action == "send"

    async def _invoke(self, action: CallPlatform, call: Call) -> object:
        adapter, target_part = self._adapter, call.unit.target_part
        match action.operation:
            case "prepare":
                return await adapter.prepare(call)
            case "reconcile" | "reconcile_preview":
                verdict = await adapter.reconcile(call)
                return replace(verdict, detail=sanitize_error_text(verdict.detail))
            case "interrupt_preview" if adapter.stream and target_part and target_part.kind == "preview":
                await adapter.stream.cancel(call, target_part, "interrupted")
                return None
            case "update_preview" | "interrupt_preview":
                return await self._update_preview(action, call)
        return await self._send_edit_or_delete(call)

    async def _send_edit_or_delete(self, call: Call) -> Sequence[ReceiptPart]:
        call.check_deadline()
        adapter, target_part = self._adapter, call.unit.target_part
        if target_part is None:
            posted = await adapter.send(call)
            return (posted,) if isinstance(posted, ReceiptPart) else posted
        stream = adapter.stream if target_part.kind == "preview" else None
        if (reaction := call.intent.reaction) is not None:
            await self._react(call, target_part, replace(reaction, emoji=call.unit.text))
        elif call.unit.action == "edit":
            await (adapter.edit if stream is None else stream.finalize)(call, target_part)
        elif stream is None:
            await adapter.delete(call, target_part)
        else:
            await stream.cancel(call, target_part, "removed")
        return (target_part,)

    async def _react(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        is_addition = call.unit.action == "add_reaction"
        try:
            await (self._adapter.add_reaction if is_addition else self._adapter.remove_reaction)(
                call, subject, reaction
            )
        except PlatformError as error:
            # A deleted message has no reactions, so a removal is complete.
            if call.intent.action == "add_reaction" or error.failure.kind != "not_found":
                raise

    async def _update_preview(self, action: CallPlatform, call: Call) -> ReceiptPart | None:
        """Return the receipt of a new preview, or None for an edit."""
        adapter, target_part, index = self._adapter, call.unit.target_part, len(action.previous_parts)
        if action.stream_text is not None and adapter.stream is not None:
            assert isinstance(action.start_event, PreviewStarted | PreviewEdited)
            call.check_deadline()
            frame = Frame(action.stream_text, action.start_event.progress)
            if target_part is None:
                return replace(await adapter.stream.begin(call, frame), kind="preview", index=index)
            await adapter.stream.update(call, target_part, frame)
            return None
        if adapter.needs_preparation(call.unit):
            call.unit = replace(call.unit, prepared=await adapter.prepare(call))
        parts = await self._send_edit_or_delete(call)
        return replace(parts[0], kind="text", index=index) if target_part is None else None

    async def _read_attachment(self, attachment: Attachment) -> bytes:
        try:
            data = await self._store.read_blob(attachment.digest or "")
        except StoreError as error:
            raise refused("transient", f"cannot read {attachment.name}: {error}") from None
        if data is None:
            raise refused("not_found", f"the bytes of {attachment.name} are not in the ledger")
        return data


def _list_unconfirmed(session: SqlSession) -> list[Outbound]:
    queries = [
        Search(status=status, newest_first=True, limit=_MAX_UNCONFIRMED_MESSAGES) for status in _UNCONFIRMED_STATUSES
    ]
    return search_outbound_states(session, queries)
