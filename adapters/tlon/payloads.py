"""The wire types of a ship's history and updates, and its ids, which are Urbit timestamps (`@da`)."""

from typing import Annotated

from msgspec import Meta, Struct, field

from ...domain.value import Json

SHIP = r"~[a-z]{3,6}(?:--?[a-z]{6}){0,7}"
NEST = rf"chat/{SHIP}/[a-z0-9][a-z0-9-]*"
_UNIX_EPOCH = 170141184475152167957503069145530368000


class Profile(Struct):
    """The author format of a bot."""

    ship: str
    nickname: str | None = None


class Essay(Struct):
    content: list[Json]
    author: str | Profile
    sent: Annotated[int, Meta(ge=0, lt=1 << 62)]
    blob: str | None = None

    @property
    def ship(self) -> str:
        return self.author if isinstance(self.author, str) else self.author.ship


class Seal(Struct):
    id: str
    replies: dict[str, Post | None] | None = None


class Post(Struct):
    """A post, a direct message, or a reply to either. A deleted one has no seal."""

    seal: Seal | None = None
    essay: Essay | None = None
    reply_essay: Essay | None = field(default=None, name="reply-essay")
    revision: str | int | None = None


class Message(Struct):
    """One message. It is stored as `Incoming.raw`, so the field names must not change."""

    chat: str
    id: str
    essay: Essay
    parent: str | None = None
    joined: bool = False  # Whether the bot's ship has posted in this thread.


def flatten_post(chat: str, post: Post | None, parent: str | None = None) -> list[Message]:
    """Return `post` and its replies."""
    if post is None or post.seal is None or (essay := post.essay or post.reply_essay) is None:
        return []
    id, replies = normalize_id(post.seal.id), (post.seal.replies or {}).values()
    descendants = (message for reply in replies for message in flatten_post(chat, reply, id))
    return [Message(chat, id, essay, parent), *descendants]


def encode_time_id(milliseconds: int) -> str:
    return normalize_id(str(_UNIX_EPOCH + milliseconds * 2**64 // 1000))


def to_milliseconds(id: str) -> int:
    return (int(id.replace(".", "")) - _UNIX_EPOCH) * 1000 // 2**64


def normalize_id(id: str) -> str:
    """Normalize an id to a dot every three digits. A direct message's id starts with `AUTHOR/`."""
    author, slash, number = id.rpartition("/")
    return author + slash + f"{int(number.replace('.', '')):,}".replace(",", ".")
