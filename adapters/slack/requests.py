"""Validates message bodies, and builds the arguments of Web API methods."""

from ...domain.batch import Unit
from ...domain.content import Body, Button, ButtonRows
from ...domain.errors import InvalidMessage
from ...domain.relation import Reply
from ...domain.value import Json
from ..call import Call
from ..support.message_metadata import write_marker
from .payloads import EVENT_TYPE

EDITABLE_FIELDS = frozenset({"attachments", "blocks"})
_POST_ONLY_FIELDS = frozenset({"icon_emoji", "icon_url", "reply_broadcast", "unfurl_links", "unfurl_media", "username"})
NATIVE_FIELDS = EDITABLE_FIELDS | _POST_ONLY_FIELDS
MARKDOWN_FIELD = "markdown_text"
"""The key of a markdown block's text in `Unit.native`. Only the adapter sets it."""


def get_thread_ts(call: Call) -> str | None:
    """Slack replies only in threads, so every part of a reply goes to the thread of the replied-to message."""
    relation = call.intent.relation
    return call.thread or (relation.reply_to if isinstance(relation, Reply) else None)


def build_thread_fields(call: Call) -> Json:
    return {"thread_ts": thread} if (thread := get_thread_ts(call)) else {}


def is_ephemeral(call: Call) -> bool:
    """A reply in the bot's direct chat with the only recipient is an ordinary message."""
    user_id = call.intent.body.visible_to
    return user_id is not None and not (call.target.kind == "direct" and call.reply_context.get("user") == user_id)


def build_ephemeral_thread_fields(call: Call) -> Json:
    """Slack hides an ephemeral message in a thread that has no replies, so that one goes to the channel."""
    relation = call.intent.relation
    answers_root = isinstance(relation, Reply) and relation.reply_to == call.thread
    has_replies = call.thread and not (answers_root or call.reply_context.get("is_top_level"))
    return {"thread_ts": call.thread} if has_replies else {}


def build_metadata(call: Call) -> Json:
    return {"metadata": {"event_type": EVENT_TYPE, "event_payload": write_marker(call)}}


def build_content(unit: Unit) -> Json:
    fields: Json = {**(unit.native or {}), "text": unit.text}
    if markdown := fields.pop(MARKDOWN_FIELD, None):
        # The `markdown_text` argument would exclude `text`, which notifications and screen readers use.
        fields["blocks"] = [{"type": "markdown", "text": markdown}]
    if unit.buttons:
        # Top-level blocks would hide `text`, and a section block has a lower length limit than `text`.
        fields["attachments"] = [*fields.get("attachments", ()), {"blocks": _build_action_blocks(unit.buttons)}]
    return fields


def build_update(unit: Unit) -> Json:
    """`chat.update` keeps omitted lists, and parses mentions unless `parse` is "none"."""
    fields = build_content(unit)
    return {name: fields.get(name, []) for name in EDITABLE_FIELDS} | {"text": unit.text, "parse": "none"}


def _build_action_blocks(rows: ButtonRows) -> list[Json]:
    return [
        {"type": "actions", "elements": [_build_button(button, index, column) for column, button in enumerate(row)]}
        for index, row in enumerate(rows)
        if row
    ]


def _build_button(button: Button, row_index: int, column_index: int) -> Json:
    action = {"url": button.url} if button.url else {"value": button.value}
    text = {"type": "plain_text", "text": button.label}
    return {"type": "button", "action_id": f"{row_index}.{column_index}", "text": text, **action}


def validate_body(body: Body) -> None:
    native = body.native or {}
    if unknown := sorted(native.keys() - NATIVE_FIELDS):
        raise InvalidMessage(f"a Slack payload accepts {', '.join(sorted(NATIVE_FIELDS))}, not {', '.join(unknown)}")
    if not all(isinstance(native.get(name, []), list) for name in EDITABLE_FIELDS):
        raise InvalidMessage("blocks and attachments must be lists in a Slack payload")
    if (body.buttons or native) and not body.text.strip() and (body.attachments or not EDITABLE_FIELDS & native.keys()):
        raise InvalidMessage("a Slack message with buttons or native fields requires text")
    if body.visible_to is not None and any(not attachment.url for attachment in body.attachments):
        raise InvalidMessage(f"a Slack message with visible_to={body.visible_to!r} cannot have uploaded attachments")
    row_count, column_count = len(body.buttons), max(map(len, body.buttons), default=0)
    if row_count > 50 or column_count > 25:
        raise InvalidMessage(f"Slack accepts at most 50 rows of 25 buttons, got {row_count} of up to {column_count}")
    for button in (button for row in body.buttons for button in row):
        if not button.label.strip() or len(button.label) > 75:
            raise InvalidMessage(f"a Slack button label must have 1 to 75 characters, got {button.label!r:.100}")
        if (url_length := len(button.url or "")) > 3000:
            raise InvalidMessage(f"a Slack button URL must have at most 3,000 characters, got {url_length}")
