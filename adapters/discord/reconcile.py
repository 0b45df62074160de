"""Reconciles an unknown outcome against a channel's history.

History omits the nonce. A match is therefore a message by this bot with the same content, created after the first
attempt, that belongs to no receipt and could not belong to a concurrent send.
"""

import re
from collections.abc import Callable
from functools import reduce
from operator import or_

from msgspec import Struct

from ...domain.batch import Unit
from ...domain.receipt import Verdict
from ..call import Call, ReceiptLookup
from ..http import parse_server_time
from .api import PAGE_SIZE, RestApi
from .interactions import Interaction, create_receipt, find_interaction
from .payloads import Channel, Message, Role, Snowflake, get_snowflake_time
from .responder import Responder, is_pending, prefers_interaction

MAX_PAGES = 50
CLOCK_SKEW_SECONDS = 1.0
"""The tolerated clock difference between Discord's own servers."""

_DEFAULT, _REPLY = 0, 19
_ADMINISTRATOR = 1 << 3
_VIEW_AND_READ_HISTORY = 1 << 10 | 1 << 16
_CONNECT = 1 << 20
_THREAD_TYPES, _VOICE_TYPES = (10, 11, 12), (2, 13)


async def reconcile_unit(api: RestApi, responder: Responder, call: Call, channel: str) -> Verdict:
    lookup, interaction = call.receipt_lookup, find_interaction(call)
    assert lookup is not None
    if interaction is None or call.first_attempt_at >= interaction.expires_at:
        return await _search_history(api, call, lookup, channel, None)
    if call.intent.body.visible_to is not None:
        return Verdict("unresolved", detail="Discord has no history of ephemeral messages", is_final=True)
    # The response can be read without access to the channel.
    if original := await responder.fetch_original(interaction):
        if is_pending(original) and prefers_interaction(call, interaction):
            return Verdict("not_sent")
        verdict = await _decide_verdict(call, lookup, [original], 0.0, interaction)
        if verdict.outcome == "sent":
            return verdict
    return await _search_history(api, call, lookup, channel, interaction)


async def _search_history(
    api: RestApi, call: Call, lookup: ReceiptLookup, channel: str, interaction: Interaction | None
) -> Verdict:
    bot_id = (await api.get_current_user()).id
    response = await api.get_messages(channel, None)
    # The first attempt's time on Discord's clock. If the local clock was set back, `call.first_attempt_at` is earlier.
    server_time = parse_server_time(response.headers.get("Date"))
    attempt_time = server_time - (lookup.now() - call.first_attempt_at) - CLOCK_SKEW_SECONDS
    earliest = min(attempt_time, call.first_attempt_at - CLOCK_SKEW_SECONDS)
    # The response to an interaction is created before the attempt that gives it its content.
    search_start = earliest if interaction is None else min(earliest, get_snowflake_time(interaction.id))
    page, before = response.json(list[Message]), None
    own_messages: list[Message] = []
    for _ in range(MAX_PAGES):
        if not page:
            if not await _can_read_history(api, channel):
                return Verdict("unresolved", detail=f"the bot lacks Read Message History in channel {channel}")
            page = (await api.get_messages(channel, before)).json(list[Message])  # In case it was just granted.
        own_messages += [
            message
            for message in page
            if _is_answer_to(interaction, message)
            or (_is_authored_by(bot_id, message) and message.created_at >= earliest)
        ]
        if len(page) < PAGE_SIZE or page[-1].created_at < search_start:
            return await _decide_verdict(call, lookup, own_messages, attempt_time, interaction)
        before = page[-1].id
        page = (await api.get_messages(channel, before)).json(list[Message])
    return Verdict("unresolved", detail=f"more than {MAX_PAGES * PAGE_SIZE} messages follow the first attempt")


async def _decide_verdict(
    call: Call, lookup: ReceiptLookup, messages: list[Message], attempt_time: float, interaction: Interaction | None
) -> Verdict:
    previous_ids = {part.platform_id for part in call.previous_parts}
    # Discord can strip characters, so candidates are compared by letters and digits only.
    similar = [
        message for message in messages if not is_pending(message) and _is_match(call.unit, message, _keep_alphanumeric)
    ]
    if not (candidates := [message for message in similar if message.id not in previous_ids]):
        return Verdict("not_sent")
    if (matches := await lookup.find_matches(call, [message.id for message in candidates])) is None:
        return Verdict("unresolved", detail="a message matches, but a direct send has no receipts to attribute it")
    match [message for message in candidates if message.id not in matches.receipted]:
        case []:
            return Verdict("not_sent")
        case [candidate] if _is_match(call.unit, candidate, str.strip):
            is_answer = _is_answer_to(interaction, candidate)
            is_contested = any(_is_match(unit, candidate, _keep_alphanumeric) for unit in matches.concurrent_units)
            if (is_answer or candidate.created_at >= attempt_time) and not is_contested:
                return Verdict("sent", (create_receipt(call, candidate, interaction if is_answer else None),))
    return Verdict("unresolved", detail=f"{len(candidates)} message(s) match, but none is attributable to this attempt")


def _is_answer_to(interaction: Interaction | None, message: Message) -> bool:
    metadata = message.interaction_metadata
    return interaction is not None and metadata is not None and metadata.id == interaction.id


def _is_authored_by(bot_id: str, message: Message) -> bool:
    return message.author.id == bot_id and message.webhook_id is None and message.type in (_DEFAULT, _REPLY)


def _is_match(unit: Unit, message: Message, normalize: Callable[[str], str]) -> bool:
    """Compares only the presence of an attachment, because Discord renames files and re-encodes images."""
    return normalize(unit.text) == normalize(message.content) and bool(unit.attachment) == bool(message.attachments)


def _keep_alphanumeric(text: str) -> str:
    return re.sub(r"[\W_]+", "", text)


class _Member(Struct):
    roles: frozenset[Snowflake]


async def _can_read_history(api: RestApi, channel_id: str) -> bool:
    """Compute the bot's permissions. Without Read Message History, Discord returns an empty list and no error."""
    channel = await api.get(f"/channels/{channel_id}", Channel)
    if (guild_id := channel.guild_id) is None:
        return True
    if channel.type in _THREAD_TYPES:
        channel = await api.get(f"/channels/{channel.parent_id}", Channel)
    bot_id = (await api.get_current_user()).id
    role_ids = (await api.get(f"/guilds/{guild_id}/members/{bot_id}", _Member)).roles
    roles = await api.get(f"/guilds/{guild_id}/roles", list[Role])
    # The id of the @everyone role is the guild's id.
    permissions = reduce(or_, (int(role.permissions) for role in roles if role.id in {guild_id, *role_ids}), 0)
    if permissions & _ADMINISTRATOR:
        return True
    for subject_ids in {guild_id}, role_ids, {bot_id}:
        overwrites = [overwrite for overwrite in channel.permission_overwrites if overwrite.id in subject_ids]
        permissions &= ~reduce(or_, (int(overwrite.deny) for overwrite in overwrites), 0)
        permissions |= reduce(or_, (int(overwrite.allow) for overwrite in overwrites), 0)
    required = _VIEW_AND_READ_HISTORY | (_CONNECT if channel.type in _VOICE_TYPES else 0)
    return permissions & required == required
