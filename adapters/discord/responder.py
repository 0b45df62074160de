"""Answers interactions through their webhook, which needs no permission in the channel.

A command is deferred publicly. Its first reply is an edit of that pending response, so a retry is idempotent. Later
replies are follow-ups, which have no nonce, so one with an unknown outcome is reconciled and never retried.

A response's visibility is fixed, and a follow-up to a pending response would become that response. An ephemeral reply
therefore resolves and deletes the pending response first. So does a reply with a mention, because an edit notifies
nobody.

Discord has no conditional edit, so a call claims the pending response in the ledger before it changes it. Any other
call is retried until the response is resolved, or the claim has ended.
"""

import asyncio
import time
from contextlib import suppress
from typing import Any
from urllib.parse import quote
from weakref import WeakValueDictionary

from ...domain.failure import Failure
from ...domain.receipt import ReceiptPart
from ...domain.value import Json
from ..call import Call, Claims, PlatformError, refused
from ..http import Response
from ..receiver import find_id
from ..support.bounded_cache import put_bounded
from ..support.credentials import CredentialCipher, redact_failure
from . import requests
from .api import RestApi, mark_not_posted
from .errors import InteractionUnavailable, UnknownMessage
from .interactions import COMMAND, COMPONENT, MODAL_SUBMIT, Interaction, create_receipt
from .payloads import LOADING, Message, PartialMessage, is_snowflake

PLACEHOLDER = "\u200b"
"""The content of a response that is about to be deleted."""

_ORIGINAL = "/messages/@original"
_DEFERRED_RESPONSE, _DEFERRED_UPDATE = 5, 6
_CALLBACK_TIMEOUT_SECONDS = 3.0
_DELETION_OWNER = "deletion"
"""All calls that delete a pending response share one claim, because their requests commute."""
_UNAVAILABLE = Failure("not_found", "the message has no valid interaction token", not_posted=True)


def is_pending(message: Message) -> bool:
    return bool(message.flags & LOADING) or message.content == PLACEHOLDER


def prefers_interaction(call: Call, interaction: Interaction) -> bool:
    """Return False if an ordinary message is tried first: it has a nonce, and can reference another message."""
    is_answer = interaction.has_response and call.reply_to is None and call.intent.send_at is None
    return is_answer or call.intent.body.visible_to is not None


class Responder:
    def __init__(self, api: RestApi, bot_token: str) -> None:
        self._api = api
        self._cipher = CredentialCipher(bot_token)
        self._deferred_ids: dict[str, None] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        """By interaction id. Calls in one process wait here, which is faster than a retry after a failed claim."""

    def parse_dispatch(self, raw: Json) -> Interaction | None:
        """Return the interaction in `raw` if it is one that can be answered. Does not raise."""
        if raw.get("t") != "INTERACTION_CREATE" or not (token := find_id(raw, "d.token")):
            return None
        ids = [
            find_id(raw, *paths) or "" for paths in (["d.id"], ["d.application_id"], ["d.member.user.id", "d.user.id"])
        ]
        id, application_id, user_id = ids
        message_id = find_id(raw, "d.message.id")
        is_valid = all(map(is_snowflake, [*ids, message_id or id]))
        if not is_valid or raw["d"].get("type") not in (COMMAND, COMPONENT, MODAL_SUBMIT):
            return None
        return Interaction(id, application_id, self._cipher.encrypt(token), user_id, message_id)

    async def defer(self, interaction: Interaction) -> None:
        """Send the initial response, unless this process has sent it."""
        if interaction.id not in self._deferred_ids:
            fields = {"type": _DEFERRED_RESPONSE if interaction.has_response else _DEFERRED_UPDATE}
            await self._request("POST", interaction, "/callback", fields=fields, timeout=_CALLBACK_TIMEOUT_SECONDS)
            put_bounded(self._deferred_ids, interaction.id, None)

    async def send(self, call: Call, interaction: Interaction) -> ReceiptPart:
        """Raises `InteractionUnavailable` if the unit was not posted, and can be sent as an ordinary message."""
        is_public, is_valid = call.intent.body.visible_to is None, time.time() < interaction.expires_at
        claims = call.services
        assert claims is not None
        async with self._locks.setdefault(interaction.id, asyncio.Lock()):
            with mark_not_posted():
                has_pending_response = is_valid and await self._has_pending_response(interaction)
            can_replace = has_pending_response and is_public and not requests.has_notifying_mention(call)
            if can_replace and await claims.try_claim(interaction.id, call.key):
                with suppress(UnknownMessage):  # A moderator has just deleted it.
                    return await self._replace_response(call, interaction, claims)
            if call.is_possibly_sent and call.first_attempt_at < interaction.expires_at:
                raise refused("unknown", "an answer to an interaction has no nonce, so it cannot be retried")
            if not is_valid:
                raise InteractionUnavailable(_UNAVAILABLE)
            if has_pending_response:
                with mark_not_posted():
                    await self._resolve_and_delete_response(interaction, claims)
            return await self._post("POST", "", call, interaction, requests.build_followup_request(call))

    async def revise_message(self, method: str, call: Call, subject: ReceiptPart, fields: Json | None) -> None:
        """Edit or delete `subject` by the token of a click on it or of its own interaction."""
        click, source = Interaction.from_context(call.reply_context), Interaction.from_context(subject.raw)
        is_clicked = click is not None and click.message_id == subject.platform_id
        interaction, path = (click, _ORIGINAL) if is_clicked else (source, f"/messages/{subject.platform_id}")
        if interaction is None or time.time() >= interaction.expires_at:
            raise InteractionUnavailable(_UNAVAILABLE)
        await self._request(method, interaction, path, fields=fields, call=call)

    async def fetch_original(self, interaction: Interaction) -> Message | None:
        """Return the response, or None if there is none, it is deleted or the token is invalid."""
        if interaction.has_response:
            with suppress(UnknownMessage, InteractionUnavailable):
                return (await self._request("GET", interaction, _ORIGINAL)).json(Message)
        return None

    async def delete_pending_response(self, interaction: Interaction, claims: Claims) -> None:
        async with self._locks.setdefault(interaction.id, asyncio.Lock()):
            if await self._has_pending_response(interaction):
                await self._resolve_and_delete_response(interaction, claims)

    async def _has_pending_response(self, interaction: Interaction) -> bool:
        original = await self.fetch_original(interaction)
        return original is not None and is_pending(original)

    async def _replace_response(self, call: Call, interaction: Interaction, claims: Claims) -> ReceiptPart:
        try:
            return await self._post("PATCH", _ORIGINAL, call, interaction, requests.build_content(call))
        except PlatformError as error:
            if not (error.failure.is_ambiguous or call.is_possibly_sent):
                await claims.release_claim(interaction.id, call.key)
            raise

    async def _resolve_and_delete_response(self, interaction: Interaction, claims: Claims) -> None:
        """Discord documents that a follow-up is a new message only after the response is resolved, hence the edit."""
        if not await claims.try_claim(interaction.id, _DELETION_OWNER):
            raise refused("transient", f"another reply has claimed the response to interaction {interaction.id}")
        with suppress(UnknownMessage):
            await self._request("PATCH", interaction, _ORIGINAL, fields={"content": PLACEHOLDER})
            await self._request("DELETE", interaction, _ORIGINAL)

    async def _post(self, method: str, path: str, call: Call, interaction: Interaction, fields: Json) -> ReceiptPart:
        response = await self._request(method, interaction, path, call=call, **await requests.build_body(call, fields))
        return create_receipt(call, response.json(PartialMessage), interaction)

    async def _request(self, method: str, interaction: Interaction, path: str, **options: Any) -> Response:
        if (token := self._cipher.decrypt(interaction.encrypted_token)) is None:  # The bot token has been reset.
            raise InteractionUnavailable(_UNAVAILABLE)
        prefix = f"/interactions/{interaction.id}" if path == "/callback" else f"/webhooks/{interaction.application_id}"
        url_path = f"{prefix}/{quote(token, safe='')}{path}"
        return await redact_failure(token, self._api.request(method, url_path, **options))
