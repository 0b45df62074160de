"""Builds the draft of an edit or a delete of an earlier message."""

from contextlib import suppress
from typing import Protocol

from ..domain.errors import InvalidMessage, NotFound
from ..domain.outbound.result import SendResult
from ..domain.outbound.state import Outbound
from ..domain.receipt import REACTION_ACTIONS, Action, Receipt, ReceiptPart
from .lookup import MessageRef
from .options import SendOptions
from .validation import Destination, Draft, DraftBuilder


class MessageSource(Protocol):
    async def get(self, message: MessageRef) -> Outbound: ...


async def build_revision_draft(
    builder: DraftBuilder, source: MessageSource, action: Action, sent: MessageRef, text: str, options: SendOptions
) -> Draft:
    check_revisable(original := await find_original(source, sent), action)
    if isinstance(original, Receipt):
        original_id, parts = original.message_id, original.parts
        destination = builder.get_destination(original.channel, original.target)
    else:
        # A revision of a revision applies to the first message.
        original_id, parts = original.intent.target_message_id or original.id, original.intent.target_parts
        destination = Destination(original.intent.channel, original.intent.conversation, original.target)
    if not getattr(builder.get_adapter(destination.channel).capabilities, action):
        raise InvalidMessage(f"the channel {destination.channel!r} cannot {action} messages")
    if action == "edit":
        return build_edit_draft(builder, destination, original_id, parts, text, options)
    draft = builder.build_draft_for(destination, text, options)
    return draft.replace_intent(action=action, target_message_id=original_id, target_parts=parts)


def build_edit_draft(
    builder: DraftBuilder,
    destination: Destination,
    original_id: str,
    parts: tuple[ReceiptPart, ...],
    text: str,
    options: SendOptions,
) -> Draft:
    draft = builder.build_draft_for(destination, text, options)
    if not text.strip():
        raise InvalidMessage("an edit needs text: use delete to remove a message")
    return draft.replace_intent(action="edit", target_message_id=original_id, target_parts=parts)


def check_revisable(message: Outbound | Receipt, verb: str) -> None:
    if isinstance(message, Receipt):
        id, visible_to = message.message_id, message.visible_to
        is_reaction = any(part.action in REACTION_ACTIONS for part in message.parts)
    else:
        id, visible_to, is_reaction = message.id, message.intent.body.visible_to, message.intent.reaction is not None
    if is_reaction or visible_to is not None:
        raise InvalidMessage(f"cannot {verb} {id}, which is {'a reaction' if is_reaction else 'ephemeral'}")


async def find_original(source: MessageSource, sent: MessageRef) -> Outbound | Receipt:
    """Return the recorded message, or the receipt of one that was sent without a record."""
    match sent:
        case str() | SendResult(durable=True):
            return await source.get(sent)
        case Receipt():
            with suppress(NotFound):
                return await source.get(sent)
            return sent
        case SendResult(receipt=Receipt() as receipt):
            return receipt
        case SendResult():
            raise NotFound(f"the message {sent.id} was neither recorded nor posted")
    raise InvalidMessage(f"sent must be a result, a receipt, an id or a key, not {type(sent).__name__}")
