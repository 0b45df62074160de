"""A new message's topic and reply fields. Follows `Client::check_reply_parameters` in the Bot API server."""

from .fields import create_bad_request, read_flag, read_integer, read_json_field


def build_thread_fields(chat, fields):
    topic = read_integer(fields, "message_thread_id")
    is_general = topic == 1 and chat.type != "private"
    if topic and (is_general or (chat.topics is not None and topic not in chat.topics)):
        raise create_bad_request("message thread not found")
    direct_topic = read_integer(fields, "direct_messages_topic_id")
    if chat.is_direct_messages and not direct_topic:
        raise create_bad_request("channel direct messages topic must be specified")
    reply = read_json_field(fields, "reply_parameters") or {}
    parent = _resolve_parent(chat, reply)
    body = _build_quote_fields(parent, reply.get("quote")) if parent else {}
    if parent and topic in (0, _get_topic(parent)):
        topic = _get_topic(parent)
        body["reply_to_message"] = {name: value for name, value in parent.items() if name != "reply_to_message"}
        if chat.type == "supergroup" and not topic and chat.topics == []:
            body["message_thread_id"] = parent.get("message_thread_id", parent["message_id"])
    elif parent:
        body["external_reply"] = {"origin": build_origin(parent), "chat": chat.info, "message_id": parent["message_id"]}
    if topic:
        body |= {"message_thread_id": topic, "is_topic_message": True}
        if chat.type == "supergroup" and topic < chat.sequence.next_id:
            body.setdefault("reply_to_message", _build_topic_creation_message(chat, topic))
    return body | ({"direct_messages_topic": {"topic_id": direct_topic}} if direct_topic else {})


def build_origin(message):
    if "from" in message:
        return {"type": "user", "sender_user": message["from"], "date": message["date"]}
    return {"type": "channel", "chat": message["chat"], "message_id": message["message_id"], "date": message["date"]}


def _get_topic(message):
    return message["message_thread_id"] if message.get("is_topic_message") else 0


def _resolve_parent(chat, reply):
    parent = chat.messages.get(read_integer(reply, "message_id"))
    if "message_id" in reply and parent is None and not read_flag(reply, "allow_sending_without_reply"):
        raise create_bad_request("message to be replied not found")
    return parent


def _build_quote_fields(parent, quote):
    if not quote:
        return {}
    position = parent.get("text", parent.get("caption", "")).find(quote)
    if position < 0 or len(quote) > 1024:
        raise create_bad_request("QUOTE_TEXT_INVALID")
    return {"quote": {"text": quote, "position": position, "is_manual": True}}


def _build_topic_creation_message(chat, topic):
    """Every message in a forum topic that replies to no other is a reply to this one."""
    return {
        "message_id": topic,
        "from": {"id": 1001, "is_bot": False, "first_name": "User"},
        "chat": chat.info,
        "date": 1,
        "message_thread_id": topic,
        "is_topic_message": True,
        "forum_topic_created": {"name": "Topic", "icon_color": 0x6FB9F0},
    }
