"""Chooses a file's message type and upload MIME type from the formats and sizes that Meta accepts."""

from mimetypes import guess_file_type
from typing import NamedTuple

from ...domain.content import Attachment

_UNKNOWN_TYPE = "application/octet-stream"
_OFFICE_PREFIX = "application/vnd.openxmlformats-officedocument"
_DOCUMENT_TYPES = (
    *("text/plain", "application/pdf", "application/msword"),
    *("application/vnd.ms-excel", "application/vnd.ms-powerpoint"),
    f"{_OFFICE_PREFIX}.wordprocessingml.document",
    f"{_OFFICE_PREFIX}.spreadsheetml.sheet",
    f"{_OFFICE_PREFIX}.presentationml.presentation",
)
_MESSAGE_TYPES = {
    **dict.fromkeys(("image/jpeg", "image/png"), "image"),
    **dict.fromkeys(("video/mp4", "video/3gpp"), "video"),
    **dict.fromkeys(("audio/aac", "audio/amr", "audio/mpeg", "audio/mp4", "audio/ogg"), "audio"),
    **dict.fromkeys(_DOCUMENT_TYPES, "document"),
}
_MAX_BYTES = {"image": 5 << 20, "video": 16 << 20, "audio": 16 << 20, "document": 100 << 20}
_CANONICAL_TYPES = {
    "image/jpg": "image/jpeg",
    "audio/mp3": "audio/mpeg",
    "audio/m4a": "audio/mp4",
    "audio/x-m4a": "audio/mp4",
    "audio/x-aac": "audio/aac",
    "audio/opus": "audio/ogg",
}


class MediaFormat(NamedTuple):
    message_type: str
    content_type: str


_GENERIC_DOCUMENT = MediaFormat("document", "text/plain")
"""The upload endpoint rejects every unlisted MIME type. The recipient gets the file under its own name."""


def get_media_format(file: Attachment, content: bytes = b"") -> MediaFormat:
    """An unsupported format or size is sent as a document. As media, it would be accepted and then fail."""
    content_type = file.content_type.partition(";")[0].strip().lower()
    if content_type == _UNKNOWN_TYPE:
        content_type = guess_file_type(file.name)[0] or _UNKNOWN_TYPE
    if content_type == _UNKNOWN_TYPE and file.url and file.kind != "file":
        return MediaFormat("audio" if file.kind == "voice" else file.kind, content_type)
    content_type = _CANONICAL_TYPES.get(content_type, content_type)
    message_type = _MESSAGE_TYPES.get(content_type)
    is_vorbis = content.startswith(b"OggS") and b"\x01vorbis" in content[:64]  # An Ogg file must contain Opus.
    if message_type is None or (file.size or 0) > _MAX_BYTES[message_type] or is_vorbis:
        return _GENERIC_DOCUMENT
    return MediaFormat("document" if file.kind == "file" else message_type, content_type)
