"""The Helix client, with a user access token, and the classification of its errors."""

import time
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from ...domain.failure import Failure
from ...domain.value import Json
from ..call import Call, PlatformError, refused
from ..http import Http, Response
from ..support.redaction import Secrets
from ..transport.token_cache import AccessToken, Grant

VALIDATE_SECONDS = 3600.0  # Twitch requires hourly validation of a token in use.
CHAT_WINDOW_SECONDS = 30.0


class _TokenResponse(Struct):
    access_token: str
    refresh_token: str


class User(Struct):
    user_id: str
    login: str
    expires_in: float
    scopes: list[str] | None = None


class Helix:
    user: User  # Set when the first token is validated.

    def __init__(self, http: Http, secrets: Secrets, api_url: URL, auth_url: URL, credentials: dict[str, str]) -> None:
        self.http, self._secrets = http, secrets
        self._api_url, self._auth_url, self._credentials = api_url, auth_url, credentials
        self._token = AccessToken(self._refresh_token, secrets)

    async def validate(self) -> User:
        return await self._token.call_with_token(self._validate)

    async def post(self, path: str, build_body: Callable[[User], Json], call: Call | None = None) -> Response:
        """POST the JSON that `build_body` returns for the token's user. Raise `PlatformError` for an error status."""

        async def send(token: str) -> Response:
            headers = {"Authorization": f"Bearer {token}", "Client-Id": self._credentials["client_id"]}
            url = self._api_url / path
            response = await self.http.request("POST", url, call=call, headers=headers, json=build_body(self.user))
            if not response.ok:
                raise PlatformError(_classify_error(response))
            return response

        return await self._token.call_with_token(send, call)

    async def _validate(self, token: str) -> User:
        headers = {"Authorization": f"OAuth {token}"}
        self.user = (await self.http.request("GET", self._auth_url / "validate", headers=headers)).json(User)
        return self.user

    async def _refresh_token(self) -> Grant:
        form = self._credentials | {"grant_type": "refresh_token"}
        response = await self.http.request("POST", self._auth_url / "token", form=form)
        if response.status in (400, 403):
            raise refused("auth", response.failure().detail)
        tokens = response.json(_TokenResponse)
        self._secrets.add(tokens.access_token)
        self._secrets.add(tokens.refresh_token)
        self._credentials["refresh_token"] = tokens.refresh_token
        user = await self._validate(tokens.access_token)
        return Grant(tokens.access_token, min(user.expires_in, VALIDATE_SECONDS))


def _classify_error(response: Response) -> Failure:
    failure = response.failure()
    if response.status == 429:
        # The headers describe the API's token bucket. If that is not empty, the chat rate limit was exceeded.
        reset = response.headers.get("Ratelimit-Reset", "")
        is_empty = response.headers.get("Ratelimit-Remaining") == "0" and reset.isdecimal()
        return replace(failure, retry_after=max(1.0, int(reset) - time.time()) if is_empty else CHAT_WINDOW_SECONDS)
    if response.status == 400 and "broadcaster_id" in failure.detail:
        return replace(failure, kind="not_found")
    return failure
