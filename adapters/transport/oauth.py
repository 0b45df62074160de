"""Calls an API with a bearer token that an OAuth 2 token endpoint grants."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct
from yarl import URL

from ..call import Call, PlatformError, refused
from ..http import Http, Response
from ..support.redaction import Secrets
from .foreign_responses import match_json_type
from .token_cache import AccessToken, Grant


class _TokenResponse(Struct):
    access_token: str
    expires_in: float


class _TokenError(Struct):
    error: Annotated[str, Meta(pattern=r"^[a-z]+(_[a-z]+)+$")]


OAUTH_ERROR_FORMAT = match_json_type(_TokenError)
"""A token endpoint's error, such as `invalid_grant` (RFC 6749, section 5.2)."""


def parse_grant(response: Response) -> Grant:
    """Return the token in a token endpoint's `response`, or raise `PlatformError`."""
    token = response.json(_TokenResponse)
    return Grant(token.access_token, token.expires_in)


class OAuthClient:
    def __init__(self, http: Http, secrets: Secrets, token_url: URL, form: Callable[[], Mapping[str, str]]) -> None:
        """`form` returns the fields to post to `token_url`. Each token is added to `secrets`."""
        self._http, self._token_url, self._build_form = http, token_url, form
        self._token = AccessToken(self.fetch_grant, secrets)

    async def fetch_grant(self) -> Grant:
        """Fetch a new token. Raise `PlatformError`, of kind `auth` if the credentials are rejected."""
        response = await self._http.request("POST", self._token_url, form=self._build_form())
        # OAuth rejects most invalid credentials with 400.
        if response.status in (400, 401, 403):
            raise refused("auth", response.failure().detail)
        return parse_grant(response)

    async def request(self, method: str, url: URL, *, call: Call | None = None, **options: Any) -> Response:
        """Like `Http.request` with `options`, but add the token, and raise `PlatformError` for an error status."""

        async def send_request(token: str) -> Response:
            headers = {"Authorization": f"Bearer {token}"}
            response = await self._http.request(method, url, call=call, headers=headers, **options)
            if not response.ok:
                # Teams and Google Chat both have limits per chat and per account.
                raise PlatformError(response.failure().mark_scope_uncertain())
            return response

        return await self._token.call_with_token(send_request, call)
