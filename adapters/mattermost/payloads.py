"""The fields of Mattermost's responses and events that the adapter reads. Times are Unix milliseconds."""

from msgspec import Struct

from ...domain.value import Json

MARKER = "sendledger"
"""The key of the reconciliation marker in a post's `props`."""


class User(Struct):
    id: str
    username: str = ""


class Channel(Struct):
    id: str
    type: str
    last_post_at: int = 0


class FileInfo(Struct):
    id: str
    name: str = ""
    mime_type: str = ""
    size: int | None = None


class Embed(Struct):
    type: str = ""
    data: object = None


class Metadata(Struct):
    embeds: tuple[Embed, ...] | None = None
    files: tuple[FileInfo, ...] | None = None


class Post(Struct):
    id: str
    channel_id: str = ""
    user_id: str = ""
    root_id: str = ""
    message: str = ""
    type: str = ""
    create_at: int = 0
    edit_at: int = 0
    props: Json | None = None
    file_ids: tuple[str, ...] | None = None
    metadata: Metadata | None = None

    @property
    def marker(self) -> object:
        return (self.props or {}).get(MARKER)

    @property
    def is_from_bot(self) -> bool:
        return any((self.props or {}).get(flag) == "true" for flag in ("from_bot", "from_webhook"))
