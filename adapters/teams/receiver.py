"""Receives one activity per webhook request, authenticated by a Bot Framework JWT."""

from collections.abc import Sequence

import msgspec
from yarl import URL

from ...domain.content import Attachment
from ...domain.inbound.incoming import Incoming
from ...domain.limits import MAX_ATTACHMENT_BYTES
from ...domain.target import Target
from ...domain.value import Json
from ..call import refused
from ..http import Http
from ..receiver import StaticAccountReceiver, WebhookRequest, WebhookResponse
from ..transport.jwt import Verifier
from . import events
from .api import Connector
from .events import CARD_ACTION

CHANNEL_ID = "msteams"
_CARD_ACTION_RESULT = {"statusCode": 200, "type": "application/vnd.microsoft.activity.message", "value": "OK"}
"""Without a result, the card shows an error."""


class _Envelope(msgspec.Struct, rename="camel"):
    service_url: str
    channel_id: str


class TeamsReceiver(StaticAccountReceiver):
    serves_webhook = True
    typing_duration_seconds = 3.0

    def __init__(self, connector: Connector, http: Http, verifier: Verifier) -> None:
        self._connector, self._http, self._verifier = connector, http, verifier
        self.account_id = connector.bot_id

    def translate(self, raw: Json) -> Sequence[Incoming]:
        """`raw` is unverified, so its `serviceUrl` is ignored."""
        return [events.translate(raw, self.account_id)]

    async def verify(self, request: WebhookRequest) -> bool:
        if (verified := await self._verifier.verify(request)) is None:
            return False
        claims, envelope = verified.claims, msgspec.json.decode(request.body, type=_Envelope)
        # On the Bot Framework's other channels, such as Web Chat, a user can choose their own id.
        is_endorsed = envelope.channel_id == CHANNEL_ID and CHANNEL_ID in verified.key.get("endorsements", ())
        return is_endorsed and claims.get("serviceurl", claims.get("serviceUrl")) == envelope.service_url

    async def parse(self, request: WebhookRequest) -> Sequence[Incoming]:
        raw = msgspec.json.decode(request.body)
        return [events.translate(raw, self.account_id, msgspec.convert(raw, _Envelope).service_url)]

    def get_ack_response(self, events: Sequence[Incoming]) -> WebhookResponse:
        if any((event.raw or {}).get("name") == CARD_ACTION for event in events):
            return WebhookResponse(200, msgspec.json.encode(_CARD_ACTION_RESULT), "application/json")
        return self.ack_response

    async def typing(self, target: Target) -> None:
        await self._connector.post(target, target.thread, {"type": "typing"})

    async def download(self, attachment: Attachment) -> bytes:
        if attachment.reference is None:
            raise refused("not_found", "this attachment did not come with a verified Teams activity")
        url, service = URL(attachment.reference["url"]), URL(attachment.reference["service"])
        if url.scheme != service.scheme:
            raise refused("permission", f"this attachment's address does not start with {service.scheme}://")
        if (url.host, url.port) != (service.host, service.port):
            return await self._http.download(url)
        return (await self._connector.client.request("GET", url, limit=MAX_ATTACHMENT_BYTES, body_format="file")).body
