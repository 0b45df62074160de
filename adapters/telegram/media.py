"""Selects the Bot API method for each attachment, and builds its fields and uploads."""

from ...domain.batch import Unit
from ...domain.content import Attachment, AttachmentKind
from ...domain.limits import MIB
from ...domain.value import Json
from ..call import Call
from ..http import Upload

_MAX_PHOTO_BYTES = 10 * MIB
_UNKNOWN_TYPE = "application/octet-stream"
_MUSIC_TYPES = {"audio/mpeg", "audio/mp3", "audio/mp4", "audio/m4a", "audio/x-m4a"}
_FORMATS: dict[AttachmentKind, tuple[str, set[str]]] = {
    "image": ("photo", {"image/jpeg", "image/jpg", "image/png", "image/webp"}),
    "video": ("video", {"video/mp4", "video/quicktime", "video/x-m4v"}),
    "audio": ("audio", _MUSIC_TYPES),
    "voice": ("voice", {"audio/ogg", "audio/opus", "application/ogg", *_MUSIC_TYPES}),
    "file": ("document", set()),
}
"""The media type for each kind, and the content types that it takes. Any other is sent as a document."""
_CAPTION_FIELDS = ("caption", "parse_mode")


def select_media_type(attachment: Attachment) -> str:
    """Return the name of the request's file field. The method is `send` and that name."""
    content_type = attachment.content_type.partition(";")[0].strip().lower()
    if content_type == "image/gif" and attachment.kind in ("image", "video"):
        return "animation"  # A photo would show only the first frame.
    media_type, content_types = _FORMATS[attachment.kind]
    is_supported = content_type in content_types or content_type == _UNKNOWN_TYPE
    is_too_large = media_type == "photo" and (attachment.size or 0) > _MAX_PHOTO_BYTES
    return media_type if is_supported and not is_too_large else "document"


def build_request(unit: Unit, fields: Json) -> tuple[str, Json]:
    """Return the method that sends the attachments of `unit`, and `fields` with those that are not uploads."""
    if unit.album:
        items = [
            {"type": select_media_type(file), "media": f"attach://{name}" if _is_upload(file) else file.url}
            for name, file in _name_attachments(unit).items()
        ]
        items[0] |= {name: fields.pop(name) for name in _CAPTION_FIELDS if name in fields}
        return "sendMediaGroup", fields | {"media": items}
    ((media_type, file),) = _name_attachments(unit).items()
    fields.pop(media_type, None)
    if media_type == "document":
        # Otherwise a WebP or WebM file becomes a sticker, which has no caption.
        fields.setdefault("disable_content_type_detection", True)
    return f"send{media_type.title()}", fields if _is_upload(file) else fields | {media_type: file.url}


async def read_uploads(call: Call) -> dict[str, Upload]:
    return {
        name: Upload(file.name or file.kind, await call.read(file), file.content_type)
        for name, file in _name_attachments(call.unit).items()
        if _is_upload(file)
    }


def _name_attachments(unit: Unit) -> dict[str, Attachment]:
    """Return the attachments by the name of their form field."""
    return {
        f"file{index}" if unit.album else select_media_type(file): file for index, file in enumerate(unit.attachments)
    }


def _is_upload(attachment: Attachment) -> bool:
    return bool(attachment.digest or not attachment.url)
