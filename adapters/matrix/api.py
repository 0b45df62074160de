"""The client-server API client."""

import json
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from ...domain.failure import Failure
from ...domain.limits import MAX_ATTACHMENT_BYTES, MIB
from ...domain.value import Json
from ..call import Call, PlatformError, refused, suppress_failures
from ..http import Http, Response, base_url, parse_server_time
from ..support.paging import Retry, call_once

PAGE_SIZE = 100

_MAX_RESPONSE_BYTES = 128 * MIB
"""Large, because a rejected sync response would be returned again by every retry."""
_MEDIA_URI = re.compile(r"mxc://(\w[\w.:-]*|\[[\w:.]+\](?::\d+)?)/([\w-]+)", re.ASCII)


class Identity(Struct, frozen=True):
    user_id: str
    device_id: str | None = None


class _ErrorResponse(Struct):
    errcode: str
    error: str = ""
    retry_after_ms: float | None = None


class _UploadResponse(Struct):
    content_uri: str


def classify_error(response: Response) -> Failure:
    if (error := response.parse(_ErrorResponse)) is None:
        return response.failure()
    failure = response.failure(f"{error.errcode} {error.error}")
    if response.status == 429 and failure.retry_after is None and error.retry_after_ms is not None:
        return replace(failure, retry_after=max(0.0, error.retry_after_ms / 1000))
    if error.errcode == "M_USER_DEACTIVATED":
        return replace(failure, kind="auth")
    if response.status == 400 and "unknown event" in error.error.lower():
        return replace(failure, kind="not_found")
    return failure


class Homeserver:
    def __init__(self, http: Http, api_url: str, token: str) -> None:
        self._http = http
        self._base_url = f"{base_url(api_url)}".rstrip("/") + "/_matrix"
        self._headers = {"Authorization": f"Bearer {token}"}
        self._identity: Identity | None = None
        self._date: str | None = None

    async def request(
        self,
        method: str,
        *path: str,
        body: Json | None = None,
        call: Call | None = None,
        version: str = "v3",
        **options: Any,
    ) -> Json:
        """Pass `call` if the request can post a message. Without it, every failure is reported as `not_posted`."""
        url = self._build_url("client", version, *path)
        response = await self._send(method, url, call, json=body, limit=_MAX_RESPONSE_BYTES, **options)
        with suppress(ValueError):
            # Not msgspec, which rejects a whole sync if one event contains a lone surrogate.
            if response.ok and isinstance(content := json.loads(response.body), dict):
                return content
        failure = response.failure("the response is not a JSON object") if response.ok else classify_error(response)
        raise _create_error(failure, call)

    async def get_identity(self, *, fresh: bool = False) -> Identity:
        if fresh or self._identity is None:
            content = await self.request("GET", "account", "whoami")
            self._identity = Identity(content["user_id"], content.get("device_id"))
        return self._identity

    def get_server_time(self) -> float:
        """Return the latest `Date` header as Unix time. Event timestamps use that clock, not the local one."""
        return parse_server_time(self._date)

    async def get_event(self, room: str, event_id: str) -> Json:
        return await self.request("GET", "rooms", room, "event", event_id)

    async def redact(self, call: Call, event_id: str, transaction_id: str) -> None:
        """Redact `event_id` in the room of `call`. An unknown event counts as redacted."""
        try:
            await self.request("PUT", "rooms", call.target.id, "redact", event_id, transaction_id, body={}, call=call)
        except PlatformError as error:
            if "M_NOT_FOUND" not in error.failure.detail:
                raise

    async def list_reactions(self, room: str, event_id: str) -> list[Json]:
        """Return the reactions to `event_id`, or an empty list if that event is unknown."""
        path = "rooms", room, "relations", event_id, "m.annotation", "m.reaction"
        params: dict[str, str | int] = {"limit": PAGE_SIZE}
        reactions: list[Json] = []
        with suppress_failures("not_found"):
            while True:
                page = await self.request("GET", *path, params=params, version="v1")
                reactions += page["chunk"]
                if not page.get("next_batch"):
                    break
                params["from"] = page["next_batch"]
        return reactions

    async def get_token_before(self, room: str, event_id: str) -> str:
        context = await self.request("GET", "rooms", room, "context", event_id, params={"limit": 0})
        return str(context["start"])

    async def paginate_events(
        self, room: str, event_filter: Json, start: str | None = None, end: str | None = None, retry: Retry = call_once
    ) -> AsyncIterator[list[Json]]:
        """Yield the room's events forwards from the token `start`, or backwards from the newest if it is None."""
        params: dict[str, str | int] = {"dir": "f" if start else "b", "limit": PAGE_SIZE}
        params |= {"filter": json.dumps(event_filter)} | ({"to": end} if end else {})
        while True:
            query = params | ({"from": start} if start else {})
            page = await retry(partial(self.request, "GET", "rooms", room, "messages", params=query))
            yield page["chunk"]
            # An empty page is not the end: its events can be invisible to this user.
            if page.get("end", start) == start:
                return
            start = page["end"]

    async def upload(self, data: bytes, content_type: str) -> str:
        url = self._build_url("media", "v3", "upload")
        response = await self._send("POST", url, data=data, content_type=content_type)
        if not response.ok or (uploaded := response.parse(_UploadResponse)) is None:
            raise _create_error(classify_error(response), None)
        return uploaded.content_uri

    async def download(self, uri: str) -> bytes:
        if (match := _MEDIA_URI.fullmatch(uri)) is None:
            raise refused("not_found", "the attachment has no mxc:// address")
        url = self._build_url("client", "v1", "media", "download", *match.groups())
        response = await self._send("GET", url, limit=MAX_ATTACHMENT_BYTES, body_format="file")
        if response.status in (307, 308) and (location := response.headers.get("Location")):
            # The redirect is to the media store, which must not receive the token.
            return await self._http.download(url.join(URL(location, encoded=True)))
        if not response.ok:
            raise _create_error(classify_error(response), None)
        return response.body

    async def _send(self, method: str, url: URL, call: Call | None = None, **options: Any) -> Response:
        try:
            response = await self._http.request(method, url, call=call, headers=self._headers, **options)
        except PlatformError as error:
            raise _create_error(error.failure, call) from None
        self._date = response.headers.get("Date", self._date)
        return response

    def _build_url(self, *path: str) -> URL:
        return URL("/".join([self._base_url, *(quote(part, safe="", errors="replace") for part in path)]), encoded=True)


def _create_error(failure: Failure, call: Call | None) -> PlatformError:
    if call is None and failure.is_ambiguous:
        return PlatformError(replace(failure, kind="transient", not_posted=True))
    return PlatformError(failure)
