"""Renders an intent into its batch: the fixed list of units, one for each platform call."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from ...adapters.markdown import has_user_mention
from ...adapters.support.previews import add_placeholders
from ...domain.batch import Unit
from ...domain.content import Body
from ...domain.event import Event
from ...domain.failure import Failure
from ...domain.live.state import Preview
from ...domain.outbound import events as e
from ...domain.outbound.deferral import decide_on_deferral
from ...domain.outbound.retry_policy import create_batch_event
from ...domain.outbound.state import Outbound
from ...domain.receipt import ReceiptPart, get_visible_parts
from ...domain.silent_marker import is_silent_marker
from ..channel.runtime import ChannelRuntime
from ..delivery_store import DeliveryStore
from ..hooks import HookFailed, HookRunner
from ..redacted_logging import format_error
from .reaction_planner import plan_reaction
from .revision_history import RevisionHistory, read_revision_history

MAX_INLINE_LENGTH = 20_000
"""A text with more characters is rendered in a thread, so that it does not block the event loop."""


class BatchPlanner:
    def __init__(self, channel: ChannelRuntime, store: DeliveryStore, hooks: HookRunner) -> None:
        self._channel = channel
        self._adapter = channel.adapter
        self._now = channel.runtime.now
        self._store = store
        self._hooks = hooks

    def is_inline(self, state: Outbound) -> bool:
        """Return whether `plan` finishes without suspending."""
        intent = state.intent
        is_short = len(intent.body.text) <= MAX_INLINE_LENGTH
        return is_short and intent.action == "send" and not self._hooks.has_hooks("before_send")

    async def plan(self, state: Outbound) -> Event:
        """Return `BatchRendered`, or the `Deferred`, `Suppressed` or `Failed` event that says why there is no batch."""
        intent = state.intent
        if intent.reaction is not None:
            return await plan_reaction(state, self._store, self._channel.runtime.read_clock(), self._channel.options)
        if intent.body.visible_to is not None and not self._adapter.capabilities.ephemeral:
            return self._create_failed_event("this worker's channel has no ephemeral messages")
        history = None if intent.target_message_id is None else await self._read_history(state)
        if history is not None and (deferred := self._decide_on_deferral(state, history)):
            return deferred
        body: Body | None = intent.body
        if intent.action != "delete" and self._hooks.has_hooks("before_send"):
            try:
                body = await self._hooks.apply_before_send_hooks(state.message)
            except HookFailed as error:
                return self._create_failed_event(str(error))
        if body is None:
            return e.Suppressed(self._now(), "vetoed by a before_send hook")
        if history is not None:
            return await self._plan_revision(state, body, history)
        if (state.live or intent.relation_kind in ("reply", "followup")) and self._is_silent(body):
            texts = self._channel.options.silent_fallback
            units = [unit for text in texts for unit in self._adapter.render(state.id, Body(text))]
            return (
                create_batch_event(state, units, self._now()) if units else e.Suppressed(self._now(), "a silent reply")
            )
        return await self._render_batch(state, body)

    async def _read_history(self, state: Outbound) -> RevisionHistory:
        history = await self._store.read(partial(read_revision_history, revision=state))
        return RevisionHistory(get_visible_parts(state.intent.target_parts)) if history is None else history

    def _decide_on_deferral(self, state: Outbound, history: RevisionHistory) -> e.Deferred | None:
        if history.get_blocking_failure(state.intent):
            return None
        now = self._channel.runtime.read_clock()
        return decide_on_deferral(state, history.related_messages, now, self._channel.options)

    async def _plan_revision(self, state: Outbound, body: Body, history: RevisionHistory) -> Event:
        intent = state.intent
        if failure := history.get_blocking_failure(intent):
            return e.Failed(self._now(), failure)
        event = await self._render_batch(state, body, history.visible_parts)
        if isinstance(event, e.Failed):
            return event
        has_content = isinstance(event, e.BatchRendered) and any(unit.text or unit.native for unit in event.units)
        if intent.action == "edit" and not has_content:
            return self._create_failed_event("the edit has nothing visible")
        history = await history.cancel_outdated(intent, self._store, self._now())
        # A delete has not waited for unconfirmed edits. If it fails, the next edit must still find them.
        skips_wait = intent.action == "delete" and any(message.unconfirmed_edit for message in history.related_messages)
        is_baseline = isinstance(event, e.BatchRendered) and history.is_final and not skips_wait
        return replace(event, baseline=tuple(history.visible_parts)) if is_baseline else event

    async def _render_batch(self, state: Outbound, body: Body, visible_parts: Sequence[ReceiptPart] = ()) -> Event:
        try:
            if len(body.text) > MAX_INLINE_LENGTH:
                units = await self._channel.run_in_thread(partial(self._render_units, state, body, visible_parts))
            else:
                units = self._render_units(state, body, visible_parts)
        except Exception as error:
            return self._create_failed_event(f"cannot be rendered: {format_error(error)}")
        return create_batch_event(state, units, self._now())

    def _render_units(self, state: Outbound, body: Body, visible_parts: Sequence[ReceiptPart]) -> list[Unit]:
        adapter = self._adapter
        if state.intent.action == "delete":
            return [Unit(part.kind, action="delete", target_part=part) for part in visible_parts]
        if state.intent.action == "edit":
            return adapter.render_edit(state.id, body, visible_parts)
        if previews := self._get_reusable_previews(state, body):
            return adapter.preview_renderer.plan_final_edits(state.id, body, previews)
        units = adapter.render(state.id, body)
        is_anchored = (body.anchored or adapter.options.anchored) and state.intent.body.visible_to is None
        return add_placeholders(units, adapter.capabilities) if is_anchored else units

    def _get_reusable_previews(self, state: Outbound, body: Body) -> tuple[Preview, ...]:
        live = state.live
        # An edit cannot add media, and notifies nobody.
        if (
            live is None
            or body.attachments
            or body.poll
            or body.mentions
            or has_user_mention(body, self._adapter.dialect)
        ):
            return ()
        return live.previews if live.can_finalize_in_place(self._now(), self._adapter.options.stale_after) else ()

    def _is_silent(self, body: Body) -> bool:
        return is_silent_marker(body.text, self._channel.options.silent_marker) and not (body.attachments or body.poll)

    def _create_failed_event(self, detail: str) -> Event:
        return e.Failed(self._now(), Failure("invalid_payload", detail, not_posted=True))
