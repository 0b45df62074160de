"""`File`, and the loading of attachments."""

import mimetypes
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from ..domain.content import Attachment, AttachmentKind, get_attachment_kind
from ..domain.errors import InvalidMessage
from ..domain.limits import MAX_ATTACHMENT_BYTES, MIB
from ..domain.strings import normalize_strings
from ..store.database import is_database_file


@dataclass(frozen=True)
class File:
    """Bytes, a local `Path`, or a URL. A string is never read as a path: it may have come from a model."""

    source: bytes | Path | str
    name: str | None = None
    kind: AttachmentKind | None = None
    """By default it is derived from the content type, which is guessed from `name`."""
    content_type: str | None = None


class LoadedAttachment(NamedTuple):
    attachment: Attachment
    data: bytes | None


type Attachable = File | Path | str
"""An attachment: a `File`, a local `Path`, or a URL."""


def load_attachment(attachable: Attachable | LoadedAttachment) -> LoadedAttachment:
    """Validate an attachment and read its bytes now, because a temporary file may be deleted before a retry."""
    if isinstance(attachable, LoadedAttachment):
        return attachable
    file = attachable if isinstance(attachable, File) else File(attachable)
    source = normalize_strings(file.source)
    data, url, name = None, None, ""
    if isinstance(source, str):
        url, name = source, _parse_url_file_name(source)
    elif isinstance(source, Path):
        data, name = _read_file(source), source.name
    elif isinstance(source, bytes):
        data = source
    else:
        raise InvalidMessage(f"an attachment is a File, a Path or a URL, not {type(source).__name__}")
    name = normalize_strings(file.name) or name or "file"
    if not isinstance(name, str) or not isinstance(file.content_type, str | None):
        raise InvalidMessage(f"File.name and content_type must be strings, got {name!r} and {file.content_type!r}")
    content_type = normalize_strings(file.content_type) or mimetypes.guess_type(name)[0] or "application/octet-stream"
    kind = normalize_strings(file.kind) or get_attachment_kind(content_type)
    if data is None:
        return LoadedAttachment(Attachment(kind, name, content_type, url=url), None)
    if not data:
        raise InvalidMessage(f"the attachment {name!r} is empty")
    if len(data) > MAX_ATTACHMENT_BYTES:
        raise InvalidMessage(f"the attachment {name!r} is over the limit of {MAX_ATTACHMENT_BYTES // MIB} MiB")
    return LoadedAttachment(Attachment(kind, name, content_type, len(data), sha256(data).hexdigest()), data)


def _parse_url_file_name(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.netloc:
        raise InvalidMessage(f"{url!r} is not an http(s) URL: pass a local file as a pathlib.Path")
    return PurePosixPath(unquote(parts.path)).name


def _read_file(path: Path) -> bytes:
    if is_database_file(path):
        raise InvalidMessage(f"cannot attach {path}: it is the ledger's own file, with every conversation")
    try:
        with path.open("rb") as file:
            # A pipe reports a size of 0.
            return file.read(min(path.stat().st_size or MAX_ATTACHMENT_BYTES, MAX_ATTACHMENT_BYTES) + 1)
    except OSError as error:
        raise InvalidMessage(f"cannot read the attachment {path}: {error.strerror}") from None
