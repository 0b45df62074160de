"""The Twitch adapter. A 200 response can still report that the message was dropped."""

import re
from collections.abc import Sequence
from typing import Unpack

from msgspec import Struct
from msgspec.structs import replace

from ...domain.capabilities import Capabilities, Rate
from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.failure import Failure
from ...domain.options import AdapterOptions
from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ..call import Call, PlatformError, refused
from ..http import base_url
from ..http_adapter import HttpAdapter
from ..markdown import AT_NAME, Dialect
from ..transport.foreign_responses import match_json_fields
from .api import CHAT_WINDOW_SECONDS, Helix
from .receiver import TwitchReceiver

_USER_ID = re.compile(r"[1-9][0-9]*")
_ERROR_FORMAT = match_json_fields(status=int, message=str)


class _DropReason(Struct):
    code: str = ""
    message: str = ""


class _SendResult(Struct):
    is_sent: bool
    message_id: str = ""
    drop_reason: _DropReason | None = None


class _SendResponse(Struct):
    data: tuple[_SendResult]


class _TwitchDialect(Dialect):
    mention = re.compile(AT_NAME)

    def mention_user(self, inner: str, user_id: str) -> str | None:
        """Twitch has no syntax for an id. It notifies the user whose login or display name is `inner`."""
        return f"@{inner}" if _USER_ID.fullmatch(user_id) and re.fullmatch(r"\w+", inner) else None


class Twitch(HttpAdapter):
    """One Twitch account in chat."""

    type = "twitch"
    capabilities = Capabilities(text_limit=500, text_unit="utf16", reply=True, retry_after=True)
    dialect = _TwitchDialect()

    def __init__(
        self,
        client_id: str,
        client_secret: str,
        refresh_token: str,
        *,
        channels: Sequence[str] = (),
        moderator: bool = False,
        api_url: str = "https://api.twitch.tv/helix",
        auth_url: str = "https://id.twitch.tv/oauth2",
        eventsub_url: str = "wss://eventsub.wss.twitch.tv/ws",
        **options: Unpack[AdapterOptions],
    ) -> None:
        """Authenticate with the app's credentials and a user's `refresh_token`, and receive from `channels`.

        `channels` are broadcaster ids. `moderator` selects the higher rate limit of a moderator account.
        Raises `InvalidConfig` for an invalid setting.
        """
        connection = [client_id, client_secret, refresh_token, api_url, auth_url]
        super().__init__(_ERROR_FORMAT, secrets=[client_secret, refresh_token], connection=connection, **options)
        if not (client_id and client_secret and refresh_token):
            raise InvalidConfig("client_id, client_secret and refresh_token cannot be empty")
        if isinstance(channels, str) or not all(isinstance(id, str) and _USER_ID.fullmatch(id) for id in channels):
            raise InvalidConfig(f'channels must be a list of broadcaster ids such as "12826", got {channels!r}')
        if not eventsub_url.startswith(("wss://", "ws://")):
            raise InvalidConfig("eventsub_url must be an address that starts with wss:// or ws://")
        credentials = {"client_id": client_id, "client_secret": client_secret, "refresh_token": refresh_token}
        self._helix = Helix(self._http, self.secrets, base_url(api_url), base_url(auth_url, "auth_url"), credentials)
        # 10% below the limit, because exceeding it mutes the account for one hour.
        self.rates = (Rate(90 if moderator else 18, CHAT_WINDOW_SECONDS),)
        self.rates_per_chat = () if moderator else (Rate(1, 1.1),)
        self.receiver = TwitchReceiver(self._helix, eventsub_url, list(dict.fromkeys(channels))) if channels else None

    def parse_target(self, target: str) -> Target:
        if not _USER_ID.fullmatch(target):
            raise InvalidMessage(f"{target!r} is not a Twitch channel: write the broadcaster's numeric id")
        return Target("channel", target)

    async def send(self, call: Call) -> ReceiptPart:
        if call.reply_to:
            try:
                return await self._post(call, reply_parent_message_id=call.reply_to)
            except PlatformError as error:
                if error.failure.kind != "invalid_payload" or error.failure.is_ambiguous:
                    raise
            # The rejection may be caused by the parent message, so send the text without it.
            call.written = False
        return await self._post(call)

    async def _post(self, call: Call, **fields: str) -> ReceiptPart:
        body = {"broadcaster_id": call.target.id, "message": re.sub(r"[\r\n]", " ", call.unit.text), **fields}
        response = await self._helix.post("chat/messages", lambda user: body | {"sender_id": user.user_id}, call)
        (result,) = response.json(_SendResponse).data
        if not result.is_sent:
            raise PlatformError(_classify_drop(result.drop_reason or _DropReason(), call.is_possibly_sent))
        return ReceiptPart(result.message_id)

    async def probe(self) -> None:
        await self._helix.validate()

    async def check(self) -> str:
        user = await self._helix.validate()
        required_scopes = {"user:write:chat", "user:read:chat"} if self.receiver else {"user:write:chat"}
        if missing := required_scopes.difference(user.scopes or ()):
            raise refused("auth", f"the token lacks {', '.join(sorted(missing))}")
        return f"signed in as {user.login} ({user.user_id})"


def _classify_drop(drop: _DropReason, is_possibly_sent: bool) -> Failure:
    """Twitch does not document the drop codes, so an unknown code is a permanent failure."""
    detail = f"dropped as {drop.code}: {drop.message}"
    if drop.code == "msg_duplicate" and is_possibly_sent:
        return Failure("conflict", detail)
    if drop.code in ("msg_rejected", "automod_held"):  # A moderator can still approve it.
        return Failure("permission", detail)
    if drop.code in ("msg_ratelimit", "msg_slowmode", "msg_duplicate"):
        failure = Failure("rate_limit", detail, not_posted=True, retry_after=CHAT_WINDOW_SECONDS)
        return replace(failure, is_chat_scoped=drop.code != "msg_ratelimit")
    return Failure("permission", detail, not_posted=True)
