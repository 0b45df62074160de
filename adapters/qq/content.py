"""Extracts the text and the files of an inbound QQ message."""

import re
from base64 import b64decode
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from ...domain.content import Attachment, AttachmentKind, Body
from ..support.inbound_text import (
    format_contact,
    format_content,
    format_forwarded,
    format_location,
    format_sticker,
    join_lines,
)

_QUOTE_TYPE = 103
_ATTACHMENT_KINDS: dict[str, AttachmentKind] = {"image": "image", "video": "video", "voice": "voice", "audio": "audio"}
_MENTION_OR_FACE = re.compile(r'<@!?(?P<id>[\w-]+)>|<faceType=\d+,faceId="[^"]*",ext="(?P<face>[^"]*)">')


class Author(Struct, frozen=True):
    username: str | None = None


class _File(Struct):
    url: str
    content_type: str = ""
    filename: str = "file"
    size: int | None = None
    asr_refer_text: str = ""


class _Card(Struct):
    prompt: str = ""
    ark_type: str = ""
    fields: dict[str, Any] = {}


class _Face(Struct):
    text: str = ""


class Element(Struct, kw_only=True):
    """A message, or one that it quotes or forwards."""

    author: Author = Author()
    content: str = ""
    message_type: int = 0
    attachments: list[_File] | None = None
    ark_data: _Card | None = None
    msg_elements: list[Element] | None = None


def extract_body(message: Element, mention_texts: Mapping[str, str]) -> Body:
    """`mention_texts` has the replacement of each mention, by user id."""
    text = _decode_text(message, mention_texts)
    files = tuple(map(_create_attachment, message.attachments or ()))
    # A quoted message is the content only if the sender added none.
    if message.message_type != _QUOTE_TYPE or not (text or files):
        for element in message.msg_elements or ():
            body = extract_body(element, mention_texts)
            files += body.attachments
            if body.text not in text:
                text = join_lines(text, format_forwarded(body.text, element.author.username))
    return Body(text, plain=True, attachments=files)


def _decode_text(message: Element, mention_texts: Mapping[str, str]) -> str:
    def decode_tag(tag: re.Match[str]) -> str:
        return mention_texts.get(tag["id"], tag[0]) if tag["id"] else _format_face(tag["face"])

    return join_lines(
        _MENTION_OR_FACE.sub(decode_tag, message.content).strip(),
        _format_card(message.ark_data) if message.ark_data else None,
        *(file.asr_refer_text for file in message.attachments or ()),
    )


def _format_face(encoded: str) -> str:
    try:
        return format_sticker(msgspec.json.decode(b64decode(encoded), type=_Face).text)
    except ValueError:
        return format_sticker()


def _format_card(card: _Card) -> str:
    fields = card.fields
    if card.ark_type == "map":
        return format_location(None, None, fields.get("title") or fields.get("desc"), fields.get("address"))
    if card.ark_type == "contact_card":
        return format_contact(fields.get("nickname"))
    return format_content("Card", fields.get("title") or card.prompt, fields.get("desc"), fields.get("jump_url"))


def _create_attachment(file: _File) -> Attachment:
    kind = _ATTACHMENT_KINDS.get(file.content_type.partition("/")[0], "file")
    content_type = file.content_type if "/" in file.content_type else "application/octet-stream"
    url = f"https:{file.url}" if file.url.startswith("//") else file.url
    return Attachment(kind, file.filename, content_type, file.size, reference={"url": url})
