"""Ephemeral messages: those in a group that only one user and the bot can see. A reply to one is ephemeral too."""

import re
import time

from msgspec.structs import replace

from ...domain.value import Json
from ..call import Call, PlatformError, refused
from . import targets
from .bot_api import BotApi

REPLY_WINDOW_SECONDS = 15
"""For this long, Telegram accepts a reply to an ephemeral message. Later ones need an administrator's rights."""

_RECEIVER = "receiver_user_id"
_MESSAGE_ID = "ephemeral_message_id"
_QUERY_ID = "callback_query_id"
_CLICKER = "clicked_by"
_PLATFORM_ID = re.compile(r"ephemeral:(\d+):(\d+)")


def build_message_context(user_id: int, ephemeral_message_id: int, sent_at: float) -> Json:
    return {_RECEIVER: user_id, _MESSAGE_ID: ephemeral_message_id, "reply_until": sent_at + REPLY_WINDOW_SECONDS}


def build_callback_context(user_id: int, callback_query_id: str, *, is_ephemeral: bool) -> Json:
    """Any click permits an ephemeral reply. One on a message that `is_ephemeral` requires it."""
    return {_RECEIVER if is_ephemeral else _CLICKER: user_id, _QUERY_ID: callback_query_id}


def get_receiver_id(call: Call) -> int | None:
    """Return the only user who may see the message, or None for an ordinary one. Raise `PlatformError`."""
    if (user_id := call.intent.body.visible_to) is None:
        return call.reply_context.get(_RECEIVER)
    if not targets.is_user_id(user_id):
        raise refused("not_found", f"visible_to must be a Telegram user id, got {user_id!r}")
    is_own_chat = call.target.id.partition("@")[0] == user_id or call.thread == targets.format_thread(None, user_id)
    if not (is_own_chat or targets.is_shared(call.target)):
        raise refused("permission", f"visible_to is {user_id}, but the private chat {call.target.id} is another user's")
    return None if is_own_chat else int(user_id)


def build_send_fields(call: Call) -> Json | None:
    """Return the fields that restrict a message to one user, or None if it is not ephemeral."""
    if (receiver_id := get_receiver_id(call)) is None:
        return None
    # Their methods ignore the restriction.
    if call.unit.poll is not None:
        raise refused("permission", "an ephemeral message cannot be a poll: the whole group would see it")
    if call.unit.album:
        raise refused("invalid_payload", "an ephemeral message cannot be an album: the whole group would see it")
    parameters: Json = {_RECEIVER: receiver_id}
    context = call.reply_context
    # A fallback omits the reference, which may be why Telegram rejected the first request.
    has_reference = not call.unit.fallback and receiver_id == context.get(_RECEIVER, context.get(_CLICKER))
    if has_reference and _QUERY_ID in context:
        parameters[_QUERY_ID] = context[_QUERY_ID]
    # An older self-hosted server ignores the object, and reads only the deprecated top-level fields.
    fields: Json = {"ephemeral_message_parameters": parameters, **parameters}
    if has_reference and time.time() < context.get("reply_until", 0):
        fields["reply_parameters"] = {_MESSAGE_ID: context[_MESSAGE_ID]}
    return fields


def format_id(receiver_id: int, ephemeral_message_id: int) -> str:
    return f"ephemeral:{receiver_id}:{ephemeral_message_id}"


def parse_id(platform_id: str | None) -> Json | None:
    """Return the fields that identify a message in its chat, or None if it is not ephemeral."""
    match = _PLATFORM_ID.fullmatch(platform_id or "")
    return {_RECEIVER: int(match[1]), _MESSAGE_ID: int(match[2])} if match else None


class ServerSupport:
    """A server from before ephemeral messages ignores their fields, and posts to the whole group."""

    def __init__(self, api: BotApi) -> None:
        self._api, self._is_confirmed = api, False

    async def require(self, call: Call) -> None:
        """Raise `PlatformError` unless the server has ephemeral messages."""
        if self._is_confirmed or _RECEIVER in call.reply_context:
            return
        try:
            await self._api.invoke("deleteEphemeralMessage", {}, object, target=call.target)
        except PlatformError as error:
            if error.failure.http_status == 404:
                raise refused("permission", "the Bot API server at api_url has no ephemeral messages") from None
            if error.failure.http_status != 400:  # A server that has the method rejects the empty request.
                raise PlatformError(replace(error.failure, not_posted=True)) from None
        self._is_confirmed = True
