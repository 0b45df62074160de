"""Replaces the dialect's mention placeholders with usernames."""

import re

from ..call import Call, suppress_failures
from .api import RestApi
from .dialect import MENTION_PLACEHOLDER
from .payloads import User

_ZERO_WIDTH_SPACE = "\u200b"
_ADJACENT_NAME = re.compile(r"[._:-]*[^\W_]")


async def resolve_mentions(api: RestApi, call: Call) -> str:
    """Return the text of `call.unit`. The id of an unknown user is shown, and notifies nobody."""
    text = call.unit.text
    if not (user_ids := set(MENTION_PLACEHOLDER.findall(text))):
        return text
    usernames: dict[str, str] = {}
    for user_id in user_ids:
        await call.wait_for_account_rate()
        with suppress_failures("not_found", "permission"):
            usernames[user_id] = (await api.get(User, "users", user_id)).username

    def format_mention(match: re.Match[str]) -> str:
        # The server would read adjacent letters as part of the name.
        prefix = _ZERO_WIDTH_SPACE * text[match.start() - 1 : match.start()].isalnum()
        suffix = _ZERO_WIDTH_SPACE * bool(_ADJACENT_NAME.match(text, match.end()))
        return f"{prefix}@{usernames.get(match[1]) or _ZERO_WIDTH_SPACE + match[1]}{suffix}"

    return MENTION_PLACEHOLDER.sub(format_mention, text)
