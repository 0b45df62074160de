"""Adds and removes reactions, which Slack identifies by name."""

from ...domain.receipt import ReceiptPart
from ..call import Call, refused
from ..support.emoji_names import get_skin_tone_suffix, list_short_names
from ..support.message_metadata import before_posting
from .api import WebApi, suppress_errors


async def change_reaction(api: WebApi, method: str, call: Call, subject: ReceiptPart, emoji: str) -> None:
    """Call `method` with each name of `emoji` until Slack recognises one. Its names are a subset of the common ones."""
    channel = await api.get_channel_id(call)
    fields = {"channel": channel, "timestamp": await _get_message_ts(api, call, channel, subject)}
    names = list_short_names(emoji)
    for name in dict.fromkeys((*names, *(name.replace("_", "-") for name in names))):
        with suppress_errors("invalid_name"):
            await api.post_json(method, fields | {"name": name + get_skin_tone_suffix(emoji)}, object, call)
            return
    raise refused("invalid_payload", f"invalid_name (Slack has no emoji {emoji!r})")


async def _get_message_ts(api: WebApi, call: Call, channel: str, subject: ReceiptPart) -> str | None:
    """The receipt of a file has the file's id, and a reaction needs the message that contains it."""
    if not (subject.platform_id or "").startswith("F"):
        return subject.platform_id
    with before_posting(call):
        file = await api.fetch_file(str(subject.platform_id))
    for shares in file.shares.values():
        for share in shares.get(channel, ()):
            return share.ts
    raise refused("transient", f"the file {file.id} is not shared in {channel} yet")
