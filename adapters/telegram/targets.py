"""Telegram addresses: a chat id or @username, and an optional topic.

The id of a business chat includes its connection, because its messages and their ids are independent of the bot's own
chat with the same user.
"""

import re

from ...domain.errors import InvalidMessage
from ...domain.target import Target
from ...domain.value import Json
from ..call import refused

GENERAL_TOPIC = "1"
"""In a forum, this topic is the group itself, and the Bot API rejects it as a `message_thread_id`."""

_MAX_BASIC_GROUP_ID_LENGTH = len("-999999999999")
_DIRECT_TOPIC_PREFIX = "direct:"
_USER_ID = re.compile(r"[1-9]\d{0,18}", re.ASCII)
_ADDRESS = re.compile(r"(-?[1-9]\d{0,18}|@[A-Za-z]\w{2,31})(?:/([1-9]\d{0,9}))?", re.ASCII)
_DIRECT_TOPIC_ADDRESS = re.compile(rf"(-[1-9]\d{{0,18}})/({_DIRECT_TOPIC_PREFIX}[1-9]\d{{0,18}})", re.ASCII)
_BUSINESS_ADDRESS = re.compile(r"([1-9]\d{0,18}@[\w=-]{1,256})(?:/([1-9]\d{0,9}))?", re.ASCII)


def parse_target(target: str) -> Target:
    if (match := _ADDRESS.fullmatch(target)) is None:
        if match := _DIRECT_TOPIC_ADDRESS.fullmatch(target) or _BUSINESS_ADDRESS.fullmatch(target):
            return Target("direct", match[1], thread=match[2])
        raise InvalidMessage(f"{target!r} is not a Telegram chat: use 12345, -100123, @name, or -100123/7 for a topic")
    chat, topic = match[1].lower(), match[2]
    chat_target = Target("channel" if chat[0] == "@" else "group" if chat[0] == "-" else "direct", chat)
    if topic is None or (topic == GENERAL_TOPIC and is_shared(chat_target)):
        return chat_target
    return Target("thread", chat, thread=topic)


def format_chat(chat_id: int, business_connection_id: str | None) -> str:
    return f"{chat_id}@{business_connection_id}" if business_connection_id else str(chat_id)


def format_thread(forum_topic_id: int | str | None, direct_topic_id: int | str | None) -> str | None:
    """`direct_topic_id` identifies one user's topic in a channel's direct messages chat."""
    if direct_topic_id:
        return f"{_DIRECT_TOPIC_PREFIX}{direct_topic_id}"
    return str(forum_topic_id) if forum_topic_id else None


def build_chat_fields(chat: str) -> Json:
    if (connection_id := get_connection_id(chat)) is None:
        return {"chat_id": chat}
    return {"chat_id": chat.partition("@")[0], "business_connection_id": connection_id}


def get_connection_id(chat: str) -> str | None:
    return chat.partition("@")[2] if is_business_chat(chat) else None


def build_thread_fields(target: Target, thread: str | None) -> Json:
    """Raise `PlatformError` if `thread` is not a topic."""
    if thread is None or (thread == GENERAL_TOPIC and is_shared(target)):
        return {}
    if not (topic_id := thread.removeprefix(_DIRECT_TOPIC_PREFIX)).isdecimal():
        raise refused("not_found", f"{thread!r} is not a Telegram topic")
    return {"direct_messages_topic_id" if is_direct_topic(thread) else "message_thread_id": int(topic_id)}


def is_user_id(text: str) -> bool:
    return _USER_ID.fullmatch(text) is not None


def is_business_chat(chat: str) -> bool:
    return chat.find("@") > 0


def is_direct_topic(thread: str | None) -> bool:
    return thread is not None and thread.startswith(_DIRECT_TOPIC_PREFIX)


def is_shared(target: Target) -> bool:
    """Return whether `target` is a group or a channel. A private chat has a positive id, and no usable username."""
    return target.id.startswith(("-", "@"))


def has_own_id_sequence(chat: str) -> bool:
    """Return whether `chat` may be a supergroup or a channel. A bot's other chats share one sequence of message ids."""
    return chat.startswith(("@", "-100")) or (chat.startswith("-") and len(chat) > _MAX_BASIC_GROUP_ID_LENGTH)
