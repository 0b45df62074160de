"""The Google Chat adapter. A client-assigned message id makes retries idempotent and reconciliation exact."""

import re
import time
from typing import Any, Unpack

from msgspec.structs import replace
from yarl import URL

from ...domain.capabilities import Capabilities, Rate
from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.limits import MAX_ATTACHMENT_BYTES
from ...domain.options import AdapterOptions
from ...domain.receipt import ReceiptPart, Verdict
from ...domain.target import Target
from ..call import Call, PlatformError, suppress_failures
from ..http import base_url
from ..http_adapter import HttpAdapter
from ..transport.foreign_responses import match_any, match_json_fields
from ..transport.jwt import create_signer, require_jwt
from ..transport.oauth import OAUTH_ERROR_FORMAT, OAuthClient
from . import requests
from .dialect import DIALECT
from .models import Message
from .receiver import ChatReceiver, RequestVerifier

SCOPE = "https://www.googleapis.com/auth/chat.bot"
_ERROR_FORMAT = match_any(match_json_fields(error=dict), OAUTH_ERROR_FORMAT)
_ADDRESS = re.compile(r"(spaces/[\w-]{1,128})(?:/threads/([\w-]{1,128}))?", re.ASCII)


class GoogleChat(HttpAdapter):
    """One Chat app."""

    type = "google-chat"
    capabilities = Capabilities(
        text_limit=28_000,  # The limit is 32,000 bytes per message, including buttons.
        text_unit="utf8",
        upload=True,
        remote_url=True,
        served_media=True,
        album_limit=10,
        topic=True,
        buttons=True,
        native_payloads=True,
        ephemeral=True,
        edit=True,
        delete=True,
        idempotency_window=float("inf"),
        reconcile=True,
    )
    dialect = DIALECT
    rates = (Rate(2950, 60.0, burst=50),)
    rates_per_chat = (Rate(55, 60.0, burst=5),)
    preview_interval = 3.0
    """All apps in a space share a limit of 60 writes per minute."""

    def __init__(
        self,
        client_email: str,
        private_key: str,
        api_url: str = "https://chat.googleapis.com",
        *,
        audience: str | int | None = None,
        add_on_project: str | int | None = None,
        pubsub_email: str | None = None,
        bot_user: str | None = None,
        token_url: str = "https://oauth2.googleapis.com/token",
        keys_url: str | None = None,
        **options: Unpack[AdapterOptions],
    ) -> None:
        """Configure the service account. Raises `InvalidConfig` for an invalid argument.

        Receiving requires `audience`: the endpoint URL or the project number, as configured for the app.
        `pubsub_email` is the service account of a Pub/Sub push subscription whose requests are accepted too.
        """
        require_jwt("google-chat")
        if not audience and (audience is not None or add_on_project or pubsub_email or keys_url):
            raise InvalidConfig("receiving requires a non-empty audience, to reject tokens for other apps")
        # A key copied from its JSON file still has escaped newlines.
        pem = private_key.replace("\\n", "\n")
        super().__init__(_ERROR_FORMAT, secrets=[pem], connection=[client_email, pem, api_url, token_url], **options)
        self._sign = create_signer(pem)
        self._email, self._token_url, self._api_url = client_email, token_url, base_url(api_url) / "v1"
        endpoint = base_url(token_url, "token_url")
        self._client = OAuthClient(self._http, self.secrets, endpoint, self._build_token_request)
        # An add-on's button action is the endpoint URL.
        self._function = str(audience) if add_on_project else requests.BUTTON_FIELD
        if audience:
            project = str(add_on_project) if add_on_project else None
            verifier = RequestVerifier(self._http, str(audience), project, pubsub_email, keys_url)
            self.receiver = ChatReceiver(client_email, bot_user, verifier, self._download)

    def parse_target(self, target: str) -> Target:
        if (match := _ADDRESS.fullmatch(target)) is None:
            raise InvalidMessage(f"{target!r} is not a Chat space: expected spaces/AAA or spaces/AAA/threads/BBB")
        return Target("thread" if match[2] else "group", match[1], thread=match[2])

    def format_target(self, target: Target) -> str:
        return target.id if target.thread is None else f"{target.id}/threads/{target.thread}"

    async def send(self, call: Call) -> ReceiptPart:
        call.mark_not_written()
        message = requests.build_message(call, self._function)
        params = {"messageId": _get_client_id(call), "requestId": call.key}
        if (viewer_id := call.intent.body.visible_to) is not None:
            message["privateMessageViewer"] = {"name": viewer_id}
        if call.thread is not None:
            message["thread"] = {"name": f"{call.target.id}/threads/{call.thread}"}
            params["messageReplyOption"] = "REPLY_MESSAGE_FALLBACK_TO_NEW_THREAD"
        try:
            url = self._get_messages_url(call)
            response = await self._client.request("POST", url, call=call, json=message, params=params)
            return _create_receipt(response.json(Message))
        except PlatformError as error:
            if error.failure.kind != "conflict":
                raise
            conflict = error
        try:
            # If the id is in use but not found, the message was created and later deleted.
            return await self._find_message(call) or ReceiptPart()
        except PlatformError:
            raise conflict from None

    async def edit(self, call: Call, subject: ReceiptPart) -> None:
        url, message = self._api_url / (subject.platform_id or ""), requests.build_message(call, self._function)
        await self._change_message(
            "PATCH", url, call, json=message, params={"updateMask": "text,cards,cardsV2,accessoryWidgets"}
        )

    async def delete(self, call: Call, subject: ReceiptPart) -> None:
        with suppress_failures("not_found"):
            await self._change_message("DELETE", self._api_url / (subject.platform_id or ""), call)

    async def reconcile(self, call: Call) -> Verdict:
        part = await self._find_message(call)
        return Verdict("not_sent") if part is None else Verdict("sent", (part,))

    async def probe(self) -> None:
        await self._client.request("GET", self._api_url / "spaces", params={"pageSize": 1})

    async def check(self) -> str:
        await self.probe()
        return self._email

    def _build_token_request(self) -> dict[str, str]:
        now = int(time.time())
        claims = {"iss": self._email, "scope": SCOPE, "aud": self._token_url, "iat": now, "exp": now + 3600}
        self.secrets.add(assertion := self._sign(claims))
        return {"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer", "assertion": assertion}

    def _get_messages_url(self, call: Call) -> URL:
        return self._api_url / call.target.id / "messages"

    async def _find_message(self, call: Call) -> ReceiptPart | None:
        message = await self._fetch_message(self._get_messages_url(call) / _get_client_id(call), call.target)
        return None if message is None else _create_receipt(message)

    async def _fetch_message(self, url: URL, target: Target) -> Message | None:
        """Return the message at `url`, which has a `delete_time` if it was deleted, or None if it does not exist."""
        try:
            return (await self._client.request("GET", url)).json(Message)
        except PlatformError as error:
            if error.failure.kind == "not_found":
                return None
            if error.failure.kind != "permission":
                raise
        # A missing message can be a 403. That is the only cause if the app can still read the space.
        await self._client.request("GET", self._api_url / target.id)
        return None

    async def _change_message(self, method: str, url: URL, call: Call, **options: Any) -> None:
        """Raise `PlatformError` of kind `not_found` also if Chat reports a missing message with 403."""
        try:
            await self._client.request(method, url, call=call, **options)
        except PlatformError as error:
            if error.failure.kind != "permission":
                raise
            message = await self._fetch_message(url, call.target)
            if message is not None and message.delete_time is None:
                raise
            raise PlatformError(replace(error.failure, kind="not_found")) from None

    async def _download(self, resource: str) -> bytes:
        url, params = self._api_url / f"media/{resource}", {"alt": "media"}
        response = await self._client.request("GET", url, params=params, limit=MAX_ATTACHMENT_BYTES, body_format="file")
        return response.body


def _get_client_id(call: Call) -> str:
    return f"client-{call.key}"


def _create_receipt(message: Message) -> ReceiptPart:
    return ReceiptPart(message.name, thread=message.thread.id)
