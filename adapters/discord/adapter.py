"""The Discord adapter. An unknown outcome is retried with the same nonce, or later reconciled against history."""

from contextlib import suppress
from typing import Unpack

from msgspec.structs import replace

from ...domain.capabilities import Capabilities, Rate
from ...domain.content import Body, Reaction
from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.options import AdapterOptions
from ...domain.receipt import ReceiptPart, Verdict
from ...domain.target import Target
from ...domain.value import Json
from ..call import Call, PlatformError, refused
from ..http_adapter import HttpAdapter
from ..support.settings import require_token
from ..transport.foreign_responses import match_json_fields
from . import reconcile, requests
from .api import RestApi
from .dialect import DiscordMarkdown
from .errors import InteractionUnavailable, MissingPermissions, UnknownMessage
from .gateway import Gateway
from .interactions import create_receipt, find_interaction
from .payloads import Application, PartialMessage, User, is_snowflake
from .receiver import DiscordReceiver
from .responder import Responder, prefers_interaction

_MESSAGE_CONTENT_FLAGS = 1 << 18 | 1 << 19
NONCE_WINDOW = 120.0
"""Seconds. Discord documents only "a few minutes"."""
_ERROR_FORMAT = match_json_fields(code=int, message=str)


class Discord(HttpAdapter):
    """One Discord bot."""

    type = "discord"
    capabilities = Capabilities(
        text_limit=2000,
        upload=True,
        caption_limit=2000,
        album_limit=10,
        reply=True,
        topic=True,
        silent=True,
        buttons=True,
        button_value_bytes=100,
        native_payloads=True,
        reactions=True,
        ephemeral=True,
        commands=True,
        edit=True,
        delete=True,
        idempotency_window=NONCE_WINDOW,
        reconcile=True,
        retry_after=True,
    )
    dialect = DiscordMarkdown()
    rates = (Rate(45, 1, burst=5),)
    rates_per_chat = (Rate(1, 1, burst=4),)
    """Discord documents no per-channel limit, so `RestApi` also obeys the rate limit headers."""
    preview_interval = 1.2

    def __init__(
        self,
        token: str,
        api_url: str = "https://discord.com/api/v10",
        *,
        message_content: bool = True,
        nonce_window: float = NONCE_WINDOW,
        **options: Unpack[AdapterOptions],
    ) -> None:
        """Configure the bot with `token`. Raises `InvalidConfig` for an invalid argument.

        If `message_content` is false, a guild message has content only if it mentions the bot. `nonce_window` is the
        number of seconds in which a nonce deduplicates a retry.
        """
        require_token(token, "the Discord token", "expected three parts separated by dots", r"[\w-]+\.[\w-]+\.[\w-]+")
        super().__init__(_ERROR_FORMAT, secrets=[token], connection=[token, api_url, message_content], **options)
        if not 0 <= nonce_window <= NONCE_WINDOW:
            raise InvalidConfig(f"nonce_window must be 0 to {NONCE_WINDOW:g} seconds, got {nonce_window!r}")
        self.capabilities = replace(self.capabilities, idempotency_window=nonce_window)
        self._message_content = message_content
        self._api = RestApi(self._http, token, api_url)
        self._responder = Responder(self._api, token)
        self.receiver = DiscordReceiver(self._api, self._responder, Gateway(self._api, token, message_content))

    def parse_target(self, target: str) -> Target:
        if not is_snowflake(target.removeprefix("@")):
            raise InvalidMessage(f"{target!r} is not a Discord chat: expected a channel id, a thread id or @USER_ID")
        return Target("direct" if target.startswith("@") else "channel", target)

    def get_direct_target(self, user_id: str) -> Target | None:
        return Target("direct", f"@{user_id}") if is_snowflake(user_id) else None

    def validate(self, body: Body) -> None:
        super().validate(body)
        requests.validate_body(body)

    async def send(self, call: Call) -> ReceiptPart:
        call.mark_not_written()
        interaction = find_interaction(call)
        if interaction is not None and prefers_interaction(call, interaction):
            with suppress(InteractionUnavailable):
                return await self._responder.send(call, interaction)
            interaction = None
        try:
            return await self._create_message(call)
        except PlatformError as error:
            if interaction is not None and error.failure.kind == "permission":
                with suppress(InteractionUnavailable):
                    return await self._responder.send(call, interaction)
            if isinstance(error, MissingPermissions) and call.unit.attachments:
                # The missing permission may be Attach Files. The fallback then still posts the text.
                raise PlatformError(replace(error.failure, kind="invalid_payload")) from None
            raise

    async def edit(self, call: Call, subject: ReceiptPart) -> None:
        await self._revise_message("PATCH", call, subject, requests.build_edit_request(call))

    async def delete(self, call: Call, subject: ReceiptPart) -> None:
        if subject.platform_id is not None:
            with suppress(UnknownMessage):
                await self._revise_message("DELETE", call, subject, None)

    async def add_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await self._api.request("PUT", await self._build_reaction_path(call, subject, reaction), call=call)

    async def remove_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        with suppress(UnknownMessage):
            await self._api.request("DELETE", await self._build_reaction_path(call, subject, reaction), call=call)

    async def reconcile(self, call: Call) -> Verdict:
        return await reconcile.reconcile_unit(self._api, self._responder, call, await self._get_channel_id(call))

    async def probe(self) -> None:
        await self._api.request("GET", "/users/@me")

    async def check(self) -> str:
        bot = await self._api.get("/users/@me", User)
        application = await self._api.get("/applications/@me", Application)
        if self._message_content and not application.flags & _MESSAGE_CONTENT_FLAGS:
            advice = "enable it in the developer portal, or set message_content = false"
            raise refused("permission", f"@{bot.username} lacks the Message Content intent: {advice}")
        return f"@{bot.username} (id {bot.id})"

    async def _create_message(self, call: Call) -> ReceiptPart:
        path = f"/channels/{await self._get_channel_id(call)}/messages"
        fields = requests.build_create_request(call, allows_reference=call.intent.body.visible_to is None)
        try:
            response = await self._api.request("POST", path, call=call, **await requests.build_body(call, fields))
        except UnknownMessage:  # The message with this nonce was created and later deleted.
            return ReceiptPart(thread=call.thread)
        return create_receipt(call, response.json(PartialMessage), None)

    async def _revise_message(self, method: str, call: Call, subject: ReceiptPart, fields: Json | None) -> None:
        path = await self._build_message_path(call, subject)
        try:
            await self._responder.revise_message(method, call, subject, fields)
        except InteractionUnavailable:
            await self._api.request(method, path, fields, call=call)

    async def _get_channel_id(self, call: Call) -> str:
        """Return the id of the destination channel. A Discord thread is a channel with its own id."""
        if (user_id := call.intent.body.visible_to) is not None:
            if (target := self.get_direct_target(user_id)) is None:
                raise refused("not_found", f"visible_to must be a Discord user id, got {user_id!r}")
            return await self._api.get_channel_id(target)
        if call.thread is not None and not is_snowflake(call.thread):
            raise refused("not_found", f"thread must be a Discord snowflake, got {call.thread!r}")
        return call.thread or await self._api.get_channel_id(call.target)

    async def _build_message_path(self, call: Call, subject: ReceiptPart) -> str:
        channel = str(
            (subject.raw or {}).get("channel") or subject.thread or await self._api.get_channel_id(call.target)
        )
        if not (is_snowflake(channel) and is_snowflake(subject.platform_id or "")):
            raise refused("not_found", "the receipt has no valid Discord channel id and message id")
        return f"/channels/{channel}/messages/{subject.platform_id}"

    async def _build_reaction_path(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> str:
        return f"{await self._build_message_path(call, subject)}/reactions/{requests.encode_emoji(reaction.emoji)}/@me"
