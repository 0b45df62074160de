"""Builds activities. Teams splits an activity that has both text and a card, and then returns no id."""

from base64 import b64encode
from html import escape

from ...domain.batch import Unit
from ...domain.content import Attachment, Button
from ...domain.value import Json
from ..call import Call, refused
from .dialect import DIALECT, MENTION_TAG

BUTTON_FIELD = "sendledger"
_INLINE_TYPES = ("image/png", "image/jpeg", "image/gif")
_INLINE_BYTES = 1_000_000


def is_inline(attachment: Attachment) -> bool:
    """Whether the attachment can be embedded as a data URL."""
    return _is_image(attachment) and not attachment.url and (attachment.size or 0) <= _INLINE_BYTES


def build_message(unit: Unit, quoted_id: str | None = None) -> Json:
    activity: Json = {"type": "message"}
    if unit.buttons:
        activity["attachments"] = [_build_card(unit)]
    elif unit.text:
        text, entities = strip_mention_ids(unit.text), _build_mention_entities(unit.text)
        if quoted_id is not None:
            text = f'<quoted messageId="{escape(quoted_id)}"/>\n\n{text}'
            entities.append({"type": "quotedReply", "quotedReply": {"messageId": quoted_id}})
        activity |= {"text": text, "textFormat": "markdown"}
        if entities:
            activity["entities"] = entities
    native = unit.native or {}
    shared_keys = {"attachments", "entities"} & activity.keys() & native.keys()
    return activity | native | {key: [*activity[key], *native[key]] for key in shared_keys}


def strip_mention_ids(markup: str) -> str:
    return MENTION_TAG.sub(r"<at>\2</at>", markup)


async def build_media(call: Call, attachment: Attachment, *, can_serve: bool) -> Json:
    """An image is displayed. Any other file is a link, because a bot cannot upload it."""
    if is_inline(attachment):
        url = f"data:{attachment.content_type};base64,{b64encode(await call.read(attachment)).decode()}"
    elif attachment.url or can_serve:
        url = call.url(attachment)
    else:
        raise refused("invalid_payload", f"Teams accepts {attachment.name} only as a link: set public_url")
    if not _is_image(attachment):
        return build_message(Unit(text=DIALECT.link(DIALECT.text(attachment.name or "file"), url)))
    image = {"contentType": attachment.content_type, "contentUrl": url, "name": attachment.name}
    return {"type": "message", "attachments": [image]}


def _is_image(attachment: Attachment) -> bool:
    return attachment.kind == "image" and attachment.content_type in _INLINE_TYPES


def _build_mention_entities(markup: str) -> list[Json]:
    return [
        {"type": "mention", "text": f"<at>{name}</at>", "mentioned": {"id": user_id, "name": name}}
        for user_id, name in MENTION_TAG.findall(markup)
    ]


def _build_card(unit: Unit) -> Json:
    # A card's Markdown has no escapes, but a TextRun is literal.
    text = unit.text if unit.plain is None else unit.plain
    body = [{"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}] if text else []
    rows = [{"type": "ActionSet", "actions": [_build_action(button) for button in row]} for row in unit.buttons]
    card: Json = {"type": "AdaptiveCard", "version": "1.2", "body": [*body, *rows]}
    if mentions := _build_mention_entities(unit.text):  # A TextRun cannot contain one.
        card["body"].insert(0, {"type": "TextBlock", "text": " ".join(entity["text"] for entity in mentions)})
        card["msteams"] = {"entities": mentions}
    return {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}


def _build_action(button: Button) -> Json:
    if button.url:
        return {"type": "Action.OpenUrl", "title": button.label, "url": button.url}
    return {"type": "Action.Submit", "title": button.label, "data": {BUTTON_FIELD: button.value}}
