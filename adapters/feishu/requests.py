"""The content of text messages and cards."""

import re
from collections.abc import Sequence

import msgspec

from ...domain.batch import Unit
from ...domain.value import Json
from ..call import Call
from .buttons import build_elements

ELEMENT_ID = "answer"
_TEXT_MARKUP = re.compile(r"<(?=/?[bius]>)|\](?=\()")


def encode_json(value: Json) -> str:
    return msgspec.json.encode(value).decode()


def get_text(unit: Unit) -> str:
    return unit.text if unit.plain is None else unit.plain


def build_text(text: str) -> Json:
    """A text message parses links and some tags, and has no escape syntax, so a zero-width space disables them."""
    return {"text": _TEXT_MARKUP.sub("\\g<0>\u200b", text)}


def build_card(markup: str, controls: Sequence[Json] = (), *, streaming: bool = False) -> Json:
    text = [{"tag": "markdown", "element_id": ELEMENT_ID, "content": markup}] if markup or not controls else []
    config = {"update_multi": True, "streaming_mode": streaming}
    return {"schema": "2.0", "config": config, "body": {"elements": [*text, *controls]}}


def build_unit_card(call: Call) -> Json:
    return build_card(call.unit.text, build_elements(call.unit.buttons, call.target))
