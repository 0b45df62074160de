"""The Slack adapter. Every message has a marker in its metadata, which reconciliation finds in history."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Unpack

from msgspec import Struct
from msgspec.structs import replace

from ...domain.batch import Unit
from ...domain.capabilities import Capabilities, Rate
from ...domain.content import Body, Reaction
from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.options import AdapterOptions
from ...domain.receipt import ReceiptPart, Verdict
from ...domain.target import Target
from ...domain.value import Json
from ..base import Posted
from ..call import Call, PlatformError, refused
from ..http_adapter import HttpAdapter
from ..support.previews import PreviewRenderer
from ..support.settings import require_token
from ..transport.foreign_responses import match_any, match_json_fields
from . import files, requests
from .api import WebApi, has_error_code, suppress_errors
from .dialect import MRKDWN, TEXT_LIMIT_BYTES, USER_ID
from .markdown_block import MarkdownPreviewRenderer, add_markdown_block, has_markdown_block
from .payloads import Identity, PostResponse
from .reactions import change_reaction
from .receiver import EventsApi
from .reconcile import HistorySearch
from .response_urls import ResponseUrls, is_error_code
from .socket_mode import SocketMode
from .stream import SlackStream
from .targets import create_target

REQUIRED_SCOPES = ("chat:write", "channels:history", "groups:history", "im:history", "mpim:history")
"""Required to send and to reconcile."""
OPTIONAL_SCOPES = {
    "files:write": "sending files",
    "files:read": "reading files",
    "im:write": "addressing a user",
    "reactions:write": "reactions",
}
BACKFILL_SCOPES = ("channels:read", "groups:read", "im:read", "mpim:read")

_ADDRESS = re.compile(r"([CDGUW][A-Z0-9]{1,30})(?:/(\d{1,12}\.\d{6}))?", re.ASCII)
_TIER_2, _TIER_3, _TIER_4 = ((Rate(count, 60, burst=count // 5),) for count in (20, 50, 100))
_ERROR_FORMAT = match_any(match_json_fields(ok=bool), is_error_code)


class _EphemeralResponse(Struct):
    message_ts: str | None = None


class Slack(HttpAdapter):
    """One Slack app in one workspace."""

    type = "slack"
    capabilities = Capabilities(
        text_limit=TEXT_LIMIT_BYTES,
        text_unit="utf8",
        upload=True,
        album_limit=10,
        reply=True,
        native_thread=True,
        buttons=True,
        button_value_bytes=2000,
        native_payloads=True,
        reactions=True,
        ephemeral=True,
        edit=True,
        delete=True,
        native_stream=True,
        progress=True,
        reconcile=True,
        retry_after=True,
        origin="native",
    )
    dialect = MRKDWN
    rates = (Rate(300, 60, burst=20),)
    rates_per_chat = (Rate(1, 1, burst=3),)
    rates_per_method = frozendict(
        {
            "upload": _TIER_4,
            "edit": _TIER_3,
            "delete": _TIER_3,
            "add_reaction": _TIER_3,
            "remove_reaction": _TIER_2,
            "reconcile": _TIER_3,
            "stream.begin": _TIER_2,
            "stream.update": _TIER_4,
            "stream.finalize": _TIER_2,
        }
    )
    preview_interval = 1.5  # Slack guarantees an app only 50 edits per minute.

    def __init__(
        self,
        token: str,
        api_url: str = "https://slack.com/api",
        *,
        app_token: str | None = None,
        signing_secret: str | None = None,
        **options: Unpack[AdapterOptions],
    ) -> None:
        """Configure the bot with `token`. Raises `InvalidConfig` for an invalid argument.

        `app_token` enables Socket Mode, and `signing_secret` the Events API.
        """
        _validate_credentials(token, app_token, signing_secret)
        options.setdefault("live", "native")
        secrets = [token, app_token, signing_secret]
        super().__init__(_ERROR_FORMAT, secrets=secrets, connection=[token, app_token, api_url], **options)
        self._api = WebApi(self._http, token, api_url)
        self._preserves_metadata = True
        self._history_search = HistorySearch(self._api)
        self._response_urls = ResponseUrls(self._api, token)
        self.stream = SlackStream(self._api)
        if app_token is not None:
            self.receiver = SocketMode(self._api, self._response_urls, WebApi(self._http, app_token, api_url))
        elif signing_secret is not None:
            self.receiver = EventsApi(self._api, self._response_urls, signing_secret)

    def parse_target(self, target: str) -> Target:
        if (match := _ADDRESS.fullmatch(target)) is None:
            raise InvalidMessage(f"{target!r} is not a Slack chat: expected C0123, U0123 or C0123/1700000000.000100")
        return create_target(match[1], match[2])

    def validate(self, body: Body) -> None:
        super().validate(body)
        requests.validate_body(body)

    def get_direct_target(self, user_id: str) -> Target | None:
        return Target("direct", user_id) if USER_ID.fullmatch(user_id) else None

    def render(self, message_id: str, body: Body) -> list[Unit]:
        if not body.attachments:
            return add_markdown_block(super().render(message_id, body), body)
        # A file message cannot have buttons, so they go with the text message.
        text = self.render(message_id, replace(body, attachments=()))
        return text + super().render(message_id, Body(attachments=body.attachments))

    def render_edit(self, message_id: str, body: Body, visible: Sequence[ReceiptPart]) -> list[Unit]:
        return add_markdown_block(super().render_edit(message_id, body, visible), body)

    def render_fallback(self, unit: Unit) -> list[Unit]:
        return [replace(unit, native=None)] if has_markdown_block(unit) else super().render_fallback(unit)

    def label_repeat(self, unit: Unit) -> list[Unit]:
        # A markdown block would hide the label, which is added to `text`.
        return super().label_repeat(replace(unit, native=None) if has_markdown_block(unit) else unit)

    @cached_property
    def preview_renderer(self) -> PreviewRenderer:
        return MarkdownPreviewRenderer(self.capabilities, self.dialect)

    def needs_preparation(self, unit: Unit) -> bool:
        return unit.attachment is not None

    async def prepare(self, call: Call) -> Json:
        return await files.upload_files(self._api, call)

    async def send(self, call: Call) -> Posted:
        channel = await self._api.get_channel_id(call)
        if call.unit.prepared:
            return await files.share_files(self._api, call, channel)
        try:
            return await (self._post_ephemeral if requests.is_ephemeral(call) else self._post_message)(call, channel)
        except PlatformError as error:
            # A user can run a slash command in any chat, also in one that the bot is not a member of.
            is_foreign_chat = has_error_code(error, "not_in_channel", "channel_not_found")
            if not is_foreign_chat or (response_url := self._response_urls.find_url(call)) is None:
                raise
        return await self._response_urls.post_message(call, response_url)

    async def _post_message(self, call: Call, channel: str) -> ReceiptPart:
        thread_fields = requests.build_thread_fields(call)
        request = requests.build_content(call.unit) | requests.build_metadata(call) | thread_fields
        posted = await self._api.post_json("chat.postMessage", request | {"channel": channel}, PostResponse, call)
        if posted.message is None:
            return ReceiptPart(posted.ts, thread=thread_fields.get("thread_ts"))
        self._preserves_metadata = posted.message.marker is not None
        return ReceiptPart(posted.ts, thread=posted.message.thread_ts)

    async def _post_ephemeral(self, call: Call, channel: str) -> ReceiptPart:
        thread_fields = requests.build_ephemeral_thread_fields(call)
        request = requests.build_content(call.unit) | thread_fields
        request |= {"channel": channel, "user": call.intent.body.visible_to}
        posted = await self._api.post_json("chat.postEphemeral", request, _EphemeralResponse, call)
        return ReceiptPart(posted.message_ts, thread=thread_fields.get("thread_ts"))

    async def edit(self, call: Call, subject: ReceiptPart) -> None:
        await self._api.post_for_message("chat.update", call, subject, requests.build_update(call.unit))

    async def delete(self, call: Call, subject: ReceiptPart) -> None:
        with suppress_errors("message_not_found", "file_not_found", "file_deleted"):
            if subject.kind == "media":
                await self._api.post_json("files.delete", {"file": subject.platform_id}, object, call)
            else:
                await self._api.post_for_message("chat.delete", call, subject, {})

    async def add_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        with suppress_errors("already_reacted"):
            await change_reaction(self._api, "reactions.add", call, subject, reaction.emoji)

    async def remove_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        with suppress_errors("no_reaction", "message_not_found"):
            await change_reaction(self._api, "reactions.remove", call, subject, reaction.emoji)

    async def reconcile(self, call: Call) -> Verdict:
        if requests.is_ephemeral(call):
            return Verdict("unresolved", detail="an ephemeral message is not in Slack's history", is_final=True)
        if parts := await self._history_search.find_message(call):
            return Verdict("sent", parts)
        if not self._preserves_metadata:
            return Verdict("unresolved", detail="Slack discards this app's metadata, so history has no markers")
        return Verdict("not_sent")

    async def probe(self) -> None:
        await self._api.post_form("auth.test")

    async def check(self) -> str:
        response = await self._api.post_form("auth.test")
        bot, granted = response.json(Identity), response.headers.get("X-OAuth-Scopes", "").replace(",", " ").split()
        if missing := [scope for scope in REQUIRED_SCOPES if scope not in granted]:
            raise refused("permission", f"the token of @{bot.user} lacks the scopes {', '.join(missing)}")
        optional = OPTIONAL_SCOPES
        if isinstance(self.receiver, SocketMode):
            await self.receiver.fetch_socket_url()
            optional = optional | dict.fromkeys(BACKFILL_SCOPES, "backfill")
        notes = [f"; lacks {scope}, for {purpose}" for scope, purpose in optional.items() if scope not in granted]
        return f"@{bot.user} (id {bot.user_id}) in {bot.team}{''.join(notes)}"


def _validate_credentials(token: object, app_token: object, signing_secret: object) -> None:
    require_token(token, "the Slack token", "expected the prefix xoxb-", r"xox[!-~]+")
    if app_token is not None:
        require_token(app_token, "app_token", "expected the prefix xapp-", r"xapp-[!-~]+")
    if signing_secret is not None and not (isinstance(signing_secret, str) and signing_secret.strip()):
        raise InvalidConfig("signing_secret is empty: it is required to authenticate events")
    if app_token and signing_secret:
        raise InvalidConfig("set either app_token (Socket Mode) or signing_secret (Events API), not both")
