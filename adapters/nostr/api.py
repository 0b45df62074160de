"""A connection to one relay (NIP-01), with authentication on demand (NIP-42)."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import Any, NamedTuple

import aiohttp
import msgspec

from ...domain.failure import Failure, FailureKind
from ...domain.limits import MIB
from ...domain.value import Json
from ..call import Call, PlatformError
from ..http import Http
lazy from .identity import Identity

REACTION, DIRECT_MESSAGE, FILE_MESSAGE = 7, 14, 15
GIFT_WRAP, INBOX_LIST, CLIENT_AUTH, APP_DATA = 1059, 10050, 22242, 30078

_LIVE_SUBSCRIPTION_ID = "live"
# An error concerns one relay, so none maps to `auth`, which would pause the channel.
_KIND_BY_PREFIX: dict[str, FailureKind] = {
    "rate-limited": "rate_limit",
    "auth-required": "permission",
    "blocked": "permission",
    "restricted": "permission",
    "mute": "permission",
    "invalid": "invalid_payload",
    "pow": "invalid_payload",
}


class _Rejection(NamedTuple):
    """The last elements of an `OK` or `CLOSED` frame."""

    reason: str
    params: str

    @classmethod
    def parse(cls, elements: Sequence[object]) -> _Rejection:
        reason, params, *_ = *elements, "", ""
        return cls(str(reason), str(params))

    @property
    def prefix(self) -> str:
        return self.reason.removeprefix("ERROR: ").partition(":")[0]  # strfry puts `ERROR: ` before the prefix.

    def to_error(self) -> PlatformError:
        kind = _KIND_BY_PREFIX.get(self.prefix)
        has_delay = kind == "rate_limit" and re.fullmatch(r"[1-9][0-9]{0,8}", self.params)
        retry_after = int(self.params) / 1000 if has_delay else None
        detail = f"the relay rejected the request: {self.reason[:200]!r}"
        return PlatformError(Failure(kind or "transient", detail, kind is not None, retry_after, is_chat_scoped=True))


class SubscriptionClosed(PlatformError):
    """The relay ended the live subscription. It can be raised by any request on the connection."""


class Relay:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse, url: str, account: Identity, timeout: float) -> None:
        self._socket, self._url, self._identity, self._timeout = socket, url, account, timeout
        self._challenge: str | None = None
        self._query_ids = count()
        self._live_events: list[Json] = []
        self._has_answered_challenge = False
        self.is_authentication_rejected = False

    @property
    def can_authenticate(self) -> bool:
        """Only one challenge is answered, because a relay can send a new one after each rejection."""
        return self._challenge is not None and not self._has_answered_challenge

    async def authenticate(self) -> bool:
        """Answer the relay's challenge, if any, and return whether to repeat the previous request."""
        if self._challenge is None or not self.can_authenticate:
            return False
        self._has_answered_challenge = True
        tags = [["relay", self._url], ["challenge", self._challenge]]
        event = self._identity.sign(self._identity.create_rumor(CLIENT_AUTH, int(time.time()), tags))
        with suppress(TimeoutError):  # The first version of NIP-42 had no response.
            async with asyncio.timeout(self._timeout / 2):
                self.is_authentication_rejected = await self._send_event("AUTH", event) is not None
        return not self.is_authentication_rejected

    async def publish(self, event: Json, call: Call | None = None) -> None:
        async with asyncio.timeout(self._timeout):
            if call is not None:
                call.mark_written()
            rejection = await self._send_event("EVENT", event)
            if rejection is not None and await self._authenticate_if_required(rejection):
                rejection = await self._send_event("EVENT", event)
        if rejection is not None:
            raise rejection.to_error()

    async def query(self, event_filter: Json) -> list[Json]:
        subscription_id = f"q{next(self._query_ids)}"
        events = await self._request(subscription_id, event_filter)
        await self._socket.send_json(["CLOSE", subscription_id])
        return events

    async def subscribe(self, event_filter: Json) -> None:
        """Subscribe to new events, which `receive_events` returns. Use `query` for stored events."""
        await self._request(_LIVE_SUBSCRIPTION_ID, event_filter | {"limit": 1})

    async def receive_events(self, seconds: float) -> list[Json]:
        """Return the subscription's new events. The list is empty after `seconds`, or if a challenge arrives."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                could_authenticate = self.can_authenticate
                while not self._live_events and self.can_authenticate == could_authenticate:
                    self._handle_frame(await self._receive_frame())
        events, self._live_events = self._live_events, []
        return events

    async def _request(self, subscription_id: str, event_filter: Json) -> list[Json]:
        events: list[Json] = []
        async with asyncio.timeout(self._timeout):
            await self._socket.send_json(["REQ", subscription_id, event_filter])
            while True:
                match await self._receive_frame():
                    case ["EVENT", id, {"id": str(), "created_at": int()} as event] if id == subscription_id:
                        events.append(dict(event))
                    case ["EOSE", id, list(hints), *_] if id == subscription_id and "auth" in hints:  # NIP-67.
                        if not await self.authenticate():
                            return events
                        events.clear()
                        await self._socket.send_json(["REQ", subscription_id, event_filter])
                    case ["EOSE", id, *_] if id == subscription_id:
                        return events
                    case ["CLOSED", id, *elements] if id == subscription_id:
                        if not await self._authenticate_if_required(rejection := _Rejection.parse(elements)):
                            raise rejection.to_error()
                        await self._socket.send_json(["REQ", subscription_id, event_filter])
                    case frame:
                        self._handle_frame(frame)

    async def _send_event(self, frame_type: str, event: Json) -> _Rejection | None:
        """Send `event`. Return None if the relay accepted it or already has it."""
        await self._socket.send_json([frame_type, event])
        while True:
            match await self._receive_frame():
                case ["OK", id, accepted, *elements] if id == event["id"]:
                    rejection = _Rejection.parse(elements)
                    return None if accepted is True or rejection.prefix == "duplicate" else rejection
                case frame:
                    self._handle_frame(frame)

    async def _authenticate_if_required(self, rejection: _Rejection) -> bool:
        """Authenticate only if `rejection` requires it, because that reveals the sender of an anonymous wrap."""
        return rejection.prefix in ("auth-required", "restricted") and await self.authenticate()

    def _handle_frame(self, frame: Any) -> None:
        match frame:
            case ["AUTH", str(challenge)]:
                self._challenge = challenge
            case ["EVENT", subscription_id, dict(event)] if subscription_id == _LIVE_SUBSCRIPTION_ID:
                self._live_events.append(event)
            case ["CLOSED", subscription_id, *elements] if subscription_id == _LIVE_SUBSCRIPTION_ID:
                raise SubscriptionClosed(_Rejection.parse(elements).to_error().failure)

    async def _receive_frame(self) -> Any:
        message = await self._socket.receive()
        if message.type is not aiohttp.WSMsgType.TEXT:
            raise ConnectionError("the relay closed the connection")
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(message.data)


class RelayConnector:
    def __init__(self, http: Http, account: Identity, timeout: float) -> None:
        self._http, self._identity, self._timeout = http, account, timeout

    @asynccontextmanager
    async def open(self, url: str) -> AsyncIterator[Relay]:
        """Connect to `url`. The shared `WebSocket` is not used, because it accepts only JSON objects, not arrays."""
        socket = await self._http.upgrade(url, None, MIB)
        try:
            yield Relay(socket, url, self._identity, self._timeout)
        except (OSError, aiohttp.ClientError) as error:
            raise PlatformError(self._http.classify_connection_error(error, written=True)) from None
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(socket.close(), 1.0)
