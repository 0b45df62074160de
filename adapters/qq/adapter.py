"""The QQ adapter. QQ deduplicates replies by `msg_seq`. Proactive messages have no idempotency key."""

import re
from base64 import b64encode
from collections.abc import Awaitable, Callable, Sequence
from typing import Unpack

from msgspec.structs import replace

from ...domain.batch import Unit
from ...domain.capabilities import Capabilities, Rate
from ...domain.content import Attachment, Body
from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.limits import MIB
from ...domain.options import AdapterOptions
from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ...domain.value import Json
from ..call import Call, refused
from ..http import base_url
from ..http_adapter import HttpAdapter
from .api import (
    DUPLICATE_CODE,
    ERROR_FORMAT,
    REPLY_CLOSED_CODES,
    UNDER_REVIEW_CODES,
    BotApi,
    build_passive_fields,
    get_chat_path,
)
from .dialect import QQMarkdownDialect, QQTextDialect, split_at_tags
from .receiver import QQReceiver
from .stream import QQStream

MAX_UPLOAD_BYTES = 5 * MIB
REPLY_WINDOW_SECONDS = 300  # In a group. The window of a direct chat is longer.
_ADDRESS = re.compile(r"(user|group)/([A-Za-z0-9_-]+)")
_FILE_TYPES = {"image": 1, "video": 2, "voice": 3, "audio": 4, "file": 4}


class QQ(HttpAdapter):
    """One QQ bot."""

    type = "qq"
    capabilities = Capabilities(
        text_limit=2000, text_unit="utf16", upload=True, remote_url=True, voice=True, native_stream=True
    )
    rates = (Rate(40, burst=10),)
    preview_interval = 0.5

    def __init__(
        self,
        app_id: str,
        app_secret: str,
        api_url: str = "https://api.sgroup.qq.com",
        *,
        token_url: str = "https://bots.qq.com/app/getAppAccessToken",
        markdown: bool = False,
        proactive: bool = True,
        speech: Callable[[str], Awaitable[bytes]] | None = None,
        **options: Unpack[AdapterOptions],
    ) -> None:
        """Configure the bot. If `proactive` is false it sends only replies, which are all idempotent.

        `markdown` sends Markdown messages. `speech` converts the text of a `<qqsay>` tag to SILK audio. Raises
        `InvalidConfig` for an invalid setting.
        """
        if not (app_id and app_secret):
            raise InvalidConfig("app_id and app_secret cannot be empty")
        if not (speech is None or callable(speech)):
            raise InvalidConfig(f"speech must be an async function, got {type(speech).__name__}")
        connection = [app_id, app_secret, api_url, token_url]
        options.setdefault("live", "native")
        super().__init__(ERROR_FORMAT, secrets=[app_secret], connection=connection, **options)
        self._use_markdown, self._is_proactive, self._speech = markdown, proactive, speech
        self.dialect = QQMarkdownDialect() if markdown else QQTextDialect()
        if not proactive:
            self.capabilities = replace(self.capabilities, idempotency_window=REPLY_WINDOW_SECONDS)
        urls = base_url(api_url), base_url(token_url, "token_url")
        self._api = BotApi(self._http, self.secrets, *urls, app_id, app_secret)
        self.stream = QQStream(self._api, "markdown" if markdown else "text")
        self.receiver = QQReceiver(self._api, self._http, app_id, app_secret)
        self._app_id = app_id

    def parse_target(self, target: str) -> Target:
        if not (match := _ADDRESS.fullmatch(target)):
            raise InvalidMessage(f"{target!r} is not a QQ address: write user/OPENID or group/OPENID")
        return Target("direct" if match[1] == "user" else "group", match[2])

    def format_target(self, target: Target) -> str:
        return f"{'user' if target.kind == 'direct' else 'group'}/{target.id}"

    def get_chat_rates(self, target: Target) -> Sequence[Rate]:
        # Only a direct chat supports streaming, and frames need a higher rate than the limit for proactive messages.
        return (Rate(3, burst=3),) if target.kind == "direct" else (Rate(15, 60.0, burst=5),)

    def has_media_tags(self, text: str) -> bool:
        return any(isinstance(media, Attachment) for _, media in split_at_tags(text, attach_media=True))

    def render(self, message_id: str, body: Body) -> list[Unit]:
        if body.plain:
            return super().render(message_id, body)
        units: list[Unit] = []
        for text, media in split_at_tags(body.text, attach_media=body.attach_media_tags):
            files = body.attachments if media is None else (media,) if isinstance(media, Attachment) else ()
            units += super().render(message_id, replace(body, text=text, attachments=files))
            if isinstance(media, str):
                spoken_units = super().render(message_id, Body(media))
                units += [replace(unit, kind="voice") for unit in spoken_units] if self._speech else spoken_units
        return units

    def needs_preparation(self, unit: Unit) -> bool:
        return unit.action == "send"

    async def prepare(self, call: Call) -> Json:
        passive = await build_passive_fields(call)
        if not (passive or self._is_proactive):
            raise refused("permission", "this channel only replies: set proactive = true to send other messages")
        if call.unit.kind == "text":
            return {"passive": passive}
        file_info = await self._api.upload(call.target, await self._build_upload(call))
        return {"passive": passive, "file_info": file_info}

    async def send(self, call: Call) -> ReceiptPart:
        prepared = call.unit.prepared or {}
        path = f"{get_chat_path(call.target)}/messages"
        message = self._build_message(call.unit, prepared.get("file_info"))
        if passive := prepared.get("passive"):
            # `msg_seq` is unique to this unit, so a duplicate error means that the unit is already posted.
            closed_codes = REPLY_CLOSED_CODES if self._is_proactive and not call.is_possibly_sent else ()
            allowed_codes = (DUPLICATE_CODE, *UNDER_REVIEW_CODES, *closed_codes)
            body = await self._api.request("POST", path, {**message, **passive}, call, allowed_codes)
            if body.code not in REPLY_CLOSED_CODES:
                return ReceiptPart(body.id)
            call.written = False
        return ReceiptPart((await self._api.request("POST", path, message, call, UNDER_REVIEW_CODES)).id)

    async def check(self) -> str:
        await self._api.fetch_token()
        return f"bot {self._app_id}"

    def _build_message(self, unit: Unit, file_info: str | None) -> Json:
        if file_info:
            return {"msg_type": 7, "content": " ", "media": {"file_info": file_info}}
        if self._use_markdown and not unit.fallback:
            return {"msg_type": 2, "markdown": {"content": unit.text}}
        return {"msg_type": 0, "content": unit.plain or unit.text}

    async def _build_upload(self, call: Call) -> Json:
        file = call.unit.attachment
        fields = {"file_type": _FILE_TYPES[file.kind if file else "voice"]}
        if file and file.url:
            return {**fields, "url": file.url}
        data = await (call.read(file) if file else self._synthesize_speech(call.unit.plain or call.unit.text))
        if len(data) > MAX_UPLOAD_BYTES:
            raise refused("invalid_payload", "QQ limits uploads to 5 MiB: attach a larger file by URL")
        name_field = {"file_name": file.name} if file and fields["file_type"] == _FILE_TYPES["file"] else {}
        return {**fields, **name_field, "file_data": b64encode(data).decode()}

    async def _synthesize_speech(self, text: str) -> bytes:
        """Return the audio for `text`. An `invalid_payload` error makes the engine send the text instead."""
        if self._speech is None:
            raise refused("invalid_payload", "this process has no speech callback")
        try:
            return await self._speech(text)
        except Exception as error:
            # The error's message is omitted: it can contain a speech service's key, which is not a registered secret.
            raise refused("invalid_payload", f"the speech callback raised {type(error).__name__}") from None
