"""Builds and sends the draft that adds or removes a reaction."""

from ..domain.content import Reaction
from ..domain.errors import InvalidMessage
from ..domain.inbound.state import Inbound
from ..domain.outbound.intent import format_reaction_tag
from ..domain.outbound.result import SendResult
from ..domain.receipt import ReactionAction, Receipt, ReceiptPart
from ..domain.relation import Reply
from .admin.queries import Queries
from .engine import Engine
from .enqueue import send_draft
from .lookup import MessageRef
from .revisions import check_revisable, find_original
from .validation import Destination, Draft, DraftBuilder, Durability, check_name, check_timeout


async def send_reaction(
    engine: Engine,
    queries: Queries,
    action: ReactionAction,
    message: MessageRef,
    emoji: str,
    platform_id: str | None,
    key: str | None,
    durability: Durability,
    timeout: float,
) -> SendResult:
    """`message` is an address if there is a `platform_id`."""
    check_timeout(timeout)
    builder = engine.draft_builder
    if platform_id is None:
        draft = await _build_draft_for_message(builder, queries, action, message, emoji, key)
    elif isinstance(message, str):
        destination = builder.parse_address(message)
        id = check_name("platform_id", str(platform_id) if isinstance(platform_id, int) else platform_id)
        draft = _build_draft(
            builder, destination, action, Reaction(emoji), ReceiptPart(id, destination.target.thread), key
        )
    else:
        raise InvalidMessage(f"with platform_id, message must be an address, not {type(message).__name__}")
    if not is_supported(engine, draft):
        return build_suppressed_result(draft.id)
    return await send_draft(engine, draft, durability, timeout)


def build_event_reaction_draft(
    builder: DraftBuilder, event: Inbound, action: ReactionAction, emoji: str, key: str | None
) -> Draft:
    """Return the draft of a reaction to the message that `event` is, edits, reacts to or is a click on."""
    envelope, incoming = event.envelope, event.envelope.incoming
    is_from_sender = incoming.is_message_or_command or incoming.kind == "edit"
    reaction = Reaction(emoji, incoming.sender.id if incoming.sender and is_from_sender else None)
    destination = Destination(envelope.channel, envelope.conversation, incoming.target)
    part = ReceiptPart(incoming.platform_id, incoming.target.thread or incoming.thread)
    draft = _build_draft(builder, destination, action, reaction, part, key)
    return draft.replace_intent(relation=Reply(None, event.id, incoming.thread, None, incoming.context))


def is_supported(engine: Engine, draft: Draft) -> bool:
    """Return False if the chat has no reactions, or the event has no message, such as a slash command."""
    intent = draft.intent
    return engine.adapters[intent.channel].supports_reactions(intent.target) and all(
        part.platform_id for part in intent.target_parts
    )


def build_suppressed_result(id: str) -> SendResult:
    return SendResult("suppressed", id, durable=False)


async def _build_draft_for_message(
    builder: DraftBuilder, queries: Queries, action: ReactionAction, message: MessageRef, emoji: str, key: str | None
) -> Draft:
    original = await (queries.find(message) if isinstance(message, str) else find_original(queries, message))
    if isinstance(original, Inbound):
        return build_event_reaction_draft(builder, original, action, emoji, key)
    check_revisable(original, "react to")
    if isinstance(original, Receipt):
        destination = builder.get_destination(original.channel, original.target)
        return _build_draft(builder, destination, action, Reaction(emoji), original.primary, key)
    intent = original.intent
    subject = intent.target_parts[0] if intent.target_parts else intent.target_message_id or original.id
    destination = Destination(intent.channel, intent.conversation, original.target)
    return _build_draft(builder, destination, action, Reaction(emoji), subject, key)


def _build_draft(
    builder: DraftBuilder,
    destination: Destination,
    action: ReactionAction,
    reaction: Reaction,
    subject: ReceiptPart | str,
    key: str | None,
) -> Draft:
    """`subject` is a platform message, or the id of a message in the ledger."""
    emoji = check_name("emoji", reaction.emoji)
    if len(emoji.split()) != 1:
        raise InvalidMessage(f"emoji must be one emoji, got {emoji!r}")
    message_id, parts = (subject, ()) if isinstance(subject, str) else (None, (subject,))
    subject_id = subject if isinstance(subject, str) else subject.platform_id or ""
    tag = format_reaction_tag(destination.channel, destination.target, subject_id)
    return builder.build_draft_for(destination, "", {"key": key, "tags": [tag]}).replace_intent(
        action=action,
        reaction=Reaction(emoji, reaction.author_id),
        reacted_message_id=message_id,
        target_parts=parts,
        required_hooks=(),
    )
