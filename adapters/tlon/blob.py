"""A post's `blob`: a JSON array of typed entries, among them its files, videos and voice memos."""

from contextlib import suppress
from pathlib import PurePosixPath
from typing import Literal
from urllib.parse import unquote

import msgspec
from msgspec import Struct

from ...domain.content import Attachment, AttachmentKind, get_attachment_kind

_KIND_BY_TYPE: dict[str, AttachmentKind] = {"voicememo": "voice", "video": "video"}


class FileEntry(Struct, rename="camel"):
    type: Literal["file", "voicememo", "video"]
    file_uri: str
    name: str | None = None
    mime_type: str | None = None
    size: int | None = None
    transcription: str | None = None

    def to_attachment(self) -> Attachment:
        name = self.name or unquote(PurePosixPath(self.file_uri.partition("?")[0]).name) or self.type
        content_type = self.mime_type or "application/octet-stream"
        kind = _KIND_BY_TYPE.get(self.type) or get_attachment_kind(content_type)
        return Attachment(kind, name, content_type, self.size, url=self.file_uri)


def parse_file_entries(blob: str | None) -> list[FileEntry]:
    """Skip other and malformed entries, because any client can write the field."""
    entries = []
    with suppress(ValueError, RecursionError):
        for entry in msgspec.json.decode(blob or "[]", type=list):
            with suppress(msgspec.ValidationError):
                entries.append(msgspec.convert(entry, FileEntry))
    return entries
