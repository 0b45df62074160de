"""Translates Telegram updates into inbound events."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.target import Target
from ...domain.value import Json
from ..receiver import build_unsupported, find_id
from . import ephemeral, rich_text, targets
from .content import build_body, format_text
from .payloads import CallbackQuery, Message, Reaction, Update, UserOrChat

KINDS = Update.__struct_fields__

_SERVICE_USER_ID = 777000
"""The sender of Telegram's own notifications, which is not marked as a bot."""


def translate(raw: Json, bot: UserOrChat) -> Incoming:
    """Raise `ValueError` if `raw` has no `update_id`. Otherwise an unreadable update has kind `other`."""
    if not isinstance(raw, dict) or type(update_id := raw.get("update_id")) is not int:
        raise ValueError("a Telegram update must be an object with an integer update_id")
    incoming = None
    with suppress(msgspec.ValidationError, UnicodeError, RecursionError):
        incoming = _translate_update(msgspec.convert(raw, Update), bot)
    stored = {name: _remove_topic_creator(event) for name, event in raw.items()}
    incoming = replace(incoming, raw=stored) if incoming else build_unsupported("", find_target(raw), stored)
    # Update ids restart at random, so an id alone could be mistaken for the redelivery of an old update.
    event_id = f"{update_id}:{incoming.platform_id or ''}"
    return replace(incoming, event_id=event_id, cursor=str(update_id + 1))


def find_target(raw: object) -> Target | None:
    """Return the conversation that an update of any kind or shape names."""
    for event in raw.values() if isinstance(raw, dict) else ():
        for source in (event, event.get("message")) if isinstance(event, dict) else ():
            with suppress(ValueError):
                chat = UserOrChat(int(find_id(source, "chat.id") or ""), find_id(source, "chat.type") or "private")
                in_topic = isinstance(source, dict) and source.get("is_topic_message")
                topic = find_id(source, "message_thread_id") if in_topic else None
                thread = targets.format_thread(topic, find_id(source, "direct_messages_topic.topic_id"))
                return _build_target(chat, thread, find_id(source, "business_connection_id"))
    return None


def _remove_topic_creator(event: Any) -> object:
    """A topic's messages quote its creation. With its `from`, erasing the creator would have to erase them all."""
    match event:
        case {"reply_to_message": {"forum_topic_created": _, "from": _, **fields} as parent}:
            return {**event, "reply_to_message": {"forum_topic_created": parent["forum_topic_created"], **fields}}
        case {"message": dict(message)} if "message" not in message:
            return {**event, "message": _remove_topic_creator(message)}
    return event


def _translate_update(update: Update, bot: UserOrChat) -> Incoming | None:
    if message := update.message or update.channel_post or update.business_message:
        return _translate_message(message, bot, is_edit=False)
    if message := update.edited_message or update.edited_channel_post or update.edited_business_message:
        return _translate_message(message, bot, is_edit=True)
    if update.callback_query:
        return _translate_callback_query(update.callback_query)
    return _translate_reaction(update.message_reaction, bot) if update.message_reaction else None


def _translate_message(message: Message, bot: UserOrChat, *, is_edit: bool) -> Incoming:
    body = build_body(message)
    parent = message.reply_to_message
    # In a topic, a message that is not a reply has the topic's first message as its parent.
    if parent and message.is_topic_message and parent.message_id == message.message_thread_id:
        parent = None
    is_reply_to_bot = parent is not None and _is_bot(parent.author, bot)
    incoming = Incoming(
        "",
        "other" if not (body.text or body.attachments) else "edit" if is_edit else "message",
        _get_message_target(message),
        # For an anonymous admin or a channel, `from` is a shared placeholder, often marked as a bot.
        _build_sender(message.sender_chat or message.author),
        body,
        platform_id=str(message.message_id),
        reply_to=str(parent.message_id) if parent else None,
        timestamp=message.edit_date or message.date,
        album=message.media_group_id,
        mentioned=is_reply_to_bot or _has_mention(message, bot),
        own=_is_bot(message.author, bot) or _is_from_business_account(message),
        rejection_reason="the message is an automatic copy of a channel post" if message.is_automatic_forward else None,
    )
    if message.ephemeral_message_id is not None:
        if message.author is None:
            return replace(incoming, rejection_reason="the ephemeral message has no sender who could receive a reply")
        context = ephemeral.build_message_context(message.author.id, message.ephemeral_message_id, message.date)
        incoming = replace(incoming, context=context, platform_id=None)  # Its `message_id` is 0.
    # A forwarded command is not the sender's own.
    is_typed = incoming.kind == "message" and not (message.forward_origin or message.is_automatic_forward)
    entities = message.entities or message.caption_entities
    if is_typed and entities and entities[0].type == "bot_command" and entities[0].offset == 0:
        return _parse_command(incoming, format_text(message), entities[0].length, bot)
    return incoming


def _is_from_business_account(message: Message) -> bool:
    """A business chat also delivers what the account sends, and its id is that of the customer."""
    return bool(message.business_connection_id and message.author and message.author.id != message.chat.id)


def _parse_command(incoming: Incoming, text: str, length: int, bot: UserOrChat) -> Incoming:
    name, _, addressee = text[1:length].lower().partition("@")
    is_for_bot = addressee == (bot.username or "").lower()
    return replace(
        incoming,
        kind="command",
        body=replace(incoming.body, text=text),
        value=name,
        arguments=text[length:].strip(),
        mentioned=incoming.mentioned or is_for_bot,
        rejection_reason=f"the command is for @{addressee}" if addressee and not is_for_bot else None,
    )


def _translate_callback_query(query: CallbackQuery) -> Incoming | None:
    if query.message is None or query.data is None:  # An inline result, which has no chat, or a game.
        return None
    target, message_id = _get_message_target(query.message), str(query.message.message_id)
    if (ephemeral_id := query.message.ephemeral_message_id) is not None:
        message_id = ephemeral.format_id(query.author.id, ephemeral_id)
    context = ephemeral.build_callback_context(query.author.id, query.id, is_ephemeral=ephemeral_id is not None)
    return Incoming(
        "", "action", target, _build_sender(query.author), platform_id=message_id, value=query.data, context=context
    )


def _translate_reaction(reaction: Reaction, bot: UserOrChat) -> Incoming:
    added = next((emoji for emoji in reaction.new_reaction if emoji not in reaction.old_reaction), None)
    return Incoming(
        "",
        "reaction",
        _build_target(reaction.chat),
        _build_sender(reaction.actor_chat or reaction.user),
        platform_id=str(reaction.message_id),
        timestamp=reaction.date,
        value=(added.emoji or added.custom_emoji_id or added.type) if added else None,
        own=_is_bot(reaction.user, bot),
    )


def _get_message_target(message: Message) -> Target:
    # Outside a forum, `message_thread_id` only identifies a chain of replies.
    topic = message.message_thread_id if message.is_topic_message else None
    direct_topic = message.direct_messages_topic
    thread = targets.format_thread(topic, direct_topic.topic_id if direct_topic else None)
    return _build_target(message.chat, thread, message.business_connection_id)


def _build_target(chat: UserOrChat, thread: str | None = None, business_connection_id: str | None = None) -> Target:
    if chat.type == "private" or targets.is_direct_topic(thread):
        return Target("direct", targets.format_chat(chat.id, business_connection_id), thread=thread)
    if thread is not None and thread != targets.GENERAL_TOPIC:
        return Target("thread", str(chat.id), thread=thread)
    return Target("channel" if chat.type == "channel" else "group", str(chat.id))


def _build_sender(user: UserOrChat | None) -> Sender | None:
    if user is None:
        return None
    return Sender(str(user.id), user.name or None, user.username, user.is_bot or user.id == _SERVICE_USER_ID)


def _is_bot(user: UserOrChat | None, bot: UserOrChat) -> bool:
    return user is not None and user.id == bot.id


def _has_mention(message: Message, bot: UserOrChat) -> bool:
    if message.rich_message:
        return rich_text.has_mention(message.rich_message, bot)
    text, entities = message.text or message.caption, message.entities or message.caption_entities
    if not entities:
        return False
    encoded_text, username = text.encode("utf-16-le"), f"@{bot.username}".lower().encode("utf-16-le")
    return any(
        encoded_text[2 * entity.offset : 2 * (entity.offset + entity.length)].lower() == username
        if entity.type == "mention"
        else _is_bot(entity.user, bot)
        for entity in entities
    )
