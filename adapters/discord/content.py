"""Extracts the text and the files of an inbound message."""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import PurePosixPath

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...domain.content import Attachment
from ...domain.value import Json
from ..support.inbound_events import create_remote_attachment
from ..support.inbound_text import format_content, format_forwarded, format_poll, format_sticker, join_lines
from .guilds import Guild
from .payloads import Embed, File, Message, MessageContent, Snowflake, User

_VOICE_MESSAGE = 1 << 13
_UNIX_EPOCH = datetime.fromtimestamp(0, UTC)
_TOKEN = re.compile(
    r"```.*?```|`[^`]+`|\\."  # Discord shows a token literally in code and after a backslash.
    r"|<(?:@!?(?P<user>\d+)|@&(?P<role>\d+)|#(?P<channel>\d+)|t:(?P<time>-?\d{1,10})(?::[A-Za-z])?"
    r"|a?:(?P<emoji>\w+):\d+|(?P<command>/[^<>:\n]+):\d+|(?P<url>https?://[^\s<>]+))>",
    re.DOTALL,
)


class _Media(Struct, frozen=True):
    url: str
    content_type: str | None = None
    attachment_id: Snowflake | None = None


class Component(Struct, frozen=True):
    """The union of the fields of every component, gallery item and group, in a message or a submitted modal."""

    content: str | None = None
    label: str | None = None
    description: str | None = None
    url: str | None = None
    media: _Media | None = None
    file: _Media | None = None
    name: str | None = None
    size: int | None = None
    custom_id: str | None = None
    value: str | int | bool | None = None
    values: tuple[str, ...] | None = None
    components: tuple[Component, ...] = ()
    items: tuple[Component, ...] = ()
    groups: tuple[Component, ...] = ()
    options: tuple[Component, ...] = ()
    component: Component | None = None
    accessory: Component | None = None

    def iter_tree(self) -> Iterator[Component]:
        yield self
        for child in (*self.components, *self.items, *self.groups, *self.options, self.component, self.accessory):
            if child is not None:
                yield from child.iter_tree()


def iter_components(components: tuple[Json, ...]) -> Iterator[Component]:
    """Yield `components` and their descendants in display order. Raises `ValueError` if one is malformed."""
    return Component(components=msgspec.convert(components, tuple[Component, ...])).iter_tree()


def decode_tokens(text: str, users: Iterable[User], guild: Guild) -> str:
    """Replace each token in `text` by what a client displays. An id stands for a name that is unknown."""
    user_names = {user.id: user.name for user in users}

    def decode_token(match: re.Match[str]) -> str:
        value = match[match.lastgroup or 0]
        match match.lastgroup:
            case "user":
                return f"@{user_names.get(value) or value}"
            case "role":
                return f"@{(guild.role_names.get(value) or value).removeprefix('@')}"
            case "channel":
                return f"#{guild.channel_names.get(value, value)}"
            case "time":
                return f"{_UNIX_EPOCH + timedelta(seconds=int(value)):%Y-%m-%d %H:%M:%S} UTC"
            case "emoji":
                return f":{value}:"
        return value

    return _TOKEN.sub(decode_token, text)


def format_message(message: Message, guild: Guild) -> str:
    """Return the text of everything that `message` displays, apart from its files."""
    # Only a bot or a webhook can write an embed. The others are link previews.
    has_authored_embeds = message.author.bot or message.author.system or message.webhook_id is not None
    return join_lines(
        _format_part(message, guild, includes_embeds=has_authored_embeds or not message.content),
        *(format_forwarded(_format_part(part, guild, includes_embeds=True)) for part in message.parts[1:]),
        format_content("Activity invite") if message.activity else None,
        format_content("Theme") if message.shared_client_theme else None,
    )


def list_attachments(message: Message) -> tuple[Attachment, ...]:
    attachments = []
    for part in message.parts:
        for file in list_files(part):
            reference = {"channel": message.channel_id, "message": message.id, "file": file.id}
            attachment = create_remote_attachment(file.filename, file.content_type, file.size, reference)
            attachments.append(replace(attachment, kind="voice") if part.flags & _VOICE_MESSAGE else attachment)
    return tuple(attachments)


def list_files(part: MessageContent) -> list[File]:
    """Return the uploads of `part`. Its `attachments` omit those that a component displays."""
    files = {file.id: file for file in part.attachments}
    for component in iter_components(part.components):
        if (media := component.media or component.file) and media.attachment_id:
            name = component.name or PurePosixPath(media.url.partition("?")[0]).name
            file = File(media.attachment_id, name, media.url, component.size, media.content_type)
            files.setdefault(file.id, file)
    return list(files.values())


def _format_part(part: MessageContent, guild: Guild, *, includes_embeds: bool) -> str:
    embeds = [embed for embed in part.embeds if includes_embeds and not (embed.url and embed.url in part.content)]
    text = join_lines(
        part.content,
        *map(_format_embed, embeds),
        *map(_format_component, iter_components(part.components)),
        *(format_sticker(sticker.name) for sticker in part.sticker_items),
    )
    if poll := part.poll:
        answers = (answer.poll_media.text or answer.poll_media.emoji.name or "" for answer in poll.answers)
        text = join_lines(text, format_poll(poll.question.text or "", answers))
    return decode_tokens(text, part.mentions, guild)


def _format_embed(embed: Embed) -> str:
    media = (("Image", embed.thumbnail), ("Image", embed.image), ("Video", embed.video))
    return join_lines(
        embed.author.name if embed.author else None,
        embed.title,
        embed.url,
        embed.description,
        *(f"{field.name}: {field.value}" for field in embed.fields),
        *(format_content(label, item.url) for label, item in media if item and item.url),
        embed.footer.text if embed.footer else None,
    )


def _format_component(component: Component) -> str:
    media = component.media or component.file
    return join_lines(
        component.content,
        format_content("Link", component.label, component.url) if component.url else component.label,
        component.description,
        format_content("Media", media.url) if media and not media.attachment_id else None,
    )
