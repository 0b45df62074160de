"""Lays out buttons as interactive messages: reply buttons, lists or a URL button."""

from collections.abc import Sequence
from itertools import batched, chain

from msgspec.structs import replace

from ...domain.batch import Unit
from ...domain.content import Body, Button, format_button_reference
from ...domain.value import Json
from ..support.buttons import count_utf16_units, truncate_label
from ..support.inbound_text import join_lines
from ..support.renderer import Renderer

MAX_BODY_LENGTH = 1024
MAX_VALUE_BYTES = 200
_MAX_REPLY_BUTTONS = 3
_MAX_LIST_ROWS = 10
_MAX_BUTTON_TITLE_LENGTH = 20
_MAX_ROW_TITLE_LENGTH = 24
_MAX_ROW_DESCRIPTION_LENGTH = 72
_LIST_TITLE = "Options"
"""Also the body of an interactive message that has no text of its own, because a body is required."""


def lay_out_buttons(unit: Unit, message_id: str, renderer: Renderer) -> list[Unit]:
    """Return the units that replace `unit`. The buttons of each are valid for one interactive message."""
    buttons = _deduplicate_values(list(chain.from_iterable(unit.buttons)), message_id)
    lines: list[str] = []
    if not _is_url_button(buttons):
        lines = [f"{button.label}: {button.url}" for button in buttons if button.url]
        buttons = [button for button in buttons if not button.url]
        if any(count_utf16_units(button.label) > _MAX_ROW_DESCRIPTION_LENGTH for button in buttons):
            buttons = [replace(button, label=f"{number}. {button.label}") for number, button in enumerate(buttons, 1)]
            lines += [button.label for button in buttons]
    units = [replace(unit, buttons=())]
    for addition in renderer.render(message_id, Body(join_lines(*lines), plain=True)):
        units[-1:] = _merge_text(units[-1], addition)
    for group in batched(buttons, _MAX_LIST_ROWS, strict=False):
        if not _can_be_body(units[-1]):
            units.append(Unit("text", _LIST_TITLE))
        units[-1] = replace(units[-1], buttons=(group,))
    return units


def build_interactive(unit: Unit) -> Json:
    [buttons] = unit.buttons
    action: Json
    if _is_url_button(buttons):
        parameters = {"display_text": buttons[0].label, "url": buttons[0].url}
        kind, action = "cta_url", {"name": "cta_url", "parameters": parameters}
    elif _are_reply_buttons(buttons):
        replies = [{"type": "reply", "reply": {"id": button.value, "title": button.label}} for button in buttons]
        kind, action = "button", {"buttons": replies}
    else:
        kind, action = "list", {"button": _LIST_TITLE, "sections": [{"rows": list(map(_build_row, buttons))}]}
    return {"type": kind, "body": {"text": unit.text}, "action": action}


def _deduplicate_values(buttons: list[Button], message_id: str) -> list[Button]:
    """WhatsApp requires unique ids without outer whitespace, so any other value is replaced by a reference."""
    values = [button.value for button in buttons]
    return [
        replace(button, value=format_button_reference(message_id, index))
        if button.value and (button.value in values[:index] or button.value != button.value.strip())
        else button
        for index, button in enumerate(buttons)
    ]


def _is_url_button(buttons: Sequence[Button]) -> bool:
    has_web_url = (buttons[0].url or "").startswith(("https://", "http://"))
    return len(buttons) == 1 and has_web_url and count_utf16_units(buttons[0].label) <= _MAX_BUTTON_TITLE_LENGTH


def _are_reply_buttons(buttons: Sequence[Button]) -> bool:
    titles = {button.label for button in buttons if count_utf16_units(button.label) <= _MAX_BUTTON_TITLE_LENGTH}
    return len(titles) == len(buttons) <= _MAX_REPLY_BUTTONS


def _can_be_body(unit: Unit) -> bool:
    return unit.kind == "text" and not unit.buttons and count_utf16_units(unit.text) <= MAX_BODY_LENGTH


def _merge_text(first: Unit, second: Unit) -> list[Unit]:
    plain = f"{first.plain or first.text}\n\n{second.plain or second.text}"
    merged = replace(first, text=f"{first.text}\n\n{second.text}", plain=plain)
    return [merged] if _can_be_body(merged) else [first, second]


def _build_row(button: Button) -> Json:
    row = {"id": button.value, "title": truncate_label(button.label, _MAX_ROW_TITLE_LENGTH)}
    if row["title"] != button.label:
        row["description"] = truncate_label(button.label, _MAX_ROW_DESCRIPTION_LENGTH)
    return row
