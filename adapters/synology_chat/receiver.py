"""The outgoing webhook of a Synology Chat channel or bot."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from mimetypes import guess_file_type
from urllib.parse import parse_qsl

import msgspec
from msgspec import Struct

from ...domain.content import Attachment, Body
from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.target import Target
from ...domain.value import Json
from ..receiver import StaticAccountReceiver, WebhookRequest, require_reference, same_secret
from ..support.inbound_events import create_remote_attachment, parse_command

CHANNEL = Target("channel", "channel")  # The target of an incoming webhook, which posts to one channel.


class _Post(Struct):
    post_id: str
    user_id: str
    text: str = ""
    file_name: str = ""
    username: str | None = None
    channel_id: str | None = None
    timestamp: str = ""


class SynologyReceiver(StaticAccountReceiver):
    serves_webhook = True

    def __init__(
        self,
        token: str,
        channel_id: str | None,
        user_ids: Mapping[str, str],
        ignored_ids: Sequence[str],
        fetch_file: Callable[[str], Awaitable[bytes]],
    ) -> None:
        """`fetch_file` returns the file of the post with the given id."""
        self._fetch_file = fetch_file
        self._token, self._channel_id, self._user_ids, self._ignored_ids = token, channel_id, user_ids, ignored_ids
        self.account_id = channel_id or "bot"
        # The adapter's own posts can trigger the channel's outgoing webhook, and no field identifies them.
        self.echoes = channel_id is not None

    async def verify(self, request: WebhookRequest) -> bool:
        return same_secret(_parse_form(request).get("token"), self._token)

    async def parse(self, request: WebhookRequest) -> Sequence[Incoming]:
        return self.translate(_parse_form(request))

    def translate(self, raw: Json) -> Sequence[Incoming]:
        post = msgspec.convert(raw, _Post)
        target, drop_reason = Target("direct", self._user_ids.get(post.user_id, post.user_id)), None
        if self._channel_id is not None:
            target = CHANNEL
            # A trigger word matches in any channel, but the reply would be posted to the configured one.
            drop_reason = None if post.channel_id == self._channel_id else "it was posted in another channel"
        name, reference = post.file_name, {"post_id": post.post_id}
        files = (create_remote_attachment(name, guess_file_type(name)[0], None, reference),) if name else ()
        incoming = Incoming(
            post.post_id,
            "message" if post.text or files else "other",
            target,
            Sender(post.user_id, username=post.username),
            Body(post.text, plain=True, attachments=files),
            post.post_id,
            timestamp=int(post.timestamp) / 1000 if re.fullmatch("[0-9]{13}", post.timestamp) else None,
            mentioned=bool(raw.get("trigger_word")),
            rejection_reason="its author is in ignore_users" if post.user_id in self._ignored_ids else drop_reason,
            raw={name: value for name, value in raw.items() if name != "token"},
        )
        return [parse_command(incoming)]

    async def download(self, attachment: Attachment) -> bytes:
        return await self._fetch_file(require_reference(attachment)["post_id"])


def _parse_form(request: WebhookRequest) -> dict[str, str]:
    return dict(parse_qsl(request.body.decode(), max_num_fields=100))
