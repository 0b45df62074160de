"""Extracts the text and the files of an inbound Teams message."""

import html
import re
from collections.abc import Iterator, Sequence
from html.parser import HTMLParser
from mimetypes import guess_file_type
from typing import Any

from msgspec import Struct

from ...domain.content import Attachment, Body
from ..support.inbound_events import create_remote_attachment
from ..support.inbound_text import format_content, format_forwarded, join_lines

_FILE_DOWNLOAD_INFO = "application/vnd.microsoft.teams.file.download.info"
_CARD_PREFIX = "application/vnd.microsoft.card."
_CARD_TEXT_FIELDS = ("title", "subtitle", "text", "value", "url")
_QUOTE = re.compile(r'<quoted messageId="[^"]*"\s*/>')
_MENTION = re.compile(r"<at\b[^<>]*>([^<]*)</at>")
# Without the semicolon, `&copy=1` in a URL would be decoded too.
_CHARACTER_REFERENCE = re.compile(r"&#?\w{1,8};")


class ActivityAttachment(Struct, rename="camel"):
    content_type: str = ""
    content_url: str | None = None
    name: str | None = None
    content: Any = None


class _HtmlContent(HTMLParser):
    """The HTML copy of a message. Only it has the URLs of labelled links, and the text of a forwarded message."""

    def __init__(self, markup: str) -> None:
        super().__init__()
        self.urls: list[str] = []
        self._pieces: dict[str, list[str]] = {"": [], "Forward": [], "Reply": []}
        self._quote_types = [""]
        self.feed(markup)
        self.close()

    def get_text(self, quote_type: str = "") -> str:
        return "".join(self._pieces[quote_type]).replace("\xa0", " ").strip()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = {name: value or "" for name, value in attrs}
        item_type = attributes.get("itemtype", "").rpartition("/")[2]
        if tag == "blockquote":
            self._quote_types.append(item_type if item_type and item_type in self._pieces else self._quote_types[-1])
        elif tag == "a" and self._quote_types[-1] != "Reply":
            self.urls.append(attributes.get("href", ""))
        elif tag == "emoji" or item_type == "Emoji":
            self.handle_data(attributes.get("alt", ""))
        elif tag in ("br", "p", "div", "li", "tr"):
            self.handle_data("\n")

    def handle_endtag(self, tag: str) -> None:
        if tag == "blockquote" and len(self._quote_types) > 1:
            self._quote_types.pop()

    def handle_data(self, data: str) -> None:
        self._pieces[self._quote_types[-1]].append(data)


def extract_body(
    markup: str, attachments: Sequence[ActivityAttachment], bot_mentions: Sequence[str], service_url: str | None
) -> Body:
    """Return the content of the activity with the text `markup`, without `bot_mentions` at its start."""
    copies = [item.content for item in attachments if item.content_type == "text/html"]
    copy = _HtmlContent("".join(content for content in copies if isinstance(content, str)))
    text = _decode_text(markup, bot_mentions) if markup.strip() else copy.get_text()
    if (forwarded := copy.get_text("Forward")) and forwarded not in text:
        text = join_lines(text, format_forwarded(forwarded))
    urls = [url for url in dict.fromkeys(copy.urls) if url.removeprefix("mailto:").rstrip("/") not in text]
    cards = [item.content for item in attachments if item.content_type.startswith(_CARD_PREFIX)]
    text = join_lines(text, *urls, *(format_content("Card", *_iterate_card_texts(card)) for card in cards))
    files = tuple(filter(None, (_create_attachment(item, service_url) for item in attachments)))
    return Body(text, plain=True, attachments=files)


def _decode_text(markup: str, bot_mentions: Sequence[str]) -> str:
    text = _QUOTE.sub("", markup).replace("&nbsp;", " ").strip()
    for mention in bot_mentions:
        text = text.removeprefix(mention).lstrip()
    return _CHARACTER_REFERENCE.sub(lambda reference: html.unescape(reference[0]), _MENTION.sub(r"@\1", text))


def _iterate_card_texts(element: object) -> Iterator[str]:
    if isinstance(element, list):
        for child in element:
            yield from _iterate_card_texts(child)
    elif isinstance(element, dict):
        for name, child in element.items():
            if isinstance(child, str) and name in _CARD_TEXT_FIELDS:
                yield child
            else:
                yield from _iterate_card_texts(child)


def _create_attachment(attachment: ActivityAttachment, service_url: str | None) -> Attachment | None:
    name = attachment.name or "file"
    if attachment.content_type == _FILE_DOWNLOAD_INFO and isinstance(attachment.content, dict):
        url, content_type = attachment.content.get("downloadUrl"), guess_file_type(name)[0]
    elif attachment.content_url:
        url, content_type = attachment.content_url, attachment.content_type
    else:
        return None
    reference = {"url": url, "service": service_url} if service_url and isinstance(url, str) else None
    return create_remote_attachment(name, content_type, None, reference)
