"""Builds Chat messages."""

from ...domain.content import Button
from ...domain.value import Json
from ..call import Call
from ..markdown import neutralize_mentions
from .dialect import DIALECT

BUTTON_FIELD = "sendledger"


def build_message(call: Call, function: str) -> Json:
    """`function` is the action that a button click invokes."""
    unit = call.unit
    widgets: list[Json] = []
    links = []
    for file in unit.attachments:
        if file.kind == "image":
            widgets.append({"image": {"imageUrl": call.url(file), "altText": file.name}})
        else:
            label = DIALECT.text(neutralize_mentions(file.name or "file", DIALECT, in_link=True))
            links.append(DIALECT.link(label, call.url(file)))
    text = DIALECT.line_break.join(links) or unit.text
    rows = [[_build_button(button, function) for button in row] for row in unit.buttons]
    widgets += [{"buttonList": {"buttons": row}} for row in rows]
    fields: Json = {"text": text, "markupSyntax": "MARKUP_SYNTAX_MARKDOWN", **(unit.native or {})}
    if widgets:
        card = {"cardId": "sendledger", "card": {"sections": [{"widgets": widgets}]}}
        fields["cardsV2"] = [*fields.get("cardsV2", ()), card]
    return fields


def _build_button(button: Button, function: str) -> Json:
    action = {"function": function, "parameters": [{"key": BUTTON_FIELD, "value": button.value}]}
    return {"text": button.label, "onClick": {"openLink": {"url": button.url}} if button.url else {"action": action}}
