"""Authentication: bearer tokens, and the browser sessions that are created from them."""

import logging
import re
import secrets
import time
from collections.abc import Callable, Collection, Mapping
from hashlib import sha256
from typing import NamedTuple

from ...domain.errors import InvalidConfig
from ...messages.config import TokenSettings

TOKENS_VARIABLE = "SENDLEDGER_TOKENS"
READ_TOKENS_VARIABLE = "SENDLEDGER_READ_TOKENS"
MIN_TOKEN_LENGTH = 20
SESSION_SECONDS = 12 * 3600
MAX_SESSIONS = 1000

_NAME_PATTERN = re.compile(r"[\w.@-]{1,64}")
_SECRET_PATTERN = re.compile(rf"[!-~]{{{MIN_TOKEN_LENGTH},}}")
_ENTRY_PATTERN = re.compile(f"({_NAME_PATTERN.pattern}):({_SECRET_PATTERN.pattern})")

log = logging.getLogger("sendledger")


class Principal(NamedTuple):
    name: str
    can_write: bool
    channels: frozenset[str] | None = None
    """The only channels that it can read and change. None for all."""


class Session(NamedTuple):
    principal: Principal
    csrf_token: str
    """Included in every form. Other origins cannot read it."""
    expires_at: float
    draft: Mapping[str, str]
    """The fields of a Send form that was submitted after the previous session had ended."""


def parse_tokens(environment: Mapping[str, str]) -> dict[str, Principal]:
    tokens: dict[str, Principal] = {}
    for variable, can_write in ((TOKENS_VARIABLE, True), (READ_TOKENS_VARIABLE, False)):
        for number, entry in enumerate(environment.get(variable, "").replace(",", " ").split(), 1):
            if (match := _ENTRY_PATTERN.fullmatch(entry)) is None:
                raise InvalidConfig(
                    f"{variable}: entry {number} is not name:token, with a token of {MIN_TOKEN_LENGTH} or more "
                    "ASCII characters"
                )
            if match[2] in tokens:
                raise InvalidConfig(f"{variable}: entry {number} repeats a token, so the actor would be ambiguous")
            tokens[match[2]] = Principal(match[1], can_write)
    return tokens


def resolve_tokens(settings: Mapping[str, TokenSettings], others: Mapping[str, Principal]) -> dict[str, Principal]:
    """Return the tokens of `settings` and `others`. An invalid one is logged and omitted, so it affects no other."""
    tokens, repeated_secrets = dict[str, Principal](), set[str]()
    for name, token in settings.items():
        try:
            if not _NAME_PATTERN.fullmatch(name):
                raise InvalidConfig("the name must have 1 to 64 letters, digits or characters of _.@-")
            if not _SECRET_PATTERN.fullmatch(secret := token.read_secret()):
                raise InvalidConfig(f"the token must have {MIN_TOKEN_LENGTH} or more ASCII characters, and no space")
            if (owner := tokens.get(secret) or others.get(secret)) is not None:
                repeated_secrets.add(secret)
                raise InvalidConfig(f"the token equals that of {owner.name}, which is disabled too")
            tokens[secret] = Principal(name, not token.read_only, token.channels)
        except InvalidConfig as error:
            log.error("tokens.%s: disabled until its configuration is corrected: %s", name, error)
    return {
        secret: principal for secret, principal in (*others.items(), *tokens.items()) if secret not in repeated_secrets
    }


def generate_secret() -> str:
    return secrets.token_urlsafe(24)


def compare_secrets(actual: str, expected: str) -> bool:
    return secrets.compare_digest(_hash_secret(actual), _hash_secret(expected))


class Authenticator:
    """Secrets are looked up by digest, so lookup time reveals nothing about them."""

    def __init__(self, tokens: Mapping[str, Principal]) -> None:
        self.revocation_listeners: list[Callable[[Collection[Principal]], None]] = []
        self._principals: dict[bytes, Principal] = {}
        self._sessions: dict[bytes, Session] = {}
        self.replace_tokens(tokens)

    def replace_tokens(self, tokens: Mapping[str, Principal]) -> None:
        """Also end the sessions of each token that was removed or changed, and notify `revocation_listeners`."""
        principals = {_hash_secret(token): principal for token, principal in tokens.items()}
        revoked = {principal for digest, principal in self._principals.items() if principals.get(digest) != principal}
        self._principals = principals
        self._sessions = {digest: item for digest, item in self._sessions.items() if item.principal not in revoked}
        for listener in self.revocation_listeners:
            listener(revoked)

    def find_principal(self, token: str) -> Principal | None:
        return self._principals.get(_hash_secret(token.strip()))

    def create_session(self, principal: Principal, draft: Mapping[str, str]) -> str:
        """Create a session and return its cookie value. The browser never stores the token itself."""
        if len(self._sessions) >= MAX_SESSIONS:
            del self._sessions[next(iter(self._sessions))]
        cookie = generate_secret()
        self._sessions[_hash_secret(cookie)] = Session(
            principal, generate_secret(), time.time() + SESSION_SECONDS, draft
        )
        return cookie

    def find_session(self, cookie: str) -> Session | None:
        session = self._sessions.get(_hash_secret(cookie))
        return session if session is not None and time.time() < session.expires_at else None

    def delete_session(self, cookie: str) -> None:
        self._sessions.pop(_hash_secret(cookie), None)


def _hash_secret(secret: str) -> bytes:
    return sha256(secret.encode(errors="replace")).digest()
