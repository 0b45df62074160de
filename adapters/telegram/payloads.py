"""The fields of a Telegram update that the adapter reads. The rest stays in the raw event."""

from typing import Any

from msgspec import Struct, field


class UserOrChat(Struct, gc=False):
    id: int
    type: str = "private"
    is_bot: bool = False
    first_name: str = ""
    last_name: str = ""
    title: str = ""
    username: str | None = None

    @property
    def name(self) -> str:
        return self.title or f"{self.first_name} {self.last_name}".strip()


class Entity(Struct, gc=False):
    """`offset` and `length` are in UTF-16 code units."""

    type: str
    offset: int
    length: int
    user: UserOrChat | None = None
    url: str | None = None


class Media(Struct, gc=False):
    file_id: str
    file_name: str | None = None
    mime_type: str | None = None
    file_size: int | None = None
    width: int = 0
    is_video: bool = False
    is_animated: bool = False
    emoji: str | None = None
    photo: tuple[Media, ...] = ()
    """The still image of a live photo."""


class Parent(Struct, gc=False):
    message_id: int
    author: UserOrChat | None = field(name="from", default=None)


class Content(Struct, gc=False, kw_only=True):
    """The fields that a message shares with an external reply, a poll's media, paid media and a rich block.

    Those of type `Any` are rare, and are only formatted as text.
    """

    photo: tuple[Media, ...] = ()
    live_photo: Media | None = None
    animation: Media | None = None
    video: Media | None = None
    video_note: Media | None = None
    voice: Media | None = None
    voice_note: Media | None = None
    audio: Media | None = None
    sticker: Media | None = None
    document: Media | None = None
    paid_media: PaidMedia | None = None
    poll: Poll | None = None
    checklist: Checklist | None = None
    users_shared: SharedUsers | None = None
    venue: Any = None
    location: Any = None
    contact: Any = None
    dice: Any = None
    story: Any = None
    game: Any = None
    invoice: Any = None
    giveaway: Any = None
    widget: Any = None
    link: Any = None
    web_app_data: Any = None
    chat_shared: Any = None


class PaidMedia(Struct, gc=False):
    paid_media: tuple[Content, ...] = ()


class Item(Struct, gc=False):
    """A poll's option, a checklist's task, a quote or a button."""

    text: str = ""
    url: str | None = None
    media: Content | None = None
    completion_date: int = 0


class Poll(Struct, gc=False):
    question: str = ""
    options: tuple[Item, ...] = ()
    description: str = ""
    media: Content | None = None


class Checklist(Struct, gc=False):
    title: str = ""
    tasks: tuple[Item, ...] = ()


class SharedUsers(Struct, gc=False):
    users: tuple[dict[str, Any], ...] = ()


class Keyboard(Struct, gc=False):
    inline_keyboard: tuple[tuple[Item, ...], ...] = ()


class ForwardOrigin(Struct, gc=False):
    sender_user: UserOrChat | None = None
    sender_chat: UserOrChat | None = None
    chat: UserOrChat | None = None
    sender_user_name: str | None = None


class DirectMessagesTopic(Struct, gc=False):
    topic_id: int


class Message(Content, gc=False, kw_only=True):
    message_id: int
    chat: UserOrChat
    date: float
    edit_date: float | None = None
    author: UserOrChat | None = field(name="from", default=None)
    sender_chat: UserOrChat | None = None
    business_connection_id: str | None = None
    message_thread_id: int | None = None
    is_topic_message: bool = False
    direct_messages_topic: DirectMessagesTopic | None = None
    reply_to_message: Parent | None = None
    external_reply: Content | None = None
    quote: Item | None = None
    forward_origin: ForwardOrigin | None = None
    is_automatic_forward: bool = False
    ephemeral_message_id: int | None = None
    media_group_id: str | None = None
    text: str = ""
    entities: tuple[Entity, ...] = ()
    caption: str = ""
    caption_entities: tuple[Entity, ...] = ()
    rich_message: Any = None
    link_preview_options: Item | None = None
    reply_markup: Keyboard | None = None


class CallbackQuery(Struct, gc=False):
    id: str
    author: UserOrChat = field(name="from")
    message: Message | None = None
    data: str | None = None


class Emoji(Struct, gc=False):
    type: str
    emoji: str | None = None
    custom_emoji_id: str | None = None


class Reaction(Struct, gc=False):
    chat: UserOrChat
    message_id: int
    date: float
    old_reaction: tuple[Emoji, ...]
    new_reaction: tuple[Emoji, ...]
    user: UserOrChat | None = None
    actor_chat: UserOrChat | None = None


class Update(Struct, gc=False):
    message: Message | None = None
    edited_message: Message | None = None
    channel_post: Message | None = None
    edited_channel_post: Message | None = None
    business_message: Message | None = None
    edited_business_message: Message | None = None
    callback_query: CallbackQuery | None = None
    message_reaction: Reaction | None = None
