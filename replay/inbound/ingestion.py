"""Filters incoming events, routes them to a session, and records them."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from inspect import isawaitable
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from ...domain.content import Body, parse_button_reference
from ...domain.errors import InvalidMessage
from ...domain.ids import derive_id
from ...domain.inbound import events as e
from ...domain.inbound import filters
from ...domain.inbound.incoming import Incoming
from ...domain.inbound.state import Inbound, InboundEnvelope, Received
from ...domain.outbound.delivery_reports import Report, decide_on_delivery_report
from ...domain.outbound.state import Outbound
from ...domain.trace_context import TraceContext
from ...projections import receipt_index
from ...store.append import LeaseLost, VersionConflict
from ...store.async_event_store import AsyncEventStore
from ...store.changeset import Changeset
from ..channel.runtime import ChannelRuntime, load_channel_state
from ..redacted_logging import format_error, log, truncate_for_storage
from ..tracing import get_tracer
from . import echo_detection
from .answers import AnswerMatcher
from .sender_identity import resolve_sender
lazy from .fast_path import InboundFastPath

type Route = Callable[[InboundEnvelope], Awaitable[str | None] | str | None]
"""Returns an event's session key, or None for the default."""


class RoutingDecision(NamedTuple):
    """The result of `ReceiveContext.resolve`."""

    id: str
    envelope: InboundEnvelope
    drop_reason: e.DropReason | None = None
    merge_target_id: str | None = None
    """The id of the inbound message whose question this answers, or of the outbound message that it reports on."""


class EventIngestor:
    def __init__(
        self,
        channel: ChannelRuntime,
        store: AsyncEventStore,
        route: Route | None,
        bypass_commands: Collection[str] | None,
    ) -> None:
        """`bypass_commands` is None in a process without handlers, which reads them from the channel's stream."""
        self._bypass_commands = bypass_commands
        self._channel = channel
        self._options = channel.options
        self._store = store
        self._route = route
        self._answers = AnswerMatcher(store, channel.name, channel.adapter)
        self._now = store.runtime.now
        self.fast_path: InboundFastPath | None = None
        """Set if this worker dispatches the channel's events."""

    def derive_event_id(self, account: str, incoming: Incoming) -> str:
        """Derive the stream id from the event's id. Platform ids need not increase, so order cannot deduplicate."""
        chat = incoming.target.id.encode(errors="backslashreplace").decode()
        return derive_id("", self._channel.name, account, chat, ascii(incoming.event_id))

    async def record_all(self, account: str, events: Sequence[Incoming]) -> list[tuple[Inbound | None, bool]]:
        """Record `events` in order. Return the state of each, and whether it is new."""
        asked_addresses = await self._answers.read_asked_addresses(events)
        decisions = [await self.resolve(account, incoming, asked_addresses) for incoming in events]
        if len(decisions) == 1:
            # In a batch, an event that is appended again after a lost lease would be recorded out of order.
            return [await self.record(decisions[0], fast_path=self.fast_path)]
        return await asyncio.gather(*map(self.record, decisions))

    async def resolve(
        self, account: str, incoming: Incoming, asked_addresses: set[str] | None = None
    ) -> RoutingDecision:
        """`asked_addresses` are the chats that have questions, if the caller has read them for a whole batch."""
        id = self.derive_event_id(account, incoming)
        if incoming.stable_sender_id is not None:
            incoming = await self._store.read(partial(resolve_sender, channel=self._channel.name, incoming=incoming))
            asked_addresses = None  # The chat's address may have changed.
        if asked_addresses is None:
            asked_addresses = await self._answers.read_asked_addresses([incoming])
        try:
            return await self._filter_and_route(id, account, incoming, asked_addresses)
        except (InvalidMessage, UnicodeEncodeError) as error:
            return self._drop_unstorable(id, account, incoming, error)

    def _drop_unstorable(self, id: str, account: str, incoming: Incoming, error: Exception) -> RoutingDecision:
        """Substitute a placeholder. An error would recur at every redelivery, and block all later events."""
        placeholder = Incoming(ascii(incoming.event_id), rejection_reason=truncate_for_storage(str(error)))
        return RoutingDecision(id, InboundEnvelope(self._channel.name, account, "-", "-", placeholder), "unsupported")

    async def _filter_and_route(
        self, id: str, account: str, incoming: Incoming, asked_addresses: set[str]
    ) -> RoutingDecision:
        name, options = self._channel.name, self._options
        conversation = self._channel.adapter.format_target(incoming.target)
        if incoming.kind == "action":
            incoming = await self._resolve_button_reference(incoming)
        if filters.needs_parent_lookup(incoming, options):
            mentioned = await self._store.read(lambda sql: echo_detection.is_reply_to_own_message(sql, name, incoming))
            incoming = replace(incoming, mentioned=mentioned)
        session = filters.get_session_key(name, conversation, incoming, options)
        ack, is_concurrent = options.ack or incoming.ack, options.dispatch == "concurrent"
        envelope = InboundEnvelope(name, account, conversation, session, incoming, ack, is_concurrent)
        if incoming.report is not None and (reported_id := await self._apply_report(incoming, incoming.report)):
            return RoutingDecision(id, envelope, merge_target_id=reported_id)
        echo_match = filters.NO_ECHO_MATCH
        if echo_detection.may_be_echo(incoming, self._channel):
            echo_match = await self._store.read(lambda session: echo_detection.match_receipt(session, name, incoming))
        if drop_reason := filters.get_drop_reason(incoming, options, echo_match):
            return RoutingDecision(id, envelope, drop_reason)
        envelope = await self._apply_route(envelope)
        if incoming.kind == "command" and incoming.value in await self._get_bypass_commands():
            return RoutingDecision(id, replace(envelope, concurrent=True, bypasses_queue=True))
        match = await self._answers.match_coded_answer(id, envelope)
        is_asked = asked_addresses and asked_addresses.intersection(self._answers.list_addresses(incoming))
        if match is None and is_asked and incoming.is_message_or_command:
            match = await self._answers.match_typed_answer(id, envelope)
        if match is not None:
            if match.answer is None:
                return RoutingDecision(id, envelope, "stray_answer")
            if incoming.kind == "action":  # For the transcript.
                incoming = replace(incoming, body=Body(match.answer.text or "", plain=True))
            return RoutingDecision(id, replace(envelope, incoming=incoming), merge_target_id=match.asker_id)
        # Another item of an album may have the mention, so the decider filters the album as a whole.
        if filters.lacks_mention(incoming, options) and not incoming.is_album_item:
            return RoutingDecision(id, envelope, "not_mentioned")
        return RoutingDecision(id, envelope)

    async def record(
        self, decision: RoutingDecision, owner_worker_id: str | None = None, fast_path: InboundFastPath | None = None
    ) -> tuple[Inbound | None, bool]:
        """Return the event's state, and whether it is new. The state is None if it is erased or unreadable."""
        tracer = get_tracer(self._store.runtime)
        with tracer.trace_receive(self._channel.name, decision.id, decision.drop_reason) as trace_context:
            try:
                return await self._append(decision, owner_worker_id, trace_context, fast_path)
            except InvalidMessage as error:
                envelope = decision.envelope
                dropped = self._drop_unstorable(decision.id, envelope.account, envelope.incoming, error)
                return await self._append(dropped, None, trace_context)

    async def _append(
        self,
        decision: RoutingDecision,
        owner_worker_id: str | None,
        trace_context: TraceContext | None,
        fast_path: InboundFastPath | None = None,
    ) -> tuple[Inbound | None, bool]:
        changeset = self._create_changeset(decision, owner_worker_id, trace_context)
        try:
            await ((fast_path and fast_path.try_append(changeset)) or self._store.append(changeset))
        except LeaseLost:
            return await self._append(decision, owner_worker_id, trace_context)
        except VersionConflict:
            state = (await self._store.load([decision.id])).get(decision.id)
            if state is None:
                return await self._append(decision, owner_worker_id, trace_context)
            return state if isinstance(state, Inbound) else None, False
        return changeset.after, True

    def _create_changeset(
        self, decision: RoutingDecision, owner_worker_id: str | None, trace_context: TraceContext | None
    ) -> Changeset[Inbound]:
        id, envelope, drop_reason, merge_target_id = decision
        now, owner = self._now(), None if drop_reason or merge_target_id else owner_worker_id
        changeset: Changeset[Inbound] = Changeset.create_stream(id, Received(now, envelope, owner, trace_context))
        if drop_reason:
            changeset.add(e.Dropped(now, drop_reason, envelope.incoming.rejection_reason))
        elif merge_target_id:
            changeset.add(e.Merged(now, merge_target_id))
        if envelope.ack == "immediate":
            changeset.add(e.Acked(now, "immediate", envelope.incoming.ack_reason or self._options.ack_reason))
        elif envelope.ack == "after_record" or drop_reason or merge_target_id:
            changeset.add(e.Acked(now, envelope.ack))
        return changeset

    async def _get_bypass_commands(self) -> Collection[str]:
        if self._bypass_commands is not None:
            return self._bypass_commands
        return (await load_channel_state(self._store, self._channel.name)).bypass_commands

    async def _apply_route(self, envelope: InboundEnvelope) -> InboundEnvelope:
        try:
            session = self._route(envelope) if self._route else None
            if isawaitable(session):
                session = await asyncio.wait_for(session, self._options.timeout)
        except Exception as error:
            # The default session is safe: it exposes nothing beyond the conversation's own messages.
            log.error("%s: the route hook failed: %s", envelope.channel, format_error(error))
            return envelope
        return replace(envelope, session=str(session)) if session else envelope

    async def _resolve_button_reference(self, click: Incoming) -> Incoming:
        if (reference := parse_button_reference(click.value or "")) is None:
            return click
        id, index = reference
        sent = (await self._store.load([id])).get(id)
        # A client can send any value, so a reference is valid only for a message that was sent to this chat.
        if (
            isinstance(sent, Outbound)
            and sent.intent.channel == self._channel.name
            and sent.target.id in click.chat_ids
        ):
            buttons = list(chain.from_iterable(sent.intent.body.buttons))
            if index < len(buttons):
                return replace(click, value=buttons[index].value or buttons[index].label)
        return replace(click, rejection_reason="the button reference matches no message in this chat")

    async def _apply_report(self, incoming: Incoming, report: Report) -> str | None:
        name, chat, id = self._channel.name, incoming.target.id, report.message_id
        if id is None and (platform_id := report.platform_id):
            id = (await self._store.read(lambda sql: receipt_index.find_message_ids(sql, chat, platform_id))).get(name)
        state = None if id is None or not id.isalnum() else (await self._store.load([id])).get(id)
        if not isinstance(state, Outbound) or state.intent.channel != name:
            return None
        now = self._now
        after = await self._store.update_with_retry(
            state, lambda latest: decide_on_delivery_report(latest, report, now())
        )
        if after.delivery == "undeliverable" != state.delivery:
            log.warning("%s to %s was accepted, but cannot be delivered (%s)", id, state.intent.address, report.detail)
        return id
