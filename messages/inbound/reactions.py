"""A handler's reactions, and the channel's working reaction.

The working reaction's removal is recorded first, as a message that is reserved for this worker. The end of the attempt
releases it. If the worker dies, recovery releases it as it does any reservation.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from ...domain.errors import MessageErased, StoreError
from ...domain.event import Event
from ...domain.outbound import reservation
from ...domain.outbound.result import SendResult
from ...domain.outbound.state import Outbound
from ...domain.receipt import ReactionAction
from ...replay.inbound.handler_context import HandlerContext
from ..engine import Engine
from ..enqueue import record_intent, send_draft
from ..reactions import build_event_reaction_draft, build_suppressed_result, is_supported
from ..validation import Draft, check_name, check_timeout
from .scope import Scope, get_scope

REMOVAL_LIFETIME_SECONDS = 365 * 86400.0
"""A removal's lifetime starts with the turn, which can wait for an answer for days."""


async def send_handler_reaction(
    engine: Engine, context: HandlerContext, top_scope: Scope, action: ReactionAction, emoji: str, timeout: float
) -> SendResult:
    check_timeout(timeout)
    name = (get_scope() or top_scope).allocate_name("reaction", f"{action}:{check_name('emoji', emoji)}")
    state = context.state
    draft = build_event_reaction_draft(engine.draft_builder, state, action, emoji, f"{state.id}:{name}")
    if not is_supported(engine, draft):
        return build_suppressed_result(draft.id)
    with context.suspend_timeout():
        return await send_draft(engine, draft, "required", timeout)


@asynccontextmanager
async def show_working_reaction(engine: Engine, context: HandlerContext, emoji: str) -> AsyncIterator[None]:
    state, replayer, store = context.state, engine.running, engine.store

    def build_draft(action: ReactionAction, attempt: int) -> Draft:
        key = f"{state.id}:working:{attempt}:{action}"
        return build_event_reaction_draft(engine.draft_builder, state, action, emoji, key)

    async def release_removal(id: str) -> None:
        if isinstance(removal := (await store.load([id])).get(id), Outbound):
            with suppress(MessageErased):
                await replayer.update(removal, _decide_on_release)

    addition = build_draft("add_reaction", context.attempt)
    if not (state.envelope.incoming.is_message_or_command and is_supported(engine, addition)):
        yield
        return
    if context.attempt > 1:
        # Recovery could release it after this attempt's addition.
        await release_removal(build_draft("remove_reaction", context.attempt - 1).id)
    draft = build_draft("remove_reaction", context.attempt).replace_intent(expire_after=REMOVAL_LIFETIME_SECONDS)
    with replayer.reserve(draft.id):
        await record_intent(store, draft, draft.create_changeset(engine.runtime.now(), replayer.worker_id))
    try:
        await record_intent(store, addition.replace_intent(removal_id=draft.id))
        yield
    finally:
        with suppress(StoreError), replayer.release_on_error(draft.id):
            await release_removal(draft.id)


def _decide_on_release(removal: Outbound, at: float) -> list[Event]:
    return reservation.release(removal, at, "its turn has ended")
