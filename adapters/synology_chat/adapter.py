"""The Synology Chat adapter. With no idempotency key, an interrupted send has an unknown outcome."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Unpack
from urllib.parse import quote

import msgspec
from msgspec import Struct

from ...domain.capabilities import Capabilities, Rate
from ...domain.content import Body
from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.failure import Failure, FailureKind
from ...domain.limits import MAX_ATTACHMENT_BYTES, MIB
from ...domain.options import AdapterOptions
from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ...domain.value import Json
from ..base import Adapter
from ..call import Call, PlatformError, refused
from ..http import Http, Response, base_url
from ..markdown import AT_NAME, neutralize_mentions
from ..markdown.zero_width_escape import WORD_JOINER, WordJoinerDialect
from ..transport.foreign_responses import match_json_fields
from .receiver import CHANNEL, SynologyReceiver

MAX_FILE_BYTES = 32 * MIB

_ENTRY_PATH = "/webapi/entry.cgi"
_USER_ID = re.compile("[1-9][0-9]{0,17}")
_KIND_BY_CODE: dict[int, FailureKind] = {
    105: "permission",
    120: "invalid_payload",
    401: "permission",
    404: "auth",
    410: "invalid_payload",
    411: "rate_limit",
    800: "invalid_payload",
}


class _SynologyDialect(WordJoinerDialect):
    """Writes no styles, because only links are documented."""

    escapes: ClassVar[Mapping[str, str]] = {"<": f"<{WORD_JOINER}"}
    links = True
    tokens = re.compile(r"<https?://[^\s<>|`]+\|[^<>`\n]+>")
    mention = re.compile(AT_NAME)
    crowd = re.compile(r"@(?=(?:channel|here|all)\b)", re.IGNORECASE)

    def link(self, inner: str, url: str) -> str:
        if re.search(r"[<>|\n]", inner):
            return super().link(inner, self.text(url))
        target = re.sub(r"[\s<>|]", lambda match: quote(match[0]), url)
        return f"<{target}>" if inner == url else f"<{target}|{inner}>"


class _Error(Struct, frozen=True):
    code: int = 0
    errors: Any = ""


class _ResponseBody(Struct):
    success: bool
    error: _Error = _Error()
    data: Any = None


class SynologyChat(Adapter):
    """One Synology Chat bot or incoming webhook."""

    type = "synology-chat"
    capabilities = Capabilities(
        text_limit=2000, text_unit="utf16", upload=True, remote_url=True, served_media=True, receipt_ids=False
    )
    dialect = _SynologyDialect()
    rates = (Rate(1, 1),)

    def __init__(
        self,
        api_url: str,
        token: str | None = None,
        *,
        bot: bool = False,
        webhook_token: str | None = None,
        channel_id: str | int | None = None,
        user_ids: Mapping[str, str | int] | None = None,
        ignore_users: Sequence[str | int] = (),
        ca_file: str | None = None,
        **options: Unpack[AdapterOptions],
    ) -> None:
        """`api_url` is the integration URL that Chat shows, or the NAS address together with `token` and `bot`.

        Receiving requires `webhook_token` and, unless `bot`, `channel_id`. `user_ids` maps webhook user ids to send
        ids. Messages from `ignore_users` are dropped. Raises `InvalidConfig` for an invalid setting.
        """
        url = base_url(api_url)
        token = token or url.query.get("token", "")
        super().__init__(secrets=[token.strip('"'), webhook_token], connection=[token, api_url, bot], **options)
        if not token.strip('"'):
            raise InvalidConfig("Synology Chat needs a token, in api_url or in the token setting")
        if isinstance(ignore_users, str):
            raise InvalidConfig(f"ignore_users must be a list of user ids, got {ignore_users!r}")
        self._is_bot = bot or url.query.get("method") == "chatbot"
        self._url = url.with_path(url.path.removesuffix(_ENTRY_PATH).rstrip("/") + _ENTRY_PATH)
        self._query = {"api": "SYNO.Chat.External", "version": "2", "token": token}
        error_format = match_json_fields(success=bool)
        self._http = Http(self.secrets, timeout=self.options.timeout, error_format=error_format, ca_file=ca_file)
        self._user_ids = {str(webhook_id): str(send_id) for webhook_id, send_id in (user_ids or {}).items()}
        if webhook_token is None and channel_id is None:
            return
        if not webhook_token:
            raise InvalidConfig("Synology Chat's outgoing webhook needs its webhook_token")
        if self._is_bot == (channel_id is not None):
            raise InvalidConfig("to receive, channel_id must be set for an incoming webhook and unset for a bot")
        channel = None if channel_id is None else str(channel_id)
        self.receiver = SynologyReceiver(
            webhook_token, channel, self._user_ids, list(map(str, ignore_users)), self._fetch_file
        )

    def parse_target(self, target: str) -> Target:
        if self._is_bot and _USER_ID.fullmatch(target):
            return Target("direct", target)
        if not self._is_bot and target == CHANNEL.id:
            return CHANNEL
        hint = "a bot writes to a user's numeric id" if self._is_bot else "an incoming webhook has only 'channel'"
        raise InvalidMessage(f"{target!r} is not a Synology Chat target: {hint}")

    def get_direct_target(self, user_id: str) -> Target | None:
        send_id = self._user_ids.get(user_id, user_id)
        return Target("direct", send_id) if self._is_bot and _USER_ID.fullmatch(send_id) else None

    def validate(self, body: Body) -> None:
        super().validate(body)
        if any((file.size or 0) > MAX_FILE_BYTES for file in body.attachments):
            raise InvalidMessage(f"Synology Chat takes files of at most {MAX_FILE_BYTES // MIB} MiB")

    async def send(self, call: Call) -> ReceiptPart:
        payload: Json = {"text": call.unit.text}
        if (file := call.unit.attachment) is not None:
            # Every documented payload has a `text`.
            name = self.dialect.neutralize_mass_mentions(
                self.dialect.prose(neutralize_mentions(file.name, self.dialect), True)
            )
            payload = {"text": name, "file_url": call.url(file)}
        if self._is_bot:
            payload["user_ids"] = [int(call.target.id)]
        query = self._query | {"method": "chatbot" if self._is_bot else "incoming"}
        form = {"payload": msgspec.json.encode(payload).decode()}
        response = await self._http.request("POST", self._url, call=call, params=query, form=form)
        match _parse_data(response):
            case {"succ": {"user_id_post_map": dict(posts)}} if call.target.id in posts:
                return ReceiptPart(str(posts[call.target.id]))
            case {"fail": failed} if failed:
                raise PlatformError(Failure("unknown", f"the NAS reports a failed recipient: {failed!s:.200}"))
        return ReceiptPart()

    @property
    def is_probe_authenticated(self) -> bool:
        return self._is_bot

    async def probe(self) -> None:
        await self.check()

    async def check(self) -> str:
        if self._is_bot:
            _parse_data(await self._http.request("GET", self._url, params=self._query | {"method": "user_list"}))
            return f"a bot on {self._url.host}"
        query = {"api": "SYNO.API.Info", "version": "1", "method": "query", "query": "SYNO.Chat.External"}
        _parse_data(await self._http.request("GET", self._url.with_name("query.cgi"), params=query))
        return f"{self._url.host} is reachable; only a send can verify the token of an incoming webhook"

    async def close(self) -> None:
        await self._http.close()

    async def _fetch_file(self, post_id: str) -> bytes:
        if not self._is_bot:
            raise refused(
                "permission", "only a bot's token can read a file, and this channel has an incoming webhook's"
            )
        query = self._query | {"method": "post_file_get", "post_id": post_id}
        response = await self._http.request(
            "GET", self._url, params=query, limit=MAX_ATTACHMENT_BYTES, body_format="file"
        )
        if (body := response.parse(_ResponseBody)) and body.error.code:
            _parse_data(response)
        return response.raise_for_status().body


def _parse_data(response: Response) -> object:
    """Return the `data` of a success, or raise `PlatformError`. Errors also have HTTP status 200."""
    body = response.json(_ResponseBody)
    if body.success:
        return body.data
    kind = _KIND_BY_CODE.get(body.error.code, "unknown")
    detail = response.failure(f"error {body.error.code} {body.error.errors}").detail
    raise PlatformError(Failure(kind, detail, not_posted=kind != "unknown"))
