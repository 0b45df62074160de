"""The Telegram adapter. The Bot API has no idempotency key and no history, so it reconciles by probing ids."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Unpack

from msgspec import Struct, convert
from msgspec.structs import replace

from ...domain.batch import Unit
from ...domain.capabilities import Rate
from ...domain.content import Attachment, Body, Reaction
from ...domain.live.events import PreviewStarted
from ...domain.options import AdapterOptions
from ...domain.receipt import Receipt, ReceiptPart, Verdict
from ...domain.target import Target
from ...domain.value import Json
from ..base import Posted
from ..call import Call, PlatformError
from ..http_adapter import HttpAdapter
from ..markdown import TELEGRAM_HTML
from ..support.id_search import IdSearcher
from ..support.settings import require_token
from ..transport.foreign_responses import match_json_fields
from . import limits, media, requests, targets
from .bot_api import BotApi
from .business import BusinessAccounts, check_account_ids
from .drafts import DraftStream
from .ephemeral import ServerSupport
from .files import FileReader
from .id_probe import TelegramIdProbe, check_probe, has_migrated_before, is_in_chat_sequence, resolve_chat_id
from .receipts import SentMessage, build_receipt
from .receiver import TelegramReceiver, check_webhook
from .rich_messages import RichPreviewRenderer, add_rich_message, is_rich, remove_rich_message

_TOKEN_PATTERN = r"\d{1,19}:[\w-]+"
_ERROR_FORMAT = match_json_fields(error_code=int)


class _Bot(Struct):
    id: int
    username: str


class Telegram(HttpAdapter):
    """One Telegram bot."""

    type = "telegram"
    capabilities = limits.CAPABILITIES
    dialect = TELEGRAM_HTML
    rates = limits.ACCOUNT_RATES

    def __init__(
        self,
        token: str,
        api_url: str = "https://api.telegram.org",
        *,
        webhook_url: str | None = None,
        webhook_secret: str | None = None,
        reconcile: bool = True,
        rich_messages: bool = True,
        files_directory: str | None = None,
        business_accounts: Collection[str | int] | None = None,
        **options: Unpack[AdapterOptions],
    ) -> None:
        """Poll with the bot `token`, or serve a webhook if `webhook_secret` is set. Raise `InvalidConfig`.

        With a `webhook_url` too, the adapter registers the webhook. With `reconcile` false, it never probes a chat for
        an interrupted send. With `rich_messages` false, it sends tables and headings as ordinary text.
        `files_directory` is where this machine has a self-hosted server's files. `business_accounts` are the user ids
        of the business accounts to answer for, by default those that `allow_users` allows.
        """
        check_webhook(webhook_url, webhook_secret)
        check_account_ids(business_accounts)
        require_token(token, "the Telegram token", "@BotFather issues one, shaped like 123456:ABC-def", _TOKEN_PATTERN)
        super().__init__(_ERROR_FORMAT, secrets=[token, webhook_secret], connection=[token, api_url], **options)
        self._api = BotApi(self._http, token, api_url)
        self._id_searcher = IdSearcher()
        if not reconcile:
            self.capabilities = replace(self.capabilities, reconcile=False, probes_ids=False)
        self._uses_rich_messages, self._ephemeral_support = rich_messages, ServerSupport(self._api)
        if rich_messages:
            self.preview_renderer = RichPreviewRenderer(self.capabilities, self.dialect)
        self._files = FileReader(self._api, token, files_directory)
        self.stream = DraftStream(self._api)
        business = BusinessAccounts(
            self._api, self.options.allow_users if business_accounts is None else business_accounts
        )
        self.receiver = TelegramReceiver(
            self._api, self._files, self.options.timeout, webhook_url, webhook_secret, business
        )

    def parse_target(self, target: str) -> Target:
        return targets.parse_target(target)

    def get_direct_target(self, user_id: str) -> Target | None:
        return Target("direct", user_id) if targets.is_user_id(user_id) else None

    def supports_reactions(self, target: Target) -> bool:
        return not targets.is_business_chat(target.id)

    def get_chat_rates(self, target: Target) -> Sequence[Rate]:
        return limits.GROUP_RATES if targets.is_shared(target) else limits.PRIVATE_RATES

    def validate(self, body: Body) -> None:
        super().validate(body)
        limits.validate(body)

    def is_album_item(self, attachment: Attachment) -> bool:
        return media.select_media_type(attachment) in ("photo", "video")

    def render(self, message_id: str, body: Body) -> list[Unit]:
        units = super().render(message_id, body)
        return add_rich_message(units, body) if self._uses_rich_messages else units

    def render_edit(self, message_id: str, body: Body, visible: Sequence[ReceiptPart]) -> list[Unit]:
        units = super().render_edit(message_id, body, visible)
        return add_rich_message(units, body) if self._uses_rich_messages else units

    def label_repeat(self, unit: Unit) -> list[Unit]:
        return super().label_repeat(remove_rich_message(unit))

    def render_fallback(self, unit: Unit) -> list[Unit]:
        if is_rich(unit):
            return []  # `split_rejected` follows, so that the ordinary rendering keeps its own fallback.
        # A first unit may have been rejected only for its quote, which a fallback omits.
        may_quote = unit.index == 0 and unit.action == "send"
        return super().render_fallback(unit) or ([unit] if may_quote else [])

    def split_rejected(self, unit: Unit) -> list[Unit]:
        return [remove_rich_message(unit)] if is_rich(unit) else super().split_rejected(unit)

    async def send(self, call: Call) -> Posted:
        call.mark_not_written()  # A cancellation while an attachment is being read also posts nothing.
        method, request = self._build_request(call)
        if "ephemeral_message_parameters" in request:
            await self._ephemeral_support.require(call)
        uploads = await media.read_uploads(call) if call.unit.attachment else None
        if call.unit.album:
            album = await self._api.invoke(method, request, list[SentMessage], call=call, uploads=uploads)
            return [build_receipt(call, item) for item in album]
        try:
            return build_receipt(call, await self._api.invoke(method, request, SentMessage, call=call, uploads=uploads))
        except PlatformError as error:
            if method == "sendRichMessage" and error.failure.http_status == 404:
                self._uses_rich_messages = False
            raise

    async def edit(self, call: Call, subject: ReceiptPart) -> None:
        is_media = subject.kind in ("media", "voice")
        method, field = ("editMessageCaption", "caption") if is_media else ("editMessageText", "text")
        # The server ignores `text` if it knows `rich_message`, so one request suits every version.
        request = requests.build_content_fields(call.unit, field) | requests.build_location_fields(call, subject)
        await self._change_message(method, request, call, success_phrase="message is not modified")

    async def delete(self, call: Call, subject: ReceiptPart) -> None:
        method, request = "deleteMessage", requests.build_location_fields(call, subject)
        if connection_id := request.get("business_connection_id"):
            method = "deleteBusinessMessages"
            request = {"business_connection_id": connection_id, "message_ids": [request.get("message_id")]}
        await self._change_message(method, request, call, success_phrase="message to delete not found")

    async def add_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        """Replace the bot's reaction, because it has at most one."""
        request = requests.build_reaction_fields(call, subject, reaction.emoji)
        await self._change_message("setMessageReaction", request, call)

    async def remove_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        """Remove the bot's reaction, whichever it is. The engine then restores any other that it had added."""
        request = requests.build_reaction_fields(call, subject, None)
        await self._change_message("setMessageReaction", request, call, success_phrase="message to react not found")

    async def reconcile(self, call: Call) -> Verdict:
        if call.check and isinstance(call.check.first_call, PreviewStarted) and call.check.first_call.native:
            return Verdict("not_sent")  # A draft is not a message, and expires by itself.
        method, request = self._build_request(call)
        if not is_in_chat_sequence(request):
            return Verdict("unresolved", detail="an ephemeral or business message cannot be probed", is_final=True)
        if await has_migrated_before(call):
            return Verdict("not_sent")
        chat_id = await resolve_chat_id(self._api, call)
        probe = TelegramIdProbe(self._api, call, chat_id, method, request, partial(self._build_found_receipt, call))
        return await self._id_searcher.reconcile(call, probe, probe.message_count)

    async def probe(self) -> None:
        await self.check()

    async def check(self) -> str:
        bot = await self._api.invoke("getMe", {}, _Bot)
        return f"@{bot.username} (id {bot.id})"

    async def check_reconciliation(self, latest: Receipt | None) -> str | None:
        if not self.capabilities.reconcile:
            return None
        if latest is None or not (latest.primary_id or "").isdecimal():
            return "the id probe is untested, because the ledger shows no sent message"
        return await check_probe(
            self._api, (latest.primary.raw or {}).get("chat", latest.target.id), int(latest.primary_id or 0)
        )

    def _build_request(self, call: Call) -> tuple[str, Json]:
        """Return the method and the fields that send `call.unit`, without its uploads."""
        unit = call.unit
        request = requests.build_content_fields(unit, "caption" if unit.attachment else "text")
        request |= requests.build_destination_fields(call)
        if unit.attachment is not None:
            return media.build_request(unit, request)
        if unit.poll is not None:
            return "sendPoll", request | requests.build_poll_fields(unit.poll)
        if is_rich(unit):
            return "sendRichMessage", {name: request[name] for name in request if name not in ("text", "parse_mode")}
        return "sendMessage", request

    def _build_found_receipt(self, call: Call, message: Json) -> ReceiptPart:
        return build_receipt(call, convert(message, SentMessage))

    async def _change_message(self, method: str, request: Json, call: Call, *, success_phrase: str = "") -> None:
        if "ephemeral_message_id" in request:
            method = method.replace("Message", "EphemeralMessage")
        try:
            await self._api.invoke(method, request, object, call=call)
        except PlatformError as error:
            if not success_phrase or success_phrase not in error.failure.detail.lower():
                # Never reroute: in a migrated group, the same id identifies a different message.
                raise PlatformError(replace(error.failure, new_target=None)) from None
