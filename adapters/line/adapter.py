"""The LINE adapter. A reply uses the free reply token while it is valid. Other sends are pushes with a retry key."""

import re
from typing import Unpack
from uuid import NAMESPACE_OID, uuid5

from msgspec import Struct
from msgspec.structs import replace

from ...domain.capabilities import Capabilities, Rate
from ...domain.content import Attachment, Body
from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.failure import Failure
from ...domain.options import AdapterOptions
from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ...domain.value import Json
from ..call import Call, PlatformError
from ..http import Response, base_url
from ..http_adapter import HttpAdapter
from .api import ERROR_FORMAT, INVALID_REPLY_TOKEN, MessagingApi
from .buttons import MAX_VALUE_BYTES, build_flex_messages, validate_rows
from .dialect import USER_ID, LineDialect, build_text_message, remove_mentions
from .receiver import LineReceiver

PUSH = "push"  # `Target.native_channel` after the reply token has expired or been rejected.
MAX_PREVIEW_BYTES = 1_000_000  # An image is also its own preview image, so the preview limit applies to it.
_TARGET = re.compile(r"[UCR][0-9a-f]{32}")
_IMAGE_CONTENT_TYPES = ("image/jpeg", "image/png", "application/octet-stream")


class _SentMessage(Struct, rename="camel"):
    id: str | int


class _SendResponse(Struct, rename="camel"):
    sent_messages: tuple[_SentMessage, ...] = ()


class _BotInfo(Struct, rename="camel"):
    display_name: str
    basic_id: str


class Line(HttpAdapter):
    """One LINE Messaging API channel."""

    type = "line"
    capabilities = Capabilities(
        text_limit=5000,
        text_unit="utf16",
        upload=True,
        remote_url=True,
        served_media=True,
        album_limit=5,
        reply=True,
        silent=True,
        buttons=True,
        button_value_bytes=MAX_VALUE_BYTES,
        native_payloads=True,
        idempotency_window=24 * 3600,
    )
    dialect = LineDialect()
    rates = (Rate(1800, 1, burst=200),)

    def __init__(
        self,
        token: str | None = None,
        api_url: str = "https://api.line.me",
        *,
        channel_secret: str | None = None,
        channel_id: str | int | None = None,
        data_url: str = "https://api-data.line.me",
        reply_tokens: bool = True,
        **options: Unpack[AdapterOptions],
    ) -> None:
        """Configure the channel with a long-lived `token`, or with `channel_id` and `channel_secret`.

        `channel_secret` enables the webhook. If `reply_tokens` is false, replies are sent as push messages. Raises
        `InvalidConfig` for an invalid setting.
        """
        connection = [token, channel_id, None if token else channel_secret, api_url]
        super().__init__(ERROR_FORMAT, secrets=[token, channel_secret], connection=connection, **options)
        if channel_secret == "":
            raise InvalidConfig("channel_secret must not be empty: the webhook requires it")
        login = token or ((str(channel_id), channel_secret) if channel_id and channel_secret else None)
        if login is None or not re.fullmatch(r"[!-~]*", token or ""):
            raise InvalidConfig("LINE needs a token without spaces, or else channel_id and channel_secret")
        self._api = MessagingApi(self._http, self.secrets, base_url(api_url), base_url(data_url, "data_url"), login)
        self._use_reply_tokens = reply_tokens
        self.receiver = LineReceiver(self._api, channel_secret) if channel_secret else None

    def parse_target(self, target: str) -> Target:
        if not _TARGET.fullmatch(target):
            raise InvalidMessage(f"{target!r} is not a LINE chat: write U, C or R and the 32 digits of its id")
        return Target("direct" if target[0] == "U" else "group", target)

    def get_direct_target(self, user_id: str) -> Target | None:
        return Target("direct", user_id) if USER_ID.fullmatch(user_id) else None

    def is_album_item(self, attachment: Attachment) -> bool:
        return _is_displayable_image(attachment)

    def validate(self, body: Body) -> None:
        super().validate(body)
        validate_rows(body.buttons)
        if body.native and "type" in body.native and (body.text.strip() or body.attachments):
            raise InvalidMessage("a native payload with a type cannot also have a text or an attachment")
        if body.native and "type" not in body.native and not (body.text.strip() or body.attachments):
            raise InvalidMessage("a native payload without a type requires a text or an attachment")

    async def send(self, call: Call) -> list[ReceiptPart]:
        context = call.reply_context
        messages = _build_messages(call)
        quoted_id = call.reply_to if messages[0]["type"] in ("text", "textV2") else None
        if quote_token := context.get("quote_tokens", {}).get(quoted_id):
            messages[0]["quoteToken"] = quote_token
        request = {"messages": messages, "notificationDisabled": call.intent.body.silent}
        # The route depends only on stored state, so a retry uses the same route as an attempt with an unknown outcome.
        has_reply_token = "reply_token" in context and call.target.native_channel != PUSH
        if self._use_reply_tokens and has_reply_token and not call.previous_parts:
            route, response = "reply", await self._send_reply(call, context, request)
        else:
            key = str(uuid5(NAMESPACE_OID, call.key))
            route, response = PUSH, await self._api.post("message/push", {"to": call.target.id, **request}, call, key)
        sent = (response.parse(_SendResponse) or _SendResponse()).sent_messages
        message_ids: list[str | None] = [str(message.id) for message in sent]
        first, *others = [ReceiptPart(id, raw={"route": route}) for id in message_ids or [None]]
        return [replace(first, reply_to=quoted_id if quote_token else None), *others]

    async def probe(self) -> None:
        await self.check()

    async def check(self) -> str:
        bot = (await self._api.get("info")).json(_BotInfo)
        return f"{bot.display_name} ({bot.basic_id})"

    async def _send_reply(self, call: Call, context: Json, request: Json) -> Response:
        """A reply token is single-use, so a retry is safe. The engine never reroutes a unit that was possibly sent."""
        push_target = replace(call.target, native_channel=PUSH)
        if not call.is_possibly_sent and call.first_attempt_at > context["reply_until"]:
            raise PlatformError(Failure("not_found", "the reply token has expired", True, new_target=push_target))
        try:
            return await self._api.post("message/reply", {"replyToken": context["reply_token"], **request}, call)
        except PlatformError as error:
            if INVALID_REPLY_TOKEN in error.failure.detail:
                raise PlatformError(replace(error.failure, new_target=push_target)) from None
            raise


def _build_messages(call: Call) -> list[Json]:
    unit, native = call.unit, call.unit.native or {}
    if "type" in native:
        return [dict(native)]
    messages = [_build_media_message(file, call.url(file)) for file in unit.attachments]
    messages = messages or [build_text_message(unit.text, is_group=call.target.kind == "group")]
    if unit.buttons:
        messages += build_flex_messages(unit.buttons, remove_mentions(unit.text))
    messages[-1] |= native  # LINE shows only the quick replies of the last message.
    return messages


def _build_media_message(file: Attachment, url: str) -> Json:
    # LINE requires a preview image for video and a duration for audio, and has no file message. Send those as links.
    if not _is_displayable_image(file):
        return {"type": "text", "text": url}
    return {"type": "image", "originalContentUrl": url, "previewImageUrl": url}


def _is_displayable_image(file: Attachment) -> bool:
    return file.kind == "image" and file.content_type in _IMAGE_CONTENT_TYPES and (file.size or 0) <= MAX_PREVIEW_BYTES
