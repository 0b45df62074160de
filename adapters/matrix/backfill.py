"""Fetches a room's new events: it fills timeline gaps, and skips the history from before the bot's invitation."""

from collections.abc import AsyncIterator
from functools import partial

from ...domain.value import Json
from ..call import suppress_failures
from ..support.paging import Retry
from .api import Homeserver
from .events import POLL_TYPES

MEMBER = "m.room.member"
TYPES = ["m.room.message", "m.room.encrypted", "m.sticker", "m.reaction", *POLL_TYPES, MEMBER]


def list_member_events(update: Json) -> list[Json]:
    sections = (update.get(name, {}).get("events", ()) for name in ("state", "timeline", "invite_state"))
    return [event for events in sections for event in events if event.get("type") == MEMBER]


async def fetch_new_events(
    server: Homeserver, room: str, update: Json, since: str, until: str, retry: Retry
) -> AsyncIterator[list[Json]]:
    """Yield pages, oldest first."""
    user_id = (await server.get_identity()).user_id
    timeline = update.get("timeline", {})
    has_own_change = any(event.get("state_key") == user_id for event in list_member_events(update))
    if has_own_change and (start := await retry(partial(_find_join_token, server, room, user_id, since, until))):
        # The timeline of a newly joined room includes its history.
        async for page in server.paginate_events(room, {"types": TYPES}, start, until, retry):
            yield page
        return
    if timeline.get("limited"):
        end = timeline.get("prev_batch", until)
        async for page in server.paginate_events(room, {"types": TYPES}, since, end, retry):
            yield page
    yield timeline.get("events", [])


async def _find_join_token(server: Homeserver, room: str, user_id: str, since: str, until: str) -> str | None:
    """If the bot has just joined, return the token of its invitation, because users write right after inviting."""
    pages = server.paginate_events(room, {"types": [MEMBER], "senders": [user_id]}, since, until)
    for event in [event async for page in pages for event in page]:
        unsigned = event.get("unsigned", {})
        previous = unsigned.get("prev_content", {}).get("membership")
        if event.get("state_key") != user_id or event["content"].get("membership") != "join" or previous == "join":
            continue
        if previous == "invite" and "replaces_state" in unsigned:
            with suppress_failures("permission", "not_found"):
                return await server.get_token_before(room, unsigned["replaces_state"])
        return await server.get_token_before(room, event["event_id"])
    return None
