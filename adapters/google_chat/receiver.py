"""Receives through a webhook, authenticated by a JWT that Google issued for this app."""

from collections.abc import Awaitable, Callable, Sequence

from ...domain.content import Attachment
from ...domain.errors import InvalidConfig
from ...domain.inbound.incoming import Incoming
from ...domain.value import Json
from ..call import refused
from ..http import Http, base_url
from ..receiver import StaticAccountReceiver, WebhookRequest, WebhookResponse
from ..transport.jwt import Verifier
from . import events, pubsub

CHAT_ACCOUNT = "chat@system.gserviceaccount.com"
_ACCOUNT_KEYS = f"https://www.googleapis.com/service_accounts/v1/metadata/x509/{CHAT_ACCOUNT}"
_GOOGLE_KEYS = "https://www.googleapis.com/oauth2/v3/certs"
_GOOGLE_ISSUERS = ("https://accounts.google.com", "accounts.google.com")


class RequestVerifier:
    """Verifies that a request is from Chat or from Pub/Sub. The format of `audience` determines the token type."""

    def __init__(
        self, http: Http, audience: str, add_on_project: str | None, pubsub_email: str | None, keys_url: str | None
    ) -> None:
        is_project_number = audience.isdecimal()
        if not is_project_number:
            base_url(audience, "audience, unless it is a project number,")
        if add_on_project is not None and (is_project_number or not add_on_project.isdecimal()):
            raise InvalidConfig("add_on_project must be a project number, and requires the endpoint URL as audience")
        if pubsub_email is not None and (is_project_number or "@" not in pubsub_email):
            raise InvalidConfig(
                f"pubsub_email must be a service account's address, and requires the endpoint URL as audience; "
                f"got pubsub_email={pubsub_email!r} and audience={audience!r}"
            )
        issuers, url = ([CHAT_ACCOUNT], _ACCOUNT_KEYS) if is_project_number else (_GOOGLE_ISSUERS, _GOOGLE_KEYS)
        self._verifier = Verifier(http, base_url(keys_url or url, "keys_url"), issuers, audience)
        add_on = add_on_project and f"service-{add_on_project}@gcp-sa-gsuiteaddons.iam.gserviceaccount.com"
        self._emails = None if is_project_number else [*filter(None, (add_on or CHAT_ACCOUNT, pubsub_email))]

    async def verify(self, request: WebhookRequest) -> bool:
        if (verified := await self._verifier.verify(request)) is None:
            return False
        # Check the email, because any Google account can get an ID token for any audience.
        claims = verified.claims
        return self._emails is None or (claims.get("email") in self._emails and claims.get("email_verified") is True)


class ChatReceiver(StaticAccountReceiver):
    serves_webhook = True
    ack_response = WebhookResponse(200, b"{}", "application/json")

    def __init__(
        self, account: str, bot_user: str | None, verifier: RequestVerifier, fetch: Callable[[str], Awaitable[bytes]]
    ) -> None:
        self.account_id, self._bot_user, self._verifier, self._fetch = account, bot_user, verifier, fetch

    def translate(self, raw: Json) -> Sequence[Incoming]:
        return pubsub.translate(raw, self._bot_user) if pubsub.is_push(raw) else [events.translate(raw, self._bot_user)]

    async def verify(self, request: WebhookRequest) -> bool:
        return await self._verifier.verify(request)

    async def download(self, attachment: Attachment) -> bytes:
        if not (name := (attachment.reference or {}).get("resourceName")):
            raise refused("permission", "a Chat app cannot read a file that is stored in Drive")
        return await self._fetch(name)
