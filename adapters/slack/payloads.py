"""The fields of Slack's responses and events that the adapter reads."""

from msgspec import Struct

from ...domain.value import Json

EVENT_TYPE = "sendledger_message"
"""The `event_type` of the marker metadata. Slack discards metadata whose type contains a dot."""


class Identity(Struct):
    user_id: str
    bot_id: str = ""
    user: str = ""
    team: str = ""


class UserOrChannel(Struct):
    id: str
    name: str | None = None
    username: str | None = None
    team_id: str | None = None


class Metadata(Struct):
    event_type: str = ""
    event_payload: Json = {}


class File(Struct):
    id: str
    name: str | None = None
    mimetype: str | None = None
    size: int | None = None
    url_private: str | None = None
    url_private_download: str | None = None
    subtype: str | None = None
    is_external: bool = False


class AttachmentField(Struct):
    title: str | None = None
    value: str | int | float | None = None


class SharedBlocks(Struct):
    message: Message


class MessageAttachment(Struct):
    """A forwarded message, a link preview, a pasted table, or an app's secondary content."""

    pretext: str | None = None
    title: str | None = None
    title_link: str | None = None
    text: str | None = None
    fallback: str | None = None
    footer: str | None = None
    image_url: str | None = None
    author_name: str | None = None
    author_id: str | None = None
    from_url: str | None = None
    original_url: str | None = None
    is_share: bool = False
    is_msg_unfurl: bool = False
    is_app_unfurl: bool = False
    fields: tuple[AttachmentField, ...] = ()
    blocks: tuple[Json, ...] = ()
    message_blocks: tuple[SharedBlocks, ...] = ()
    files: tuple[File, ...] = ()

    @property
    def is_shared_message(self) -> bool:
        return self.is_share or self.is_msg_unfurl

    @property
    def is_link_preview(self) -> bool:
        return not self.is_shared_message and bool(self.is_app_unfurl or self.from_url or self.original_url)


class EditInfo(Struct):
    ts: str


class MessageHeader(Struct):
    """A message without its blocks and attachments, which sending and reconciliation do not read."""

    ts: str = ""
    subtype: str | None = None
    text: str = ""
    user: str | None = None
    team: str | None = None
    user_team: str | None = None
    bot_id: str | None = None
    thread_ts: str | None = None
    parent_user_id: str | None = None
    edited: EditInfo | None = None
    metadata: Metadata | None = None
    files: tuple[File, ...] = ()

    @property
    def marker(self) -> Json | None:
        return self.metadata.event_payload if self.metadata and self.metadata.event_type == EVENT_TYPE else None

    def is_authored_by(self, bot: Identity) -> bool:
        return self.user == bot.user_id or self.bot_id == bot.bot_id


class Message(MessageHeader):
    blocks: tuple[Json, ...] = ()
    attachments: tuple[MessageAttachment, ...] = ()


class FileShare(Struct):
    ts: str


class FileInfo(File):
    shares: dict[str, dict[str, list[FileShare]]] = {}
    """The messages that contain the file, by visibility and channel id."""


class PostResponse(Struct):
    channel: str
    ts: str
    message: MessageHeader | None = None
