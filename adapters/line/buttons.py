"""Buttons as Flex messages. Unlike quick replies, they stay in the chat, appear on a desktop and wrap long labels."""

from string import punctuation
from urllib.parse import quote

import msgspec

from ...domain.content import Button, ButtonRows
from ...domain.errors import InvalidMessage
from ...domain.value import Json
from ..support.buttons import paginate_rows, truncate_label, validate_buttons

MAX_VALUE_BYTES = 300
_MAX_DISPLAY_TEXT_LENGTH = 300
_MAX_LABEL_LENGTH = 40
_MAX_ALT_TEXT_LENGTH = 400
_MAX_BUBBLE_BYTES = 28_000  # Of 30 KB, the rest is for the enclosing objects.
_MAX_BUBBLES = 4  # A request has at most 5 messages, and one is the text.
_URL_SCHEMES = ("http:", "https:", "line:", "tel:")


def validate_rows(rows: ButtonRows) -> None:
    validate_buttons(rows)
    for url in (button.url for row in rows for button in row if button.url):
        if not url.lower().startswith(_URL_SCHEMES):
            raise InvalidMessage(f"a button's url must start with one of {', '.join(_URL_SCHEMES)}, got {url!r}")
    if len(paginate_rows(rows, _measure_row, _MAX_BUBBLE_BYTES)) > _MAX_BUBBLES:
        raise InvalidMessage(f"the buttons exceed LINE's limit of {_MAX_BUBBLES} Flex messages of 30 KB in one request")


def build_flex_messages(rows: ButtonRows, text: str) -> list[Json]:
    """`text` is what notifications and the chat list show for the messages."""
    messages: list[Json] = []
    for page in paginate_rows(rows, _measure_row, _MAX_BUBBLE_BYTES):
        body = {"type": "box", "layout": "vertical", "spacing": "sm", "contents": list(map(_build_row, page))}
        alt_text = truncate_label(text or page[0][0].label, _MAX_ALT_TEXT_LENGTH)
        messages.append({"type": "flex", "altText": alt_text, "contents": {"type": "bubble", "body": body}})
    return messages


def _measure_row(row: tuple[Button, ...]) -> int:
    return len(msgspec.json.encode(_build_row(row)))


def _build_row(row: tuple[Button, ...]) -> Json:
    return {"type": "box", "layout": "horizontal", "spacing": "sm", "contents": list(map(_build_button, row))}


def _build_button(button: Button) -> Json:
    """Return a box with an action, because a button component shows only one line of its label."""
    action = {"label": truncate_label(button.label, _MAX_LABEL_LENGTH)}
    if button.url:
        action |= {"type": "uri", "uri": quote(button.url, safe=punctuation)}
    else:
        display_text = truncate_label(button.label, _MAX_DISPLAY_TEXT_LENGTH)
        action |= {"type": "postback", "data": button.value or button.label, "displayText": display_text}
    label = {"type": "text", "text": button.label, "wrap": True, "align": "center"}
    style = {"backgroundColor": "#DCDFE5", "cornerRadius": "md", "paddingAll": "lg"}
    return {"type": "box", "layout": "vertical", "contents": [label], "action": action, **style}
