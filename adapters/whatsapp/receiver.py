"""Receives user messages and delivery statuses through the Cloud API's webhook."""

import hmac
from collections.abc import Sequence

from ...domain.content import Attachment
from ...domain.inbound.incoming import Incoming
from ...domain.value import Json
from ..receiver import StaticAccountReceiver, WebhookRequest, WebhookResponse, same_secret
from . import events
from .api import GraphApi


class WhatsAppReceiver(StaticAccountReceiver):
    serves_webhook = True

    def __init__(self, api: GraphApi, phone_number_id: str, app_secret: str, verify_token: str) -> None:
        self._api = api
        self.account_id = phone_number_id
        self._key = app_secret.encode()
        self._verify_token = verify_token

    async def verify(self, request: WebhookRequest) -> bool:
        if request.method == "GET":
            is_subscribe = request.query.get("hub.mode") == "subscribe"
            return is_subscribe and same_secret(request.query.get("hub.verify_token"), self._verify_token)
        expected = "sha256=" + hmac.new(self._key, request.body, "sha256").hexdigest()
        return same_secret(request.headers.get("x-hub-signature-256"), expected)

    async def parse(self, request: WebhookRequest) -> Sequence[Incoming] | WebhookResponse:
        if request.method == "GET":
            return WebhookResponse(body=request.query.get("hub.challenge", "").encode())
        return await super().parse(request)

    def translate(self, raw: Json) -> Sequence[Incoming]:
        return events.translate(raw, self.account_id)

    async def download(self, attachment: Attachment) -> bytes:
        return await self._api.download((attachment.reference or {}).get("id", ""))
