"""The REST API client."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from time import monotonic
from typing import Any

import msgspec
from yarl import URL

from ...domain.failure import Failure
from ...domain.target import Target
from ...domain.value import Json
from ..call import Call, PlatformError
from ..http import Http, Response, base_url
from ..support.bounded_cache import put_bounded
from .errors import create_error
from .payloads import Channel, User

PAGE_SIZE = 100


class RestApi:
    def __init__(self, http: Http, token: str, api_url: str) -> None:
        self.http = http
        self._base_url = str(base_url(api_url))
        # Request headers, not session headers, so that downloads do not include the token.
        user_agent = f"DiscordBot (sendledger, {version('sendledger')})"
        self._headers = {"Authorization": f"Bot {token}", "User-Agent": user_agent}
        self._current_user: User | None = None
        self._direct_channel_ids: dict[str, str] = {}
        self._bucket_reset_times: dict[tuple[str, str, str], float] = {}
        """The monotonic time at which an exhausted rate limit bucket resets, by method, resource and channel."""

    async def request(
        self, method: str, path: str, fields: Json | None = None, *, call: Call | None = None, **options: Any
    ) -> Response:
        """Raises `PlatformError` unless the request succeeds. `path` must be URL-encoded."""
        resource = "reactions" if "/reactions/" in path else path.split("/")[1]
        bucket = (method, resource, call.thread or call.target.id) if call else None
        if bucket and (delay := self._bucket_reset_times.get(bucket, 0.0) - monotonic()) > 0:
            # Discord blocks an IP address that causes too many 429 responses.
            detail = "the rate limit bucket of this channel is exhausted"
            raise PlatformError(Failure("rate_limit", detail, not_posted=True, retry_after=delay, is_chat_scoped=True))
        url = URL(self._base_url + path, encoded=True)
        response = await self.http.request(method, url, call=call, json=fields, headers=self._headers, **options)
        if not response.ok:
            raise create_error(response)
        if bucket and response.headers.get("X-RateLimit-Remaining") == "0":
            with suppress(ValueError):
                reset_after = float(response.headers.get("X-RateLimit-Reset-After", ""))
                put_bounded(self._bucket_reset_times, bucket, monotonic() + reset_after)
        return response

    async def get[T](self, path: str, response_type: type[T]) -> T:
        return (await self.request("GET", path)).json(response_type)

    async def get_messages(self, channel: str, before: str | None) -> Response:
        return await self.request("GET", build_history_path(channel, before))

    async def get_current_user(self) -> User:
        if self._current_user is None:
            self._current_user = await self.get("/users/@me", User)
        return self._current_user

    async def get_channel_id(self, target: Target) -> str:
        """For an `@USER_ID` target, create the DM channel. That request posts no message."""
        if not target.id.startswith("@"):
            return target.id
        if (channel := self._direct_channel_ids.get(target.id)) is None:
            with mark_not_posted():
                response = await self.request("POST", "/users/@me/channels", {"recipient_id": target.id[1:]})
                channel = response.json(Channel).id
            put_bounded(self._direct_channel_ids, target.id, channel)
        return channel


def build_history_path(channel: str, before: str | None) -> str:
    """Return the path of one page of a channel's history, newest first."""
    return f"/channels/{channel}/messages?limit={PAGE_SIZE}" + (f"&before={before}" if before else "")


@contextmanager
def mark_not_posted() -> Iterator[None]:
    """Enclose requests that precede the one that posts, whose failure therefore has no unknown outcome."""
    try:
        yield
    except PlatformError as error:
        raise type(error)(msgspec.structs.replace(error.failure, not_posted=True)) from None
