"""Signed, expiring URLs of stored attachments, for platforms that accept media only by URL."""

import mimetypes
from urllib.parse import quote

from ...adapters import Adapter, Attachment, WebhookResponse, refused, same_secret
from ...store import blobs
from ...store.async_event_store import AsyncEventStore

LIFETIME_SECONDS = 7 * 86400
"""How long a URL outlives its message's expiry. Some platforms fetch a file only when a reader opens it."""

NO_SUCH_FILE = WebhookResponse(404, b"no such file")


def create_media_url(channel: str, adapter: Adapter, attachment: Attachment, message_expires_at: float) -> str:
    """Return the same URL on every attempt, because requests with one idempotency key must have the same content."""
    if attachment.url:
        return attachment.url
    if not adapter.options.public_url:
        raise refused("invalid_payload", "this channel accepts media only by URL, and public_url is not set")
    claims = f"{int(message_expires_at + LIFETIME_SECONDS)}-{attachment.digest}"
    name = attachment.name.replace("/", "_").lstrip(".") or "file"
    path = "/".join(quote(part, safe="") for part in (channel, f"{claims}-{adapter.sign(f'{claims}/{name}')}", name))
    return f"{adapter.options.public_url.rstrip('/')}/media/{path}"


async def serve_media(store: AsyncEventStore, adapter: Adapter, signed_token: str, name: str) -> WebhookResponse:
    claims, _, signature = signed_token.rpartition("-")
    if not adapter.options.public_url or not same_secret(signature, adapter.sign(f"{claims}/{name}")):
        return NO_SUCH_FILE
    expires_at, _, digest = claims.partition("-")
    if store.runtime.read_clock().get_steady_time() > int(expires_at):
        return NO_SUCH_FILE
    if (data := await store.read(lambda session: blobs.get(session, digest))) is None:
        return NO_SUCH_FILE
    content_type = mimetypes.guess_type(name)[0] or ""
    # A type that a browser could execute is served as a download.
    is_passive = content_type.startswith(("image/", "video/", "audio/")) and "svg" not in content_type
    return WebhookResponse(200, data, content_type if is_passive else "application/octet-stream")
