"""The Telegram receiver: long polling from the engine's cursor, or a webhook."""

import re
from collections.abc import Sequence

from ...domain.content import Attachment, Command
from ...domain.errors import InvalidConfig
from ...domain.inbound.incoming import Incoming
from ...domain.target import Target
from ...domain.value import Json
from ..call import refused
from ..http import base_url
from ..receiver import Inbox, Receiver, WebhookRequest, require_reference, same_secret
from . import targets, updates
from .bot_api import BotApi, parse_json
from .business import BusinessAccounts
from .commands import merge_commands
from .files import FileReader
from .payloads import UserOrChat

POLL_SECONDS = 25
MAX_OFFSET_AGE_SECONDS = 3600.0
"""After a week without updates, ids restart at random, and an old offset would confirm unreceived updates.

A poll without an offset confirms nothing, so this can be far shorter than a week.
"""

_TOAST_LIMIT = 200
_SECRET = re.compile(r"[\w-]{1,256}", re.ASCII)


class TelegramReceiver(Receiver):
    typing_duration_seconds = 5.0
    kinds: Sequence[str] = updates.KINDS
    """The update types to request."""

    def __init__(
        self,
        api: BotApi,
        files: FileReader,
        timeout: float,
        webhook_url: str | None,
        webhook_secret: str | None,
        business: BusinessAccounts | None = None,
    ) -> None:
        """Without `business`, the updates of every business account are passed on."""
        self._files, self._business = files, business
        self._api, self._timeout, self._url, self._secret = api, timeout, webhook_url, webhook_secret
        self._bot = UserOrChat(api.bot_id)
        self.serves_webhook = webhook_secret is not None
        self.listens = not self.serves_webhook
        self._has_polled = False

    async def account(self) -> str:
        # The token contains the id, but mentions and commands use the username.
        self._bot = await self._api.invoke("getMe", {}, UserOrChat)
        return str(self._api.bot_id)

    def translate(self, raw: Json) -> Sequence[Incoming]:
        incoming = updates.translate(raw, self._bot)
        return [self._business.apply_filter(incoming) if self._business else incoming]

    def find_target(self, raw: Json) -> Target | None:
        return updates.find_target(raw)

    async def listen(self, inbox: Inbox) -> None:
        while True:
            # The first poll does not wait, so that a new worker's health is known at once. After a later error it would
            # also succeed beside another poller, and hide that conflict.
            poll_seconds = POLL_SECONDS if self._has_polled else 0
            # If omitted, `allowed_updates` would keep the value that the token's previous client set.
            request: Json = {"timeout": poll_seconds, "allowed_updates": self.kinds}
            if (cursor := inbox.cursor(max_age=MAX_OFFSET_AGE_SECONDS)) is not None:
                request["offset"] = int(cursor)
            batch = await self._api.get_updates(request, poll_seconds + self._timeout)
            self._has_polled = True
            await self._load_business_owners(batch)
            events = [event for raw in batch for event in self.translate_or_reject(raw)]
            await inbox.deliver(events)
            if events and not any(event.cursor for event in events):  # Polling again immediately would be a busy loop.
                raise refused("unknown", "getUpdates returned an update that has no update_id to confirm it by")

    async def verify(self, request: WebhookRequest) -> bool:
        secret = request.headers.get("x-telegram-bot-api-secret-token")
        return self._secret is not None and same_secret(secret, self._secret)

    async def parse(self, request: WebhookRequest) -> Sequence[Incoming]:
        await self._load_business_owners([raw := parse_json(request.body)])
        return self.translate(raw)

    async def register(self) -> None:
        if self._url is not None:
            request = {"url": self._url, "secret_token": self._secret, "allowed_updates": self.kinds}
            await self._api.invoke("setWebhook", request, bool)

    async def register_commands(self, commands: Sequence[Command]) -> None:
        await merge_commands(self._api, commands)

    async def acknowledge(self, event: Incoming) -> None:
        await self._answer_click(event, {})

    async def show_toast(self, event: Incoming, text: str) -> None:
        await self._answer_click(event, {"text": text if len(text) <= _TOAST_LIMIT else f"{text[: _TOAST_LIMIT - 1]}…"})

    async def typing(self, target: Target) -> None:
        if not targets.is_direct_topic(target.thread):  # `sendChatAction` cannot address such a topic.
            fields = targets.build_chat_fields(target.id) | targets.build_thread_fields(target, target.thread)
            await self._api.invoke("sendChatAction", fields | {"action": "typing"}, bool)

    async def download(self, attachment: Attachment) -> bytes:
        return await self._files.read(require_reference(attachment))

    async def _load_business_owners(self, batch: Sequence[Json]) -> None:
        if self._business is not None:
            for raw in batch:
                await self._business.load_owner(updates.find_target(raw))

    async def _answer_click(self, event: Incoming, fields: Json) -> None:
        if query := (event.raw or {}).get("callback_query"):
            await self._api.invoke("answerCallbackQuery", {"callback_query_id": query["id"], **fields}, bool)


def check_webhook(url: str | None, secret: str | None) -> None:
    if url is not None:
        base_url(url, "webhook_url")
        if secret is None:
            raise InvalidConfig("webhook_url needs a webhook_secret: without one, anyone could forge an update")
    if secret is not None and not (isinstance(secret, str) and _SECRET.fullmatch(secret)):
        raise InvalidConfig("webhook_secret takes 1 to 256 letters, digits, hyphens and underscores")
