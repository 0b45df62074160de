"""The base class of both transports, and the Events API."""

import asyncio
import hmac
import json
import re
import time
from collections.abc import Sequence
from urllib.parse import parse_qsl

from msgspec.structs import replace

from ...domain.content import Attachment
from ...domain.inbound.incoming import Incoming
from ...domain.value import Json
from ..call import PlatformError, refused
from ..receiver import Receiver, WebhookRequest, WebhookResponse, require_reference, same_secret
from . import events
from .api import WebApi
from .dialect import USER_ID
from .payloads import Identity
from .response_urls import ResponseUrls
from .targets import create_target

MAX_SKEW_SECONDS = 300
LOOKUP_TIMEOUT_SECONDS = 1.0
"""Slack requires an ack within 3 seconds."""


class SlackReceiver(Receiver):
    _identity: Identity

    def __init__(self, api: WebApi, response_urls: ResponseUrls) -> None:
        self._api, self._response_urls = api, response_urls

    async def account(self) -> str:
        self._identity = await self._api.get_identity()
        return self._identity.user_id

    def translate(self, raw: Json) -> Sequence[Incoming]:
        incoming = events.translate(raw, self._identity)
        if incoming.context and (context := self._response_urls.build_context(raw)):
            return [replace(incoming, context=incoming.context | context)]
        return [incoming]

    async def _resolve_direct_chat(self, incoming: Incoming) -> Incoming:
        """Compare the target of a slash command or an interaction with the bot's direct chat with its sender."""
        target, sender = incoming.target, incoming.sender
        is_interactive = incoming.kind == "action" or (incoming.kind == "command" and incoming.platform_id is None)
        if not (is_interactive and sender and target.kind == "direct"):
            return incoming
        try:
            async with asyncio.timeout(LOOKUP_TIMEOUT_SECONDS):
                channel = await self._api.get_direct_channel_id(sender.id)
        except PlatformError, TimeoutError:
            return incoming
        if USER_ID.fullmatch(target.id):  # An interaction outside a chat shares the session of the direct chat.
            return replace(incoming, target=create_target(channel, None))
        # Any other direct chat is between two users.
        return incoming if target.id == channel else replace(incoming, target=replace(target, kind="group"))

    async def download(self, attachment: Attachment) -> bytes:
        reference = require_reference(attachment)
        if (url := reference.get("url")) is None:
            file = await self._api.fetch_file(reference["id"])
            if (url := file.url_private_download or file.url_private) is None:
                raise refused("not_found", f"the Slack file {file.id} has no download URL")
        return await self._api.download(url)


class EventsApi(SlackReceiver):
    serves_webhook = True

    def __init__(self, api: WebApi, response_urls: ResponseUrls, signing_secret: str) -> None:
        super().__init__(api, response_urls)
        self._key = signing_secret.encode()

    async def verify(self, request: WebhookRequest) -> bool:
        timestamp = request.headers.get("x-slack-request-timestamp", "")
        if not re.fullmatch(r"[0-9]{1,12}", timestamp) or abs(time.time() - int(timestamp)) > MAX_SKEW_SECONDS:
            return False
        digest = hmac.digest(self._key, b"v0:%s:%s" % (timestamp.encode(), request.body), "sha256")
        return same_secret(request.headers.get("x-slack-signature"), f"v0={digest.hex()}")

    async def parse(self, request: WebhookRequest) -> Sequence[Incoming] | WebhookResponse:
        """Events are JSON, slash commands are forms, and interactions are JSON in a form field."""
        if request.headers.get("content-type", "").startswith("application/json"):
            raw = json.loads(request.body)
        else:
            form = dict(parse_qsl(request.body.decode()))
            raw = json.loads(form["payload"]) if "payload" in form else form
        match raw:
            case {"type": "url_verification", "challenge": str(challenge)}:
                return WebhookResponse(body=challenge.encode())
            case {"ssl_check": _} | {"type": "app_rate_limited"}:
                return self.ack_response
        return [await self._resolve_direct_chat(incoming) for incoming in self.translate(raw)]
