"""The fields of Discord's objects that the adapter reads."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from ...domain.value import Json

_EPOCH_MS = 1_420_070_400_000
_SNOWFLAKE = re.compile(r"[1-9][0-9]{0,19}")

EPHEMERAL, LOADING = 1 << 6, 1 << 7
"""Message flags."""

type Snowflake = Annotated[str, Meta(pattern=r"\A[0-9]{1,20}\Z")]


def is_snowflake(text: str) -> bool:
    return _SNOWFLAKE.fullmatch(text) is not None and int(text) < 1 << 64


def get_snowflake_time(snowflake: str) -> float:
    return ((int(snowflake) >> 22) + _EPOCH_MS) / 1000


class User(Struct, frozen=True):
    id: Snowflake
    username: str = ""
    global_name: str | None = None
    bot: bool = False
    system: bool = False

    @property
    def name(self) -> str | None:
        return self.global_name or self.username or None


class RoleTags(Struct, frozen=True):
    bot_id: Snowflake | None = None
    """Set for the role that Discord manages for a bot."""


class Role(Struct, frozen=True):
    id: Snowflake
    name: str = ""
    permissions: str = "0"
    tags: RoleTags = RoleTags()


class File(Struct, frozen=True):
    id: Snowflake
    filename: str
    url: str
    size: int | None = None
    content_type: str | None = None


class MessageReference(Struct, frozen=True):
    type: int = 0
    """0 for a reply, 1 for a forward."""
    message_id: Snowflake | None = None

    @property
    def reply_to(self) -> str | None:
        return self.message_id if self.type == 0 else None


class MessageStub(Struct, frozen=True):
    id: Snowflake
    author: User | None = None
    flags: int = 0


class PartialMessage(Struct, frozen=True):
    """The fields that a receipt needs."""

    id: Snowflake
    channel_id: Snowflake
    message_reference: MessageReference = MessageReference()


class EmbedPart(Struct, frozen=True):
    """An embed's author, field, footer, image or video."""

    name: str | None = None
    value: str | None = None
    text: str | None = None
    url: str | None = None


class Embed(Struct, frozen=True):
    title: str | None = None
    description: str | None = None
    url: str | None = None
    author: EmbedPart | None = None
    fields: tuple[EmbedPart, ...] = ()
    footer: EmbedPart | None = None
    image: EmbedPart | None = None
    thumbnail: EmbedPart | None = None
    video: EmbedPart | None = None


class Sticker(Struct, frozen=True):
    name: str | None = None


class Emoji(Struct, frozen=True):
    id: str | None = None
    name: str | None = None


class PollMedia(Struct, frozen=True):
    text: str | None = None
    emoji: Emoji = Emoji()


class PollAnswer(Struct, frozen=True):
    poll_media: PollMedia


class Poll(Struct, frozen=True):
    question: PollMedia
    answers: tuple[PollAnswer, ...] = ()


class MessageContent(Struct, frozen=True):
    """The fields that a message shares with the snapshot of a forwarded one."""

    content: str = ""
    flags: int = 0
    mentions: tuple[User, ...] = ()
    attachments: tuple[File, ...] = ()
    embeds: tuple[Embed, ...] = ()
    sticker_items: tuple[Sticker, ...] = ()
    components: tuple[Json, ...] = ()
    poll: Poll | None = None


class Snapshot(Struct, frozen=True):
    message: MessageContent


class InteractionMetadata(Struct, frozen=True):
    id: Snowflake


class Message(MessageContent, frozen=True, kw_only=True):
    id: Snowflake
    channel_id: Snowflake
    author: User
    type: int = 0
    guild_id: Snowflake | None = None
    webhook_id: Snowflake | None = None
    edited_timestamp: str | None = None
    message_reference: MessageReference = MessageReference()
    referenced_message: MessageStub | None = None
    message_snapshots: tuple[Snapshot, ...] = ()
    interaction_metadata: InteractionMetadata | None = None
    activity: Json | None = None
    shared_client_theme: Json | None = None

    @property
    def created_at(self) -> float:
        return get_snowflake_time(self.id)

    @property
    def parts(self) -> tuple[MessageContent, ...]:
        """The message itself, and the messages that it forwards."""
        return self, *(snapshot.message for snapshot in self.message_snapshots)


class Overwrite(Struct, frozen=True):
    id: Snowflake
    allow: str
    deny: str


class Channel(Struct, frozen=True):
    id: Snowflake
    type: int = 0
    name: str | None = None
    guild_id: Snowflake | None = None
    parent_id: Snowflake | None = None
    last_message_id: Snowflake | None = None
    permission_overwrites: tuple[Overwrite, ...] = ()


class Application(Struct, frozen=True):
    id: Snowflake
    flags: int = 0
