"""One chat's state: its messages, their id sequence, and which of them the bot may edit."""

import random
import time
from dataclasses import dataclass, field

EDITABLE_CONTENT = {"text", "rich_message", "animation", "photo", "video", "audio", "voice", "document"}


class IdSequence:
    """Issues increasing message ids, and skips between 0 and `max_gap` ids before each."""

    def __init__(self):
        self.next_id, self.max_gap, self.random = 1, 0, random.Random(0)

    def allocate_id(self):
        message_id = self.next_id + (self.random.randint(0, self.max_gap) if self.max_gap else 0)
        self.next_id = message_id + 1
        return message_id


@dataclass
class Chat:
    """Every chat and topic exists, unless a test changes these fields."""

    info: dict
    sequence: IdSequence
    messages: dict = field(default_factory=dict)
    own_ids: set = field(default_factory=set)
    """The messages that were posted with the bot's token. A channel post has no `from` field."""
    reply_keyboard_ids: set = field(default_factory=set)
    """The messages with a `reply_markup` other than an inline keyboard, which the Bot API does not return."""
    ephemeral_messages: dict = field(default_factory=dict)
    reactions: dict = field(default_factory=dict)
    """The bot's reactions, by message id."""
    is_direct_messages: bool = False
    drafts: dict = field(default_factory=dict)
    missing: bool = False
    blocked: bool = False
    migrated_to: int | None = None
    topics: list | None = None
    """An empty list makes a supergroup a non-forum, where a reply has its thread's root as `message_thread_id`."""
    postpones_video: bool = False
    can_edit_messages: bool = False
    """The administrator right to edit others' posts. It applies only to a channel."""

    @property
    def type(self):
        return self.info["type"]

    @type.setter
    def type(self, chat_type):
        self.info["type"] = chat_type

    def add(self, sender, body):
        message_id = self.sequence.allocate_id()
        author = {"sender_chat": self.info} if self.type == "channel" else {"from": sender}
        message = {"message_id": message_id, **author, "chat": self.info, "date": int(time.time()), **body}
        self.messages[message_id] = message
        return message

    def can_edit(self, message, bot, *, only_reply_markup=False):
        """Follows `MessagesManager::can_edit_message` in TDLib."""
        if "forward_origin" in message or message["message_id"] in self.reply_keyboard_ids:
            return False
        if "via_bot" in message:
            is_permitted = message["via_bot"]["id"] == bot["id"]
        else:
            is_permitted = message["message_id"] in self.own_ids or (self.type == "channel" and self.can_edit_messages)
        if not is_permitted:
            return False
        if only_reply_markup or message.keys() & EDITABLE_CONTENT:
            return True
        if "poll" in message:
            return not message["poll"]["is_closed"]
        return time.time() - message["date"] < message.get("location", {}).get("live_period", 0)
