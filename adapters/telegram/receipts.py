"""Builds receipts from the Bot API's messages."""

from msgspec import Struct

from ...domain.receipt import ReceiptPart
from ..call import Call
from . import ephemeral
from .payloads import DirectMessagesTopic
from .targets import format_thread, is_business_chat


class _Chat(Struct, gc=False):
    id: int


class _MessageId(Struct, gc=False):
    message_id: int


class SentMessage(_MessageId, gc=False):
    chat: _Chat | None = None
    message_thread_id: int | None = None
    is_topic_message: bool = False
    direct_messages_topic: DirectMessagesTopic | None = None
    ephemeral_message_id: int | None = None
    reply_to_message: _MessageId | None = None

    @property
    def thread(self) -> str | None:
        direct_topic_id = self.direct_messages_topic.topic_id if self.direct_messages_topic else None
        return format_thread(self.message_thread_id if self.is_topic_message else None, direct_topic_id)


def build_receipt(call: Call, sent: SentMessage) -> ReceiptPart:
    chat = str(sent.chat.id) if sent.chat and not is_business_chat(call.target.id) else call.target.id
    # A message id is scoped to its chat, whose id differs from the target's for a username or a migrated group.
    raw = None if chat == call.intent.target.id else {"chat": chat}
    if sent.ephemeral_message_id is not None:
        platform_id = ephemeral.format_id(ephemeral.get_receiver_id(call) or 0, sent.ephemeral_message_id)
        return ReceiptPart(platform_id, call.thread, raw=raw)
    parent = sent.reply_to_message
    # In a topic, a message that is not a reply has the topic's first message as its parent.
    is_reply = parent is not None and not (sent.is_topic_message and parent.message_id == sent.message_thread_id)
    return ReceiptPart(
        # Id 0 means that Telegram accepted the message and will post it later, as with a video to a large chat.
        platform_id=str(sent.message_id) if sent.message_id else None,
        thread=sent.thread,
        reply_to=str(parent.message_id) if parent and is_reply else None,
        raw=raw,
    )
