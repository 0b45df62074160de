"""The bot's reactions. They are never encrypted, because the server must read a relation and it has all the data."""

from secrets import token_hex

from ..call import Call, PlatformError
from .api import Homeserver
from .events import parse_relation
from .requests import RELATION


async def add_reaction(server: Homeserver, call: Call, event_id: str, emoji: str) -> None:
    content = {RELATION: {"rel_type": "m.annotation", "event_id": event_id, "key": emoji}}
    try:
        await server.request("PUT", "rooms", call.target.id, "send", "m.reaction", call.key, body=content, call=call)
    except PlatformError as error:
        if "M_DUPLICATE_ANNOTATION" not in error.failure.detail:
            raise


async def remove_reaction(server: Homeserver, call: Call, event_id: str, emoji: str) -> None:
    """Redact the bot's annotations with `emoji`. They are looked up, so another process can have added them."""
    call.mark_not_written()
    user_id = (await server.get_identity()).user_id
    for event in await server.list_reactions(call.target.id, event_id):
        if event["sender"] == user_id and _is_same_emoji(parse_relation(event).key or "", emoji):
            await server.redact(call, event["event_id"], token_hex(16))


def _is_same_emoji(first: str, second: str) -> bool:
    """Compare without the emoji presentation selector, which clients add or omit."""
    return first.replace("\ufe0f", "") == second.replace("\ufe0f", "")
