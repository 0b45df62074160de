"""The Bot Connector API client."""

from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ...domain.value import Json
from ..call import Call, PlatformError, refused, suppress_failures
from ..support.message_metadata import before_posting
from ..transport.foreign_responses import match_any, match_json_fields
from ..transport.oauth import OAUTH_ERROR_FORMAT, OAuthClient
from .dialect import USER_ID
from .reactions import format_reaction_id
from .targets import format_conversation_id

ERROR_FORMAT = match_any(
    match_json_fields(error=dict),
    match_json_fields(errorCode=int),  # The user has blocked or removed the bot.
    lambda body: b"Authorization has been denied for this request" in body,
    OAUTH_ERROR_FORMAT,
)


class ResourceResponse(Struct):
    id: str | None = None
    error: Json | None = None
    """Set, with HTTP 202, if a stream update was dropped."""


class Connector:
    def __init__(self, client: OAuthClient, api_url: URL, bot_id: str) -> None:
        self.client, self.bot_id, self._api_url = client, bot_id, api_url

    async def post(
        self, target: Target, thread: str | None, activity: Json, call: Call | None = None
    ) -> ResourceResponse:
        return await self._request("POST", target, thread, call, activity)

    async def post_private(self, call: Call, activity: Json, viewer_id: str) -> ResourceResponse:
        """Post `activity` so that only the user `viewer_id` sees it."""
        if call.target.kind != "direct":
            targeted = activity | {"recipient": {"id": viewer_id, "isTargeted": True}}
            return await self._request("POST", call.target, call.thread, call, targeted, is_targeted=True)
        if not USER_ID.fullmatch(viewer_id):
            raise refused("invalid_payload", f"visible_to must be a Teams user id, got {viewer_id!r}")
        # A personal chat has no targeted messages, so it must be the viewer's own.
        with before_posting(call):
            await self.client.request("GET", self._get_url(call.target, call.target.id, "members", viewer_id))
        return await self.post(call.target, call.thread, activity, call)

    async def put(self, call: Call, subject: ReceiptPart, activity: Json) -> None:
        await self._request("PUT", call.target, subject.thread, call, activity, subject.platform_id or "")

    async def delete(self, call: Call, subject: ReceiptPart) -> None:
        with suppress_failures("not_found"):
            await self._request("DELETE", call.target, subject.thread, call, None, subject.platform_id or "")

    async def request_reaction(self, method: str, call: Call, subject: ReceiptPart, emoji: str) -> None:
        """Add the reaction with the `method` PUT, or remove it with DELETE. Both are idempotent."""
        if (reaction_id := format_reaction_id(emoji)) is None:
            raise refused("invalid_payload", f"emoji {emoji!r} has no known Teams reaction id: pass the id instead")
        path = subject.platform_id or "", "reactions", reaction_id
        try:
            await self._request(method, call.target, subject.thread, call, None, *path)
        except PlatformError as error:
            if error.failure.kind != "rate_limit":
                raise
            # Reactions have their own limit of 2 per second, in all chats together.
            raise PlatformError(replace(error.failure, is_method_scoped=True, is_scope_uncertain=False)) from None

    def _get_url(self, target: Target, *path: str) -> URL:
        # Only a verified activity sets `native_channel`. An address cannot.
        service = URL(target.native_channel) if target.native_channel else self._api_url
        return service.joinpath("v3", "conversations", *path)

    async def _request(
        self,
        method: str,
        target: Target,
        thread: str | None,
        call: Call | None,
        activity: Json | None,
        *path: str,
        is_targeted: bool = False,
    ) -> ResourceResponse:
        conversation = format_conversation_id(target, thread)
        url = self._get_url(target, conversation, "activities", *path)
        if is_targeted:
            url = url.with_query(isTargetedActivity="true")
        body = activity and {**activity, "from": {"id": self.bot_id}, "conversation": {"id": conversation}}
        try:
            response = await self.client.request(method, url, call=call, json=body)
        except PlatformError as error:
            if error.failure.detail.startswith("HTTP 412"):
                # Concurrent writes to one conversation. Microsoft does not document whether this one took effect.
                raise PlatformError(replace(error.failure, kind="transient", not_posted=False)) from None
            raise
        return response.parse(ResourceResponse) or ResourceResponse()
