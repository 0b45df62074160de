"""RS256 JSON Web Tokens: verifies a webhook's token against the platform's published keys, and signs assertions."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from yarl import URL
lazy import jwt
lazy from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
lazy from cryptography.hazmat.primitives.serialization import load_pem_private_key
lazy from cryptography.x509 import load_pem_x509_certificate
lazy from jwt import get_algorithm_by_name

from ...domain.errors import InvalidConfig
from ...domain.value import Json
from ..call import refused
from ..http import Http
from ..receiver import WebhookRequest
from ..support.message_metadata import CLOCK_SKEW_SECONDS
from ..support.settings import require_extra

KEY_CACHE_SECONDS = 3600.0
"""The longest time for which a key that the platform has revoked is still trusted."""
REFETCH_SECONDS = 30.0
"""The minimum interval between fetches for an unknown key id, which any client can send."""


def require_jwt(extra: str) -> None:
    require_extra(extra, "jwt")


class VerifiedToken(NamedTuple):
    claims: Json
    key: Json
    """The signing key, as it was published."""


class Verifier:
    def __init__(self, http: Http, keys_url: URL, issuers: Sequence[str], audience: str) -> None:
        """Accept tokens from `issuers` for `audience`, signed by a key that `keys_url` publishes."""
        self._http, self._url = http, keys_url
        self._issuers, self._audience = list(issuers), audience
        self._keys: dict[str, Json] = {}
        self._fetched_at = self._requested_at = -float("inf")
        self._fetch_task: asyncio.Task[None] | None = None

    async def verify(self, request: WebhookRequest) -> VerifiedToken | None:
        """Return the bearer token of `request`, or None if invalid. Raise `PlatformError` if no keys can be fetched."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not token.isascii():
            return None
        try:
            key_id = jwt.get_unverified_header(token).get("kid")
            if key_id is None or (key := await self._get_key(key_id)) is None:
                return None
            claims = jwt.decode(
                token,
                jwt.PyJWK(key, "RS256"),
                algorithms=["RS256"],
                audience=self._audience,
                issuer=self._issuers,
                leeway=CLOCK_SKEW_SECONDS,
                options={"require": ["exp", "iss", "aud"]},
            )
        except jwt.PyJWTError:
            return None
        return VerifiedToken(claims, key)

    async def _get_key(self, key_id: str) -> Json | None:
        now = time.monotonic()
        if key_id in self._keys and now - self._fetched_at < KEY_CACHE_SECONDS:
            return self._keys[key_id]
        if now - self._requested_at >= REFETCH_SECONDS or not self._keys:
            self._requested_at = now
            if self._fetch_task is None or self._fetch_task.done():
                self._fetch_task = asyncio.create_task(self._fetch_keys())
        if self._fetch_task is not None and not self._fetch_task.done():
            await asyncio.shield(self._fetch_task)
        if now - self._fetched_at >= KEY_CACHE_SECONDS:
            raise refused("transient", "the platform's signing keys could not be renewed")
        return self._keys.get(key_id)

    async def _fetch_keys(self) -> None:
        published = (await self._http.request("GET", self._url)).json(Json)
        # Google publishes a service account's keys as a mapping from key id to certificate.
        keys = published.get("keys") or [_convert_certificate(key_id, pem) for key_id, pem in published.items()]
        self._keys, self._fetched_at = {key["kid"]: key for key in keys}, time.monotonic()


def _convert_certificate(key_id: str, pem: str) -> Json:
    key = load_pem_x509_certificate(pem.encode()).public_key()
    return {**get_algorithm_by_name("RS256").to_jwk(key, as_dict=True), "kid": key_id}


@lru_cache(8)  # Loading a key validates it, which is slow.
def create_signer(private_key: str) -> Callable[[Json], str]:
    """Return a function that signs claims with the PEM `private_key`. Raise `InvalidConfig` if it is unusable."""
    try:
        key = load_pem_private_key(private_key.encode(), None)
    except ValueError, TypeError:
        key = None
    if not isinstance(key, RSAPrivateKey):
        raise InvalidConfig("private_key must be an RSA key in PEM form, without a password")
    return partial(jwt.encode, key=jwt.Key.load(key, "RS256"))
