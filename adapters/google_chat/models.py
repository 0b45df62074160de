"""The Chat API's resources, with the fields that the adapter reads."""

from datetime import datetime
from typing import Any

from msgspec import Struct

from ...domain.value import Json


class Resource(Struct, rename="camel", frozen=True):
    """A user, a space or a thread."""

    name: str = ""
    display_name: str | None = None
    type: str = ""
    space_type: str = ""
    space_threading_state: str = ""

    @property
    def id(self) -> str | None:
        return self.name.rpartition("/")[2] or None


class Link(Struct, frozen=True):
    uri: str = ""


class _Mention(Struct, frozen=True):
    user: Resource = Resource()


class Annotation(Struct, rename="camel"):
    # An add-on's event has these integers as floats.
    start_index: float = 0
    length: float = 0
    user_mention: _Mention = _Mention()
    rich_link_metadata: Link = Link()


class File(Struct, rename="camel"):
    content_name: str = "file"
    content_type: str | None = None
    attachment_data_ref: dict[str, str] | None = None
    drive_data_ref: dict[str, str] = {}


class _Snapshot(Struct, frozen=True):
    sender: str | None = None
    text: str = ""
    attachments: tuple[File, ...] = ()


class _Quote(Struct, rename="camel", frozen=True):
    name: str = ""
    quote_type: str = ""
    quoted_message_snapshot: _Snapshot = _Snapshot()


class Message(Struct, rename="camel"):
    name: str
    text: str = ""
    argument_text: str | None = None
    fallback_text: str = ""
    create_time: datetime | None = None
    last_update_time: str | None = None
    delete_time: str | None = None
    sender: Resource = Resource()
    space: Resource = Resource()
    thread: Resource = Resource()
    thread_reply: bool = False
    slash_command: Json | None = None
    quoted_message_metadata: _Quote = _Quote()
    annotations: list[Annotation] = []
    attachment: list[File] = []
    attached_gifs: list[Link] = []


class _Common(Struct, rename="camel"):
    invoked_function: str | None = None
    parameters: dict[str, str] = {}
    form_inputs: dict[str, dict[str, Json]] = {}


class _AppCommand(Struct, rename="camel"):
    app_command_id: int | float | str = 0
    app_command_type: str = ""


class Event(Struct, rename="camel"):
    """An interaction event in the classic format."""

    type: str = ""
    event_time: Any = None
    space: Resource = Resource()
    user: Resource = Resource()
    message: Message | None = None
    common: _Common | None = None
    app_command_metadata: _AppCommand | None = None
    dialog_event_type: str = ""
