"""Caches a short-lived access token. Concurrent calls share one fetch."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from ..call import Call, PlatformError, create_setup_error
from ..support.redaction import Secrets

RENEW_EARLY_SECONDS = 50.0


class Grant(NamedTuple):
    token: str
    seconds: float


class AccessToken:
    def __init__(self, fetch: Callable[[], Awaitable[Grant]], secrets: Secrets) -> None:
        """`fetch` raises `PlatformError`, of kind `auth` for rejected credentials. Tokens are added to `secrets`."""
        self._fetch, self._secrets = fetch, secrets
        self._token: str | None = None
        self._renew_at = 0.0
        self._is_unverified_refresh = False
        """Whether the token replaces a rejected one, and no call has succeeded with it yet."""
        self._locks: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()

    async def call_with_token[T](self, request: Callable[[str], Awaitable[T]], call: Call | None = None) -> T:
        """Return the result of `request(token)`, or raise `PlatformError`. Pass `call` if the request can post.

        A token can be revoked before it expires, so its rejection is `transient`, and the engine's retry fetches a new
        one. The rejection of that token too is `auth`.
        """
        if call is not None:
            call.mark_not_written()
        token = await self._get_token()
        try:
            result = await request(token)
        except PlatformError as error:
            if error.failure.kind != "auth" or (token == self._token and self._is_unverified_refresh):
                raise
            if token == self._token:
                self._token, self._is_unverified_refresh = None, True
            raise PlatformError(replace(error.failure, kind="transient", retry_after=0.0)) from None
        self._is_unverified_refresh = self._is_unverified_refresh and token != self._token
        return result

    async def _get_token(self) -> str:
        async with self._locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            # Wall-clock time, because a token also expires while the machine is suspended.
            if self._token is None or time.time() >= self._renew_at:
                try:
                    token, seconds = await self._fetch()
                except PlatformError as error:
                    raise create_setup_error(error.failure) from None
                self._secrets.add(token)
                self._token, self._renew_at = token, time.time() + max(seconds / 2, seconds - RENEW_EARLY_SECONDS)
            return self._token
