"""A button handler's edits of the clicked message."""

from contextlib import suppress

import msgspec

from ...domain.errors import InvalidMessage, KeyReused
from ...domain.ids import derive_id
from ...domain.inbound.incoming import Incoming
from ...domain.outbound.result import SendResult, build_send_result
from ...domain.outbound.state import Outbound
from ...domain.receipt import ReceiptPart
from ...domain.relation import Reply
from ...projections import receipt_index
from ...replay.inbound.handler_context import HandlerContext
from ...store import stream_reader
from ...store.sql import SqlSession
from ..admin.transcripts import find_last_revision
from ..engine import Engine
from ..enqueue import send_draft
from ..options import SendOptions
from ..reactions import build_suppressed_result
from ..revisions import build_edit_draft
from ..validation import Destination, check_timeout, expand_iterators
from .replies import Replies
from .scope import get_scope


def require_click(incoming: Incoming, method: str) -> None:
    if incoming.kind != "action":
        raise InvalidMessage(f"{method} requires a button click, and this event's kind is {incoming.kind!r}")


class ClickedMessage:
    """An edit's key is a hash of its arguments and of the run's previous edit.

    A rerun therefore repeats no edit, and makes every edit from the first one that differs.
    """

    def __init__(self, engine: Engine, context: HandlerContext, replies: Replies) -> None:
        self._engine = engine
        self._context = context
        self._replies = replies
        self._digests_by_scope: dict[str, str] = {}

    async def edit(self, text: str | None, timeout: float, options: SendOptions) -> SendResult:
        engine, state, options = self._engine, self._context.state, expand_iterators(options)
        envelope, incoming = state.envelope, state.envelope.incoming
        require_click(incoming, "edit_message")
        check_timeout(timeout)
        destination = Destination(envelope.channel, envelope.conversation, incoming.target)
        name = self._allocate_name(destination, text, options)
        original, latest = await engine.store.read(self._read_message)
        visible_to = None if original is None else original.intent.body.visible_to
        capabilities = engine.adapters[envelope.channel].capabilities
        if not incoming.platform_id and incoming.is_group_chat and incoming.sender and capabilities.ephemeral:
            # A clicked message without an id may be ephemeral.
            visible_to = incoming.sender.id
        if visible_to or not (capabilities.edit and incoming.platform_id):
            if text is None:
                return build_suppressed_result(derive_id(state.id, name))
            return await self._replies.send(text, name, None, timeout, options | {"visible_to": visible_to})
        if text is None:
            if latest is None:
                raise InvalidMessage("edit_message needs text, because the clicked message is not in the ledger")
            text, options = latest.intent.body.text, SendOptions(plain=latest.intent.body.plain) | options
        options |= {
            "key": f"{state.id}:{name}",
            "relation": Reply(None, state.id, incoming.thread, None, incoming.context),
        }
        if original is None:
            part = ReceiptPart(incoming.platform_id, incoming.target.thread or incoming.thread)
            id = derive_id(envelope.channel, incoming.target.id, "platform_id", incoming.platform_id)
            draft = build_edit_draft(engine.draft_builder, destination, id, (part,), text, options)
        else:
            # In the original's partition, so that it keeps its order among the other revisions.
            destination = Destination(envelope.channel, original.intent.conversation, original.target)
            id, parts = original.intent.target_message_id or original.id, original.intent.target_parts
            draft = build_edit_draft(engine.draft_builder, destination, id, parts, text, options)
        # The key is reused if the text was kept, and has changed since an earlier run.
        with suppress(KeyReused), self._context.suspend_timeout():
            return await send_draft(engine, draft, "required", timeout)
        return build_send_result(await engine.store.get(draft.id, Outbound))

    def _allocate_name(self, destination: Destination, text: str | None, options: SendOptions) -> str:
        prefix = scope.prefix if (scope := get_scope()) else ""
        draft = self._engine.draft_builder.build_draft_for(destination, "-" if text is None else text, options)
        content = msgspec.json.encode([text is None, draft.check_encoding().intent.body]).decode()
        self._digests_by_scope[prefix] = derive_id(self._digests_by_scope.get(prefix, prefix), content)
        return f"#edit:{self._digests_by_scope[prefix]}"

    def _read_message(self, session: SqlSession) -> tuple[Outbound, Outbound] | tuple[None, None]:
        """Return the message that posted the clicked one, and its last revision."""
        envelope, incoming = self._context.state.envelope, self._context.state.envelope.incoming
        ids = receipt_index.find_message_ids(session, incoming.target.id, incoming.platform_id or "")
        id = ids.get(envelope.channel, "")
        if not isinstance(original := stream_reader.load_states(session, [id]).get(id), Outbound):
            return None, None
        return original, find_last_revision(session, original)
