"""Builds the fields of Bot API requests."""

from ...domain.batch import Unit
from ...domain.content import Button, Poll
from ...domain.receipt import ReceiptPart
from ...domain.value import Json
from ..call import Call, refused
from . import ephemeral
from .limits import QUOTE_LIMIT, ROUTING_FIELDS
from .targets import build_chat_fields, build_thread_fields


def build_content_fields(unit: Unit, text_field: str) -> Json:
    """Return the text, keyboard and native fields, which a send and an edit share."""
    fields: Json = {}
    if unit.native:
        fields = {key: value for key, value in unit.native.items() if key not in ROUTING_FIELDS and value is not None}
    if unit.text:
        fields[text_field] = unit.text
        fields["parse_mode"] = "HTML"
    if unit.buttons:
        fields["reply_markup"] = {"inline_keyboard": [list(map(_build_button, row)) for row in unit.buttons if row]}
    return fields


def build_destination_fields(call: Call) -> Json:
    """Return the chat, topic, reply and notification fields of a new message."""
    fields = build_chat_fields(call.target.id) | build_thread_fields(call.target, call.thread)
    if restriction := ephemeral.build_send_fields(call):
        fields |= restriction
    elif reply := _build_reply_parameters(call):
        fields["reply_parameters"] = reply
    if call.intent.body.silent:
        fields["disable_notification"] = True
    return fields


def build_location_fields(call: Call, subject: ReceiptPart) -> Json:
    """Return the fields that identify the existing message `subject`."""
    fields = build_chat_fields((subject.raw or {}).get("chat", call.target.id))
    if location := ephemeral.parse_id(subject.platform_id):
        return fields | location
    if subject.platform_id is None or not subject.platform_id.isdecimal():
        raise refused("not_found", "Telegram returned no id for this message")
    return fields | {"message_id": int(subject.platform_id)}


def build_reaction_fields(call: Call, subject: ReceiptPart, emoji: str | None) -> Json:
    """Return the fields that make `emoji`, which may be a custom emoji's id, the bot's only reaction to `subject`."""
    fields = build_location_fields(call, subject)
    if "message_id" not in fields:
        raise refused("permission", "a bot cannot react to an ephemeral message")
    if emoji is None:
        return fields | {"reaction": []}
    if emoji.isascii() and emoji.isdecimal():
        return fields | {"reaction": [{"type": "custom_emoji", "custom_emoji_id": emoji}]}
    # The emoji in Telegram's set have no variation selector.
    return fields | {"reaction": [{"type": "emoji", "emoji": emoji.replace("\ufe0f", "")}]}


def build_poll_fields(poll: Poll) -> Json:
    return {
        "question": poll.question,
        "options": [{"text": option} for option in poll.options],
        "is_anonymous": poll.anonymous,
        "allows_multiple_answers": poll.multiple,
    }


def _build_reply_parameters(call: Call) -> Json | None:
    reply = call.reply
    if reply is None or reply.reply_to is None or not reply.reply_to.isdecimal():
        return None
    if call.target.id != call.intent.target.id:  # In a migrated group, that id identifies a different message.
        return None
    parameters: Json = {"message_id": int(reply.reply_to), "allow_sending_without_reply": True}
    if reply.quote and len(reply.quote) <= QUOTE_LIMIT and not call.unit.fallback:
        parameters["quote"] = reply.quote
    return parameters


def _build_button(button: Button) -> Json:
    if button.url:
        return {"text": button.label, "url": button.url}
    return {"text": button.label, "callback_data": button.value or button.label}
