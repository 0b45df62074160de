"""Protects the short-lived credentials that arrive with an event, and that a reply needs after a restart.

AES-SIV needs no random nonce, so a redelivered event has the same ciphertext.
"""

import hmac
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Awaitable

from msgspec.structs import replace
lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from ..call import PlatformError
from .redaction import Secrets


class CredentialCipher:
    """Encrypts a credential for `Incoming.context`, so that it is useless to a reader of the ledger."""

    def __init__(self, bot_token: str) -> None:
        self._key = hmac.digest(bot_token.encode(), b"sendledger credential", "sha512")

    def encrypt(self, credential: str) -> str:
        """Return `credential` encrypted, as URL-safe base64."""
        return urlsafe_b64encode(AESSIV(self._key).encrypt(credential.encode(), None)).decode()

    def decrypt(self, encrypted: str) -> str | None:
        """Return the credential, or None if `encrypted` was altered or was encrypted with another bot token."""
        try:
            return AESSIV(self._key).decrypt(urlsafe_b64decode(encrypted), None).decode()
        except ValueError, InvalidTag:
            return None


async def redact_failure[T](credential: str, request: Awaitable[T]) -> T:
    """Await `request`, and remove `credential` from its `PlatformError`. An error page can quote the request's path."""
    try:
        return await request
    except PlatformError as error:
        redacted = type(error)(replace(error.failure, detail=Secrets([credential]).redact(error.failure.detail)))
    raise redacted  # Outside the handler, so that it has no `__context__`.
