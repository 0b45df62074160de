"""The Teams adapter. Teams has no idempotency key and no history API, so an unknown outcome stays unknown."""

from collections.abc import Sequence
from typing import Unpack

from msgspec.structs import replace

from ...domain.batch import Unit
from ...domain.capabilities import Capabilities, Rate
from ...domain.content import Body, Reaction
from ...domain.errors import InvalidConfig
from ...domain.options import AdapterOptions
from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ..call import Call, suppress_failures
from ..http import base_url
from ..http_adapter import HttpAdapter
from ..transport.jwt import Verifier, require_jwt
from ..transport.oauth import OAuthClient
from . import requests, targets
from .api import ERROR_FORMAT, Connector
from .cards import CardPreviewRenderer, replace_card, separate_card
from .dialect import DIALECT
from .receiver import TeamsReceiver
from .stream import TeamsStream

ISSUER = "https://api.botframework.com"


class Teams(HttpAdapter):
    """One Azure bot."""

    type = "teams"
    capabilities = Capabilities(
        text_limit=18_000,
        text_unit="utf16",
        upload=True,
        remote_url=True,
        served_media=True,
        reply=True,
        native_thread=True,
        buttons=True,
        button_value_bytes=256,
        native_payloads=True,
        reactions=True,
        ephemeral=True,
        edit=True,
        delete=True,
        native_stream=True,
        progress=True,
        retry_after=True,
    )
    dialect = DIALECT
    rates = (Rate(40, burst=10),)
    # Each rate plus its burst stays within Teams' limits: 8 in 2 s, 60 in 30 s and 1800 per hour.
    rates_per_chat = (Rate(4, 2.0, burst=4), Rate(45, 30.0, burst=15), Rate(1500, 3600.0, burst=300))
    preview_interval = 1.5

    def __init__(
        self,
        app_id: str,
        app_password: str,
        tenant: str = "botframework.com",
        api_url: str = "https://smba.trafficmanager.net/teams",
        *,
        login_url: str = "https://login.microsoftonline.com",
        keys_url: str = "https://login.botframework.com/v1/.well-known/keys",
        **options: Unpack[AdapterOptions],
    ) -> None:
        """Configure the bot's Entra credentials. Raises `InvalidConfig` for an invalid argument.

        `api_url` is used for sends by address. A reply uses the `serviceUrl` of its verified activity.
        """
        require_jwt("teams")
        if not (app_id and app_password and tenant):
            raise InvalidConfig("app_id, app_password and tenant cannot be empty")
        connection = [app_id, app_password, tenant, api_url, login_url]
        super().__init__(ERROR_FORMAT, secrets=[app_password], connection=connection, **options)
        form = {"client_id": app_id, "client_secret": app_password}
        form |= {"grant_type": "client_credentials", "scope": f"{ISSUER}/.default"}
        token_url = base_url(login_url, "login_url") / tenant / "oauth2/v2.0/token"
        client = OAuthClient(self._http, self.secrets, token_url, lambda: form)
        self._connector = Connector(client, base_url(api_url), f"28:{app_id}")
        self.preview_renderer = CardPreviewRenderer(self.capabilities, self.dialect)
        self.stream = TeamsStream(self._connector)
        verifier = Verifier(self._http, base_url(keys_url, "keys_url"), [ISSUER], app_id)
        self.receiver = TeamsReceiver(self._connector, self._http, verifier)

    def parse_target(self, target: str) -> Target:
        return targets.parse_target(target)

    def format_target(self, target: Target) -> str:
        return targets.format_conversation_id(target, target.thread)

    def validate(self, body: Body) -> None:
        # An inline image becomes a data URL, so it needs no `public_url`.
        files = tuple(replace(file, url="data:") if requests.is_inline(file) else file for file in body.attachments)
        super().validate(replace(body, attachments=files))

    def render(self, message_id: str, body: Body) -> list[Unit]:
        return separate_card(super().render(message_id, body))

    def render_edit(self, message_id: str, body: Body, visible: Sequence[ReceiptPart]) -> list[Unit]:
        return replace_card(super().render_edit(message_id, body, visible))

    async def send(self, call: Call) -> ReceiptPart:
        call.mark_not_written()
        # A thread reply needs no quote. A fallback omits the quote, which can be the cause of the rejection.
        quoted_id = None if call.thread or call.unit.fallback else call.reply_to
        if call.unit.attachment is None:
            activity = requests.build_message(call.unit, quoted_id)
        else:
            activity = await requests.build_media(call, call.unit.attachment, can_serve=bool(self.options.public_url))
        if (viewer_id := call.intent.body.visible_to) is None:
            response = await self._connector.post(call.target, call.thread, activity, call)
        else:
            response = await self._connector.post_private(call, activity, viewer_id)
        return ReceiptPart(response.id, thread=call.thread, reply_to=quoted_id)

    async def edit(self, call: Call, subject: ReceiptPart) -> None:
        await self._connector.put(call, subject, requests.build_message(call.unit, subject.reply_to))

    async def delete(self, call: Call, subject: ReceiptPart) -> None:
        await self._connector.delete(call, subject)

    async def add_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await self._connector.request_reaction("PUT", call, subject, reaction.emoji)

    async def remove_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        with suppress_failures("not_found"):
            await self._connector.request_reaction("DELETE", call, subject, reaction.emoji)

    async def check(self) -> str:
        await self._connector.client.fetch_grant()
        return f"bot {self._connector.bot_id}"
