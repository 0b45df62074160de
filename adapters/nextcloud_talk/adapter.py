"""The Nextcloud Talk adapter. Only a user account can read history, so only its sends can be reconciled."""

import json
import re
from contextlib import suppress
from secrets import token_hex
from typing import Unpack

from msgspec.structs import replace

from ...domain.batch import Unit
from ...domain.capabilities import Capabilities
from ...domain.content import Reaction
from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.options import AdapterOptions
from ...domain.receipt import ReceiptPart, Verdict
from ...domain.target import Target
from ...domain.value import Json
from ..base import Adapter
from ..call import Call, PlatformError, refused, suppress_failures
from ..http import Response, base_url
from .api import TALK_PATH, ChatMessage, OcsApi, derive_reference_id, parse_ocs_data
from .dialect import TalkMarkdown
from .events import ROOM_TOKEN
from .receiver import TalkReceiver, compute_signature

_ADDRESS = re.compile(rf"({ROOM_TOKEN.pattern})(?:/([1-9][0-9]{{0,17}}))?")
_BOT_CAPABILITIES = Capabilities(
    text_limit=32_000, reply=True, topic=True, silent=True, reactions=True, receipt_ids=False
)
_USER_CAPABILITIES = replace(_BOT_CAPABILITIES, upload=True, edit=True, delete=True, reconcile=True, receipt_ids=True)
_SHARE_TYPE_ROOM = 10


class NextcloudTalk(Adapter):
    """One bot or user account on a Nextcloud Talk server."""

    type = "nextcloud-talk"
    capabilities = _BOT_CAPABILITIES
    dialect = TalkMarkdown()
    preview_interval = 3.0  # Each edit adds a system message to the conversation's history.
    min_auth_retry_seconds = 900.0  # The server throttles an address after repeated failed logins.

    def __init__(
        self,
        api_url: str,
        bot_secret: str | None = None,
        *,
        user: str | None = None,
        app_password: str | None = None,
        **options: Unpack[AdapterOptions],
    ) -> None:
        """Configure the server at `api_url`. `bot_secret` enables the webhook.

        With `user` and `app_password` it sends as that user, otherwise as the bot. Raises `InvalidConfig` for an
        invalid setting.
        """
        if (user, app_password) != (None, None) and not (user and app_password):
            raise InvalidConfig("user and app_password must be set together")
        if (bot_secret is not None or user is None) and not 40 <= len(bot_secret or "") <= 128:
            raise InvalidConfig("bot_secret must be the secret of the installed bot, 40 to 128 characters long")
        connection = [api_url, bot_secret, user, app_password]
        super().__init__(secrets=[bot_secret, app_password], connection=connection, **options)
        url = base_url(api_url)
        self._secret, self._user = bot_secret or "", user
        self._api = OcsApi(url, self.secrets, self.options.timeout, user, app_password)
        self.capabilities = _USER_CAPABILITIES if user else _BOT_CAPABILITIES
        if bot_secret:
            self.receiver = TalkReceiver(f"{url.host}{url.path}".rstrip("/"), bot_secret, user)

    def parse_target(self, target: str) -> Target:
        if (match := _ADDRESS.fullmatch(target)) is None:
            raise InvalidMessage(f"{target!r} is not a Talk conversation: write its token, as in n3xtc10ud")
        return Target("thread" if match[2] else "group", match[1], thread=match[2])

    def render_fallback(self, unit: Unit) -> list[Unit]:
        # The first text unit may have been rejected because of its `replyTo`, which a fallback omits.
        may_reply = unit.index == 0 and unit.action == "send" and unit.kind == "text"
        return super().render_fallback(unit) or ([unit] if may_reply else [])

    def needs_preparation(self, unit: Unit) -> bool:
        return unit.attachment is not None

    async def prepare(self, call: Call) -> Json:
        assert call.unit.attachment is not None
        return {"path": await self._api.upload(call, call.unit.attachment)}

    async def send(self, call: Call) -> ReceiptPart:
        call.mark_not_written()
        options = _build_send_options(call)
        response = await (self._share_file if call.unit.attachment else self._post_text)(call, options)
        if not response.ok:
            return await self._reconcile_error(call, response)
        if call.unit.attachment:
            return await self._find_share_receipt(call)
        id = str(parse_ocs_data(response, ChatMessage).id) if self._user else None
        parent = options.get("replyTo")
        return ReceiptPart(id, thread=call.thread, reply_to=parent and str(parent))

    async def edit(self, call: Call, subject: ReceiptPart) -> None:
        path = f"{TALK_PATH}/chat/{call.target.id}/{subject.platform_id}"
        await self._api.request("PUT", path, call=call, json={"message": call.unit.text})

    async def delete(self, call: Call, subject: ReceiptPart) -> None:
        path = f"{TALK_PATH}/chat/{call.target.id}/{subject.platform_id}"
        with suppress_failures("not_found"):
            await self._api.request("DELETE", path, call=call, allowed_statuses=[405])  # 405: already deleted.

    async def add_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await self._request_reaction("POST", call, subject, reaction.emoji)

    async def remove_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        with suppress_failures("not_found"):
            await self._request_reaction("DELETE", call, subject, reaction.emoji)

    async def reconcile(self, call: Call) -> Verdict:
        return await self._api.find_message(call)

    @property
    def is_probe_authenticated(self) -> bool:
        return False  # The capabilities are public.

    async def probe(self) -> None:
        await self._api.request("GET", "cloud/capabilities")

    async def check(self) -> str:
        if self._user:
            id = parse_ocs_data(await self._api.request("GET", "cloud/user"), Json).get("id")
            if id != self._user:
                raise refused("auth", f"set user to the account's id, which is {id!r}")
            return f"user {id}"
        data = parse_ocs_data(await self._api.request("GET", "cloud/capabilities"), Json)
        if "bots-v1" not in (data.get("capabilities", {}).get("spreed") or {}).get("features", ()):
            raise refused("not_found", "the server lacks the bots-v1 feature, which requires Talk 17.1 or later")
        return "Talk supports bots; only a send can verify bot_secret"

    async def close(self) -> None:
        await self._api.http.close()

    async def _post_text(self, call: Call, options: Json) -> Response:
        text, token = call.unit.text, call.target.id
        path = f"{TALK_PATH}/chat/{token}" if self._user else f"{TALK_PATH}/bot/{token}/message"
        fields, headers = {"message": text, "referenceId": derive_reference_id(call), **options}, self._sign_text(text)
        return await self._api.request("POST", path, call=call, json=fields, headers=headers, allowed_statuses=[400])

    async def _request_reaction(self, method: str, call: Call, subject: ReceiptPart, emoji: str) -> None:
        token, id = call.target.id, _parse_message_id(subject.platform_id or "")
        path = f"{TALK_PATH}/reaction/{token}/{id}" if self._user else f"{TALK_PATH}/bot/{token}/reaction/{id}"
        await self._api.request(method, path, call=call, params={"reaction": emoji}, headers=self._sign_text(emoji))

    def _sign_text(self, text: str) -> dict[str, str]:
        """Return a bot's headers, or none for a user. The signature covers only `text`, not the request body."""
        if self._user:
            return {}
        digest = compute_signature(self._secret, random := token_hex(32), text.encode())
        return {"X-Nextcloud-Talk-Bot-Random": random, "X-Nextcloud-Talk-Bot-Signature": digest}

    async def _share_file(self, call: Call, options: Json) -> Response:
        fields = {
            "shareType": _SHARE_TYPE_ROOM,
            "shareWith": call.target.id,
            "path": (call.unit.prepared or {})["path"],
            "referenceId": derive_reference_id(call),
            "talkMetaData": json.dumps(options),
        }
        # Sharing an already shared file posts it again, and then returns 403.
        path = "apps/files_sharing/api/v1/shares"
        return await self._api.request("POST", path, call=call, json=fields, allowed_statuses=[400, 403])

    async def _find_share_receipt(self, call: Call) -> ReceiptPart:
        """The share response has no message id, so read it from history."""
        with suppress(PlatformError):
            return next(iter((await self._api.find_message(call)).parts), ReceiptPart())
        return ReceiptPart()

    async def _reconcile_error(self, call: Call, response: Response) -> ReceiptPart:
        """Talk returns some errors after it has stored the message, so check history before reporting a failure."""
        verdict = Verdict("unresolved")
        if self._user:
            with suppress(PlatformError):
                verdict = await self._api.find_message(call)
        if verdict.parts:
            return verdict.parts[0]
        raise PlatformError(replace(response.failure(), not_posted=verdict.outcome == "not_sent"))


def _build_send_options(call: Call) -> Json:
    silent = {"silent": call.intent.body.silent}
    parent = None if call.unit.fallback else call.reply_to
    # A reply is added to the thread of its parent.
    field, message_id = ("replyTo", parent) if parent else ("threadId", call.thread)
    return silent if message_id is None else {**silent, field: _parse_message_id(message_id)}


def _parse_message_id(message_id: str) -> int:
    if not message_id.isdecimal():
        raise refused("invalid_payload", f"{message_id!r} is not the id of a Talk message")
    return int(message_id)
