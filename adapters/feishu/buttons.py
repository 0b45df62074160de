"""Buttons as card elements. A click reports only its chat id, so each button's value also describes the target."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...domain.batch import Unit
from ...domain.content import Button, ButtonRows
from ...domain.target import Target, TargetKind
from ...domain.value import Json
from ..support.buttons import paginate_rows, truncate_label

MAX_VALUE_BYTES = 200
_MAX_LABEL_LENGTH = 100
_MAX_CARD_BYTES = 14_000  # A request is limited to 30 KB, and nesting the card's JSON at most doubles its size.
_MIN_ELEMENT_BYTES = _MAX_CARD_BYTES // 190  # A card has at most 200 elements, and its text needs some.
_LONGEST_TARGET = Target("direct", "", "om_" + "0" * 32)


class ButtonValue(Struct):
    value: str
    chat_kind: TargetKind
    topic: str | None = None


def separate_buttons(units: list[Unit], *, is_card_format: bool) -> list[Unit]:
    """Move buttons to cards of their own, unless their unit is a card with enough space for them."""
    result: list[Unit] = []
    for unit in units:
        pages = paginate_rows(unit.buttons, lambda row: _measure_card("", (row,)), _MAX_CARD_BYTES)
        can_share_card = is_card_format and _is_card(unit)
        if not pages or (can_share_card and _measure_card(unit.text, unit.buttons) <= _MAX_CARD_BYTES):
            result.append(unit)
        else:
            result += [replace(unit, buttons=()), *(Unit("card", buttons=page) for page in pages)]
    return result


def build_elements(rows: ButtonRows, target: Target) -> list[Json]:
    elements: list[Json] = []
    for row in rows:
        truncated = (button.label for button in row if truncate_label(button.label, _MAX_LABEL_LENGTH) != button.label)
        elements += [{"tag": "div", "text": {"tag": "plain_text", "content": label}} for label in truncated]
        columns = [{"tag": "column", "width": "auto", "elements": [_build_button(button, target)]} for button in row]
        elements.append({"tag": "column_set", "flex_mode": "flow", "columns": columns})
    return elements


def _is_card(unit: Unit) -> bool:
    return unit.kind == "text" and (unit.target_part is None or unit.target_part.edit_token == "interactive")


def _measure_card(text: str, rows: ButtonRows) -> int:
    """Return the size in bytes. Each element has a minimum size, so that the byte limit also limits their number."""
    content = msgspec.json.encode([text, build_elements(rows, _LONGEST_TARGET)])
    return max(len(content), content.count(b'"tag":') * _MIN_ELEMENT_BYTES)


def _build_button(button: Button, target: Target) -> Json:
    value = msgspec.to_builtins(ButtonValue(button.value or button.label, target.kind, target.thread))
    behavior = {"type": "open_url", "default_url": button.url} if button.url else {"type": "callback", "value": value}
    label = {"tag": "plain_text", "content": truncate_label(button.label, _MAX_LABEL_LENGTH)}
    return {"tag": "button", "text": label, "behaviors": [behavior]}
