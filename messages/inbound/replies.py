"""Sends each of a handler's replies once, although the handler can run several times.

A reply's key is the inbound message's id plus the reply's name, which by default is its ordinal in the run. A rerun
therefore derives the same keys, and `corrections` decides what happens to different content under a recorded key. A
status line is the next reply, opened early as a live message.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from itertools import count, takewhile

from msgspec.structs import replace

from ...domain.errors import InvalidMessage, KeyReused, MessageErased
from ...domain.event import Event
from ...domain.ids import derive_id
from ...domain.inbound import commands
from ...domain.inbound.events import NAMED_PREFIX, QuestionOpened
from ...domain.inbound.state import Inbound
from ...domain.live.events import LiveInterrupted, LiveTakenOver
from ...domain.options import LiveMode
from ...domain.outbound.result import SendResult, build_send_result, is_finished
from ...domain.outbound.state import Outbound
from ...domain.relation import Reply
from ...domain.strings import normalize_strings
from ...projections.message_index import load_caused_messages
from ...replay.inbound.handler_context import HandlerContext
from ...replay.restore import get_restore_event
from ..engine import Engine
from ..enqueue import record_and_start_sending, record_intent
from ..live.message import (
    DraftFactory,
    FinalOutcome,
    LiveMessage,
    mark_previews_stale,
    open_live_message,
    reopen_live_message,
)
from ..options import SendOptions
from ..validation import Destination, Draft, check_timeout
from .corrections import Corrections
from .scope import Scope, enter_scope, get_scope


def build_reply_draft(
    engine: Engine, state: Inbound, name: str, text: str, options: SendOptions, quote: str | None = None
) -> Draft:
    if options.get("relation") is not None:
        raise InvalidMessage("a reply's relation is derived from its event: pass reply_to, or use messages.send")
    envelope, incoming, options = state.envelope, state.envelope.incoming, options.copy()
    # In a group chat, a reply has to show which message it answers.
    needs_reference = quote or (incoming.is_group_chat and incoming.is_message_or_command)
    reply_to = options.pop("reply_to", incoming.platform_id if needs_reference else None)
    options["key"] = f"{state.id}:{name}"
    options["relation"] = Reply(reply_to, state.id, incoming.thread, quote, incoming.context)
    destination = Destination(envelope.channel, envelope.conversation, incoming.target)
    draft = engine.draft_builder.build_draft_for(destination, text, options)
    if restored := get_restore_event(engine.sync_store, state, engine.adapters[envelope.channel].capabilities):
        draft = draft._replace(restored=restored)
    if draft.intent.conversation != envelope.conversation:
        # An ephemeral reply that goes to a direct chat stays out of the group's session.
        return draft._replace(id=derive_id(envelope.channel, envelope.conversation, f"{state.id}:{name}"))
    return draft if envelope.session == envelope.address else draft.replace_intent(session=envelope.session)


class _ReplyDraftFactory(DraftFactory):
    def __init__(
        self,
        engine: Engine,
        context: HandlerContext,
        replies: Replies,
        name: str,
        quote: str | None,
        options: SendOptions,
    ) -> None:
        super().__init__(
            engine, lambda text, merged: build_reply_draft(engine, context.state, name, text, merged, quote), options
        )
        self._context = context
        self._replies = replies
        self._name = name

    async def wait_for_result(self, state: Outbound, timeout: float, until: Callable[[Outbound], bool]) -> SendResult:
        await _ack_if_due(self._context)
        self._context.stop_typing()
        with self._context.suspend_timeout():
            return await super().wait_for_result(state, timeout, until) if timeout else build_send_result(state)

    async def resolve_reuse(self, draft: Draft | None, recorded: Outbound, *, is_streamed: bool) -> FinalOutcome:
        corrections = self._replies.corrections
        reply = await corrections.read_reply(recorded)
        if draft is None or reply.has_content(draft):
            corrections.add_unchanged_reply(reply)
            return FinalOutcome(reply.shown, is_superseded=False)
        is_named = self._name.startswith(NAMED_PREFIX)
        await corrections.withhold(draft, reply, is_named=is_named, is_streamed=is_streamed)
        # A rerun may skip this scope, and would then not find the difference again.
        if not is_named and get_scope() is not None:
            await self._replies.deliver_corrections()
        return FinalOutcome(reply.shown, is_superseded=True)

    async def find_streamed_text(self, recorded: Outbound) -> str | None:
        return (await self._replies.corrections.read_reply(recorded)).streamed_text

    def enter_stream_scope(self) -> AbstractContextManager[None]:
        """The scope does not depend on the reply's index, so that a stream's steps keep their names if that shifts."""
        name = self._name if self._name.startswith(NAMED_PREFIX) else "reply"
        return enter_scope((get_scope() or self._replies.top_scope).allocate_name("stream", f"#stream:{name}"))

    async def will_resume(self) -> bool:
        context = self._context
        if context.exit_reason != "evicted" or context.state.status != "waiting":
            return False
        state = await self.engine.store.reload(context.state)
        return state.job.state != "done" and state.cancelled_by is None


class Replies:
    """The replies of one handler invocation."""

    def __init__(self, engine: Engine, context: HandlerContext) -> None:
        self._engine = engine
        self._context = context
        self._reply_count = self._scheduled_count = 0
        self.corrections = Corrections(engine, context)
        self.top_scope = Scope()
        self._is_closed = False
        self._status: tuple[LiveMessage, DraftFactory] | None = None
        self._streaming_reply: LiveMessage | None = None
        self._is_stream_ephemeral = False
        self._open_lock = asyncio.Lock()
        """A status line has the next reply's key, so no reply may use that key while the status is being opened."""

    async def send(
        self, text: str, name: str | None, quote: str | None, timeout: float, options: SendOptions
    ) -> SendResult:
        check_timeout(timeout)
        name = self._name_if_ephemeral(name, options)
        if name is None and options.get("send_at") is not None:
            # Numbered separately, because a status line may have the next ordinal and cannot be scheduled.
            self._scheduled_count += 1
            name = f"scheduled:{self._scheduled_count}"
        async with self._open_lock:
            factory, state = await self._prepare_reply(name, quote, options)
            live = await self._reuse_status(factory, quote, None) if self._can_reuse_status(name) else None
        if live is None:
            draft = factory.build_draft(text, {})
            is_reused, is_superseded = state is not None, False
            try:
                state = await self.record(draft, is_awaited=timeout > 0)
            except KeyReused:
                state, is_reused = await self._engine.store.get(draft.id, Outbound), True
            if state.live is None:
                if is_reused:
                    state, is_superseded = await factory.resolve_reuse(draft, state, is_streamed=False)
                result = await factory.wait_for_result(state, timeout, is_finished)
                return replace(result, superseded=True) if is_superseded else result
            # An earlier run streamed this reply, or showed a status line under its key.
            live = await open_live_message(factory, None)
        async with live:
            return await live.finish(text, timeout=timeout)

    async def record(self, draft: Draft, *, is_awaited: bool = False) -> Outbound:
        self._mark_status_stale()
        engine = self._engine
        state = await (record_and_start_sending(engine, draft) if is_awaited else record_intent(engine.store, draft))
        await _ack_if_due(self._context)
        return state

    async def open_live(
        self, name: str | None, quote: str | None, mode: LiveMode | None, options: SendOptions
    ) -> LiveMessage:
        name = self._name_if_ephemeral(name, options)
        async with self._open_lock:
            factory, _ = await self._prepare_reply(name, quote, options)
            if self._can_reuse_status(name):
                self._streaming_reply = await self._reuse_status(factory, quote, mode)
            else:
                self._mark_status_stale()
                self._streaming_reply = await open_live_message(factory, mode)
            self._is_stream_ephemeral = options.get("visible_to") is not None
            return self._streaming_reply

    async def show_progress(self, text: str) -> None:
        async with self._open_lock:
            if self._is_closed:
                return
            if self._streaming_reply is not None and self._streaming_reply.result is None:
                await self._streaming_reply.progress(text)
                return
            if self._status is None:
                factory = _ReplyDraftFactory(self._engine, self._context, self, str(self._reply_count + 1), None, {})
                self._status = await open_live_message(factory, None), factory
            await self._status[0].progress(text)

    @property
    def streamed_text(self) -> str:
        """The text so far of the live reply that is open, unless it is ephemeral."""
        live = self._streaming_reply
        return live.text if live is not None and live.result is None and not self._is_stream_ephemeral else ""

    async def deliver_corrections(self, question: QuestionOpened | None = None) -> None:
        if await self.corrections.deliver_withheld(question):
            self._mark_status_stale()

    async def finish(self) -> None:
        """Deliver what a handler that ends without an error has withheld."""
        if self._context.attempt == 1:
            return
        inbound_id = self._context.state.id
        if self.corrections.is_due(last_id := self._derive_reply_id(str(self._reply_count))):
            # The run's last reply is its answer, so it replaces the last reply of a longer run.
            messages = await self._engine.store.read(lambda session: load_caused_messages(session, inbound_id))
            states = {message.id: message for message in messages}
            ids = takewhile(states.__contains__, map(self._derive_reply_id, map(str, count(self._reply_count))))
            target_id = next((id for id in reversed([*ids]) if states[id].has_content), last_id)
            self.corrections.set_target(last_id, target_id)
        await self.deliver_corrections()
        await mark_suspended_previews(self._engine, self._context.state)

    async def close(self) -> None:
        self._is_closed = True
        async with self._open_lock:
            if self._status is not None:
                await self._status[0].interrupt("its handler ended without that reply")

    async def _prepare_reply(
        self, name: str | None, quote: str | None, options: SendOptions
    ) -> tuple[DraftFactory, Outbound | None]:
        """Return the next reply's factory, and its message if an earlier run has recorded content for it."""
        name = self._allocate_name(name)
        factory = _ReplyDraftFactory(self._engine, self._context, self, name, quote, options)
        if self._context.attempt > 1:
            self.corrections.count_use(id := self._derive_reply_id(name))
            state = (await self._engine.store.load([id])).get(id)
            if isinstance(state, Outbound) and state.has_content:
                return factory, state
            await self.deliver_corrections()
            self.corrections.add_new_reply(id)
        return factory, None

    def _derive_reply_id(self, name: str) -> str:
        state = self._context.state
        return derive_id(state.envelope.channel, state.envelope.conversation, f"{state.id}:{name}")

    def _can_reuse_status(self, name: str | None) -> bool:
        return name is None and self._status is not None and get_scope() is None

    async def _reuse_status(self, factory: DraftFactory, quote: str | None, mode: LiveMode | None) -> LiveMessage:
        assert self._status is not None
        (status, status_factory), self._status = self._status, None
        try:
            factory.check_options({})
            if mode is None and not (quote or factory.options.get("plain")):
                status_factory.options = factory.options
                return status
            return await reopen_live_message(status, factory, mode)
        except BaseException:
            await status.interrupt("its reply could not be opened")
            raise

    def _mark_status_stale(self) -> None:
        if self._status is not None:
            mark_previews_stale(self._status[0])

    def _name_if_ephemeral(self, name: str | None, options: SendOptions) -> str | None:
        """An ephemeral reply never has the key of a public reply or status line, whose message it would reuse."""
        if options.get("visible_to") is None:
            return name
        if name is not None:
            return f"#ephemeral:{name}"
        return (get_scope() or self.top_scope).allocate_name("ephemeral", "#ephemeral")

    def _allocate_name(self, name: str | None) -> str:
        if name is not None:
            return NAMED_PREFIX + normalize_strings(name)
        if (scope := get_scope()) is not None:
            return f"{scope.prefix}{scope.count_occurrence('reply')}"
        self._reply_count += 1
        return str(self._reply_count)


async def mark_suspended_previews(engine: Engine, state: Inbound) -> None:
    """Mark as interrupted the previews that an eviction left unmarked, once their turn ends without resuming them."""

    def decide(reply: Outbound, at: float) -> list[Event]:
        if reply.live is None or not reply.live.is_suspended:
            return []
        takeover = LiveTakenOver(at, engine.running.worker_id, reply.live.mode)
        return [takeover, LiveInterrupted(at, "its handler ended without that reply")]

    if state.questions:
        for reply in await engine.store.read(lambda session: load_caused_messages(session, state.id)):
            if reply.live is not None and reply.live.is_suspended:
                with suppress(MessageErased):
                    await engine.running.update(reply, decide)


async def _ack_if_due(context: HandlerContext) -> None:
    if context.state.envelope.ack == "after_durable_send":
        with suppress(MessageErased):
            await context.record(commands.ack)
