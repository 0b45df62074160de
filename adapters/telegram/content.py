"""Converts the content of an inbound message to text and attachments."""

from collections.abc import Iterator

from msgspec import convert

from ...domain.content import Attachment, AttachmentKind, Body
from ..markdown.spans import format_url_suffix
from ..receiver import find_value
from ..support.inbound_text import (
    format_contact,
    format_content,
    format_forwarded,
    format_location,
    format_poll,
    format_sticker,
    join_lines,
)
from . import rich_text
from .payloads import Content, Media, Message

_SUMMARIES: dict[str, tuple[str, ...]] = {
    "dice": ("Dice", "emoji", "value"),
    "story": ("Story", "chat.title", "chat.first_name"),
    "game": ("Game", "title", "description", "text"),
    "invoice": ("Invoice", "title", "description"),
    "giveaway": ("Giveaway", "prize_description"),
    "widget": ("Widget",),
    "link": ("Link", "url"),
    "web_app_data": ("Web app data", "button_text", "data"),
    "chat_shared": ("Shared chat", "title", "chat_id"),
}
"""For a field of `Content`: its label, and the paths of its details."""


def build_body(message: Message) -> Body:
    """Return an empty body for a service message."""
    contents = [] if message.text else list(_iter_contents(message))  # Media has a caption, not a text.
    lines = [line for content in contents for line in _iter_summaries(content)]
    text = join_lines(*lines, format_text(message))
    preview_url = message.link_preview_options.url if message.link_preview_options else None
    if preview_url and preview_url.rpartition("://")[2].strip("/") not in text:
        text = join_lines(text, format_content("Link", preview_url))
    if keyboard := message.reply_markup:
        buttons = [button for row in keyboard.inline_keyboard for button in row if button.url]
        text = join_lines(text, *(format_content("Link", button.text, button.url) for button in buttons))
    attachments = [attachment for content in contents for attachment in _iter_attachments(content)]
    if not (text or attachments):
        return Body(plain=True)
    # One item of an album has its caption, and the others would only repeat the author.
    if (origin := message.forward_origin) and (text or not message.media_group_id):
        author = origin.sender_user or origin.sender_chat or origin.chat
        text = format_forwarded(text, author.name if author else origin.sender_user_name)
    if message.quote or message.external_reply:
        quoted = list(_iter_contents(message.external_reply)) if message.external_reply else []
        details = [line for content in quoted for line in _iter_summaries(content)]
        text = join_lines(format_content("Quote", *details, message.quote.text if message.quote else None), text)
        attachments += [attachment for content in quoted for attachment in _iter_attachments(content)]
    return Body(text, plain=True, attachments=tuple(attachments))


def format_text(message: Message) -> str:
    """Return what the sender wrote, with the URL of each link after its label."""
    if message.rich_message:
        return rich_text.format_text(message.rich_message, has_urls=True)
    text, entities = message.text or message.caption, message.entities or message.caption_entities
    if not (links := [entity for entity in entities if entity.url]):
        return text
    encoded_text, pieces, position = text.encode("utf-16-le"), [], 0
    for link in sorted(links, key=lambda link: link.offset + link.length):
        start, end = 2 * link.offset, 2 * (link.offset + link.length)
        label = encoded_text[start:end].decode("utf-16-le")
        pieces += [encoded_text[position:end].decode("utf-16-le"), format_url_suffix(label, link.url or "")]
        position = end
    return "".join(pieces) + encoded_text[position:].decode("utf-16-le")


def _iter_contents(content: Content) -> Iterator[Content]:
    """Yield `content`, and each that it contains."""
    yield content
    if content.paid_media:
        yield from content.paid_media.paid_media
    if poll := content.poll:
        yield from filter(None, (poll.media, *(option.media for option in poll.options)))
    if isinstance(content, Message) and content.rich_message:
        yield from (convert(node, Content) for node in rich_text.iter_nodes(content.rich_message))


def _iter_summaries(content: Content) -> Iterator[str]:
    # A venue also has a `location` field.
    if content.venue:
        yield format_location(
            *_get_values(content.venue, "location.latitude", "location.longitude", "title", "address")
        )
    elif content.location:
        yield format_location(*_get_values(content.location, "latitude", "longitude"))
    if content.contact:
        yield format_contact(_format_name(content.contact), _get_values(content.contact, "phone_number"))
    if content.sticker:
        yield format_sticker(content.sticker.emoji)
    if poll := content.poll:
        yield join_lines(format_poll(poll.question, (option.text for option in poll.options)), poll.description)
    if checklist := content.checklist:
        tasks = (f"{task.text} (done)" if task.completion_date else task.text for task in checklist.tasks)
        yield format_content("Checklist", checklist.title, *tasks)
    if content.paid_media:
        yield format_content("Paid media")
    for user in content.users_shared.users if content.users_shared else ():
        yield format_content("Shared user", _format_name(user), user.get("user_id"))
    for name, summary in _SUMMARIES.items():
        if (value := getattr(content, name)) is not None:
            yield format_content(summary[0], *_get_values(value, *summary[1:]))


def _get_values(source: object, *paths: str) -> list[str]:
    """Return the value at each of the dotted `paths` as text, which is empty if there is none."""
    return ["" if (value := find_value(source, path)) is None else str(value) for path in paths]


def _format_name(person: object) -> str:
    return " ".join(_get_values(person, "first_name", "last_name")).strip()


def _iter_attachments(content: Content) -> Iterator[Attachment]:
    live_photo = content.live_photo
    if sizes := content.photo or (live_photo.photo if live_photo else ()):
        yield _build_attachment(max(sizes, key=lambda size: size.width), "image", "photo.jpg", "image/jpeg")
    if video := content.animation or content.video or content.video_note or live_photo:
        yield _build_attachment(video, "video", "video.mp4", "video/mp4")
    elif content.document:  # An animation also has this field.
        yield _build_attachment(content.document, "file", "file")
    if voice := content.voice or content.voice_note:
        yield _build_attachment(voice, "voice", "voice.ogg", "audio/ogg")
    if content.audio:
        yield _build_attachment(content.audio, "audio", "audio")
    if (sticker := content.sticker) is None:
        return
    if sticker.is_video:
        yield _build_attachment(sticker, "video", "sticker.webm", "video/webm")
    elif sticker.is_animated:
        yield _build_attachment(sticker, "file", "sticker.tgs")
    else:
        yield _build_attachment(sticker, "image", "sticker.webp", "image/webp")


def _build_attachment(
    media: Media, kind: AttachmentKind, name: str, content_type: str = "application/octet-stream"
) -> Attachment:
    name, content_type = media.file_name or name, media.mime_type or content_type
    return Attachment(kind, name, content_type, media.file_size, reference={"file_id": media.file_id})
