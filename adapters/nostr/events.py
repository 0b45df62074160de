"""Translates the rumors of NIP-17 into incoming events, and decrypts their files."""

import time
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from msgspec.structs import replace
lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from ...domain.content import Attachment, Body
from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.target import Target
from ...domain.value import Json
from ..call import refused
from ..support.inbound_events import create_remote_attachment, parse_command
from ..support.message_metadata import CLOCK_SKEW_SECONDS
from .api import DIRECT_MESSAGE, FILE_MESSAGE, REACTION

_EMOJI_BY_REACTION = {"": "👍", "+": "👍", "-": "👎"}  # NIP-25.


def translate_rumor(rumor: Json, wrap: Json, account_id: str) -> Incoming:
    id, author, content = rumor["id"], rumor["pubkey"], rumor["content"]
    event_ids = [tag[1] for tag in rumor["tags"] if tag[0] == "e" and tag[1:]]
    incoming = Incoming(
        id,
        "other",
        Target("direct", author),
        Sender(author),
        platform_id=id,
        timestamp=min(rumor["created_at"], time.time() + CLOCK_SKEW_SECONDS),
        own=author == account_id,
        raw=wrap,
    )
    if rumor["kind"] == REACTION and event_ids:
        value = _EMOJI_BY_REACTION.get(content, content)
        return replace(incoming, kind="reaction", platform_id=event_ids[-1], value=value)
    message = replace(incoming, kind="message", reply_to=next(iter(event_ids), None))
    if rumor["kind"] == FILE_MESSAGE:
        return replace(message, body=Body(plain=True, attachments=(_create_attachment(rumor),)))
    if rumor["kind"] == DIRECT_MESSAGE:
        return parse_command(replace(message, body=Body(content, plain=True)))
    return incoming


def decrypt_file(ciphertext: bytes, reference: Json) -> bytes:
    """Return the plaintext of the attachment with `reference`, or raise `PlatformError`."""
    if reference["algorithm"] != "aes-gcm":
        raise refused("invalid_payload", f"encryption-algorithm must be 'aes-gcm', got {reference['algorithm']!r}")
    try:
        return AESGCM(bytes.fromhex(reference["key"])).decrypt(bytes.fromhex(reference["nonce"]), ciphertext, None)
    except InvalidTag, ValueError:
        raise refused("invalid_payload", "decryption-key and decryption-nonce do not decrypt the file") from None


def _create_attachment(rumor: Json) -> Attachment:
    tags, url = {tag[0]: tag[1] for tag in rumor["tags"] if tag[1:]}, rumor["content"].strip()
    reference = {
        "url": url,
        "algorithm": tags.get("encryption-algorithm", ""),
        "key": tags.get("decryption-key", ""),
        "nonce": tags.get("decryption-nonce", ""),
    }
    # The `size` tag is omitted, because it is the size of the ciphertext.
    name = PurePosixPath(urlsplit(url).path).name or "file"
    return create_remote_attachment(name, tags.get("file-type"), None, reference)
