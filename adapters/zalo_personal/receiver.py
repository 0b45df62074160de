"""The Zalo Personal receiver: the account's single web listener, which does not replay missed events."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace
from yarl import URL

from ...domain.content import Attachment
from ...domain.failure import Failure
from ...domain.inbound.incoming import Incoming
from ...domain.message import Sender
from ...domain.target import Target
from ...domain.value import Json
from ..call import PlatformError, refused
from ..http import Http
from ..receiver import Inbox, Receiver, find_id
from ..support.inbound_events import parse_command
from ..support.inbound_text import get_utf16_prefix
from ..transport.jsonrpc import JsonRpcSubprocess
from .content import extract_body, find_album_id

GROUP_PREFIX = "group:"
IDLE_SECONDS = 30.0

_DUPLICATE_SESSION_CODES = (3000, 3003)
_QUOTE_FIELDS = ("content", "msgType", "propertyExt", "uidFrom", "msgId", "cliMsgId", "ts", "ttl")
_REACTIONS = {
    "/-heart": "❤️", "/-strong": "👍", "/-weak": "👎", ":>": "😆", ":o": "😮", ":-((": "😭", ":-h": "😡", ":')": "😂",
    "/-ok": "👌", "/-rose": "🌹", "/-break": "💔", "_()_": "🙏", ":handclap": "👏",
}  # fmt: skip
_FILE_HOSTS = (".zdn.vn", ".zadn.vn", ".dlfl.vn", ".zalo.me")


class _Quote(Struct, rename="camel"):
    owner_id: str | int
    global_msg_id: str | int


class _Mention(Struct):
    uid: str
    pos: int = 0
    len: int = 0


class _Data(Struct, rename="camel"):
    msg_id: str
    uid_from: str
    ts: Annotated[str, Meta(pattern="^[0-9]{1,15}$")]
    content: str | Json
    msg_type: str = ""
    d_name: str | None = None
    quote: _Quote | None = None
    mentions: list[_Mention] | None = None


class _Event(Struct, rename="camel"):
    thread_id: str
    group: bool
    is_self: bool
    data: _Data


class _ReactedMessage(Struct):
    id: str | int = msgspec.field(name="gMsgID")


class _Reaction(Struct, rename="camel"):
    r_icon: str
    r_msg: Annotated[list[_ReactedMessage], Meta(min_length=1)]


class _Account(Struct):
    id: str


def build_thread_params(target: Target) -> Json:
    return {"threadId": target.id.removeprefix(GROUP_PREFIX), "group": target.id.startswith(GROUP_PREFIX)}


class ZaloPersonalReceiver(Receiver):
    listens = True
    typing_duration_seconds = 5.0
    _account_id: str

    def __init__(self, sidecar: JsonRpcSubprocess, http: Http) -> None:
        self._sidecar, self._http = sidecar, http
        self._is_displaced = False

    async def account(self) -> str:
        self._account_id = msgspec.convert(await self._sidecar.get_handshake_result(), _Account).id
        return self._account_id

    def find_target(self, raw: Json) -> Target | None:
        if (thread_id := find_id(raw, "threadId")) is None:
            return None
        return Target("group", GROUP_PREFIX + thread_id) if raw.get("group") else Target("direct", thread_id)

    def translate(self, raw: Json) -> Sequence[Incoming]:
        event = msgspec.convert(raw, _Event)
        data, quote = event.data, event.data.quote
        body = extract_body(data.msg_id, data.msg_type, data.content)
        own_mentions = [mention for mention in data.mentions or () if mention.uid == self._account_id]
        incoming = Incoming(
            data.msg_id,
            "message" if body.text or body.attachments else "other",
            Target("group", GROUP_PREFIX + event.thread_id) if event.group else Target("direct", event.thread_id),
            Sender(data.uid_from, data.d_name),
            body,
            data.msg_id,
            reply_to=str(quote.global_msg_id) if quote else None,
            timestamp=int(data.ts) / 1000,
            album=find_album_id(data.content),
            mentioned=bool(own_mentions) or (quote is not None and str(quote.owner_id) == self._account_id),
            own=event.is_self,
            # zca-js cannot quote some non-text messages, and its error would give the reply an unknown outcome.
            context={name: raw["data"].get(name) for name in _QUOTE_FIELDS} if isinstance(data.content, str) else None,
            raw=raw,
        )
        if isinstance(data.content, dict) and "rIcon" in data.content:
            reaction = msgspec.convert(data.content, _Reaction)
            value = _REACTIONS.get(reaction.r_icon, reaction.r_icon) or None
            return [replace(incoming, kind="reaction", platform_id=str(reaction.r_msg[0].id), value=value)]
        names = (get_utf16_prefix(body.text, mention.len) for mention in own_mentions if mention.pos == 0)
        return [parse_command(incoming, *names)]

    async def listen(self, inbox: Inbox) -> None:
        if not self._is_displaced:
            code = await self._listen_until_closed(inbox)
            self._is_displaced = code in _DUPLICATE_SESSION_CODES
        if self._is_displaced:
            # Two reconnecting listeners would disconnect each other indefinitely, and Zalo may lock the account.
            raise refused("conflict", "another Zalo Web session took over: close it, then restart")
        raise PlatformError(Failure("transient", f"Zalo closed the listener with code {code}", outage=True))

    async def typing(self, target: Target) -> None:
        await self._sidecar.request("typing", build_thread_params(target), object)

    async def download(self, attachment: Attachment) -> bytes:
        with suppress(ValueError):
            url = URL((attachment.reference or {}).get("href", ""))
            if url.scheme == "https" and (url.host or "").endswith(_FILE_HOSTS):
                return await self._http.download(url)
        raise refused("permission", "this attachment is not on one of Zalo's hosts")

    async def _listen_until_closed(self, inbox: Inbox) -> object:
        """Deliver events until the listener closes, and return its close code."""
        notifications = await self._sidecar.subscribe("listen", {})
        while True:
            match await notifications.poll(IDLE_SECONDS):
                case {"method": "closed", "params": {"code": code}}:
                    return code
                case {"method": "message", "params": raw}:
                    await inbox.deliver(self.translate_or_reject(raw))
                case None:
                    await inbox.deliver([])
