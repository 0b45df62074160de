"""Adds and removes reactions. Mattermost knows an emoji by some of its short names, so each of them is tried."""

import re

from ..call import Call, refused, suppress_failures
from ..support.emoji_names import find_emoji, list_short_names
from ..support.message_metadata import before_posting
from .api import RestApi

_VALID_NAME = re.compile(r"[a-z0-9_+-]{1,64}")
_SKIN_TONES = ("light", "medium_light", "medium", "medium_dark", "dark")
_SKIN_TONE_SUFFIX = re.compile(rf"_({'|'.join(_SKIN_TONES)})_skin_tone$")


def decode_emoji(name: str) -> str:
    """Return the Unicode emoji for `name`, or `name` itself for a custom emoji."""
    return find_emoji(_SKIN_TONE_SUFFIX.sub(lambda tone: f"::skin-tone-{_SKIN_TONES.index(tone[1]) + 2}", name)) or name


async def add_reaction(api: RestApi, call: Call, post_id: str, emoji: str) -> None:
    with before_posting(call):
        user_id = (await api.get_current_user()).id
    for name in _list_names(emoji):
        with suppress_failures("invalid_payload"):
            reaction = {"user_id": user_id, "post_id": post_id, "emoji_name": name}
            await api.request("POST", api.build_url("reactions"), object, call=call, json=reaction)
            return
        await call.wait_for_account_rate()
    raise refused("invalid_payload", f"Mattermost has no emoji {emoji!r}")


async def remove_reaction(api: RestApi, call: Call, post_id: str, emoji: str) -> None:
    """The server accepts the removal of an absent reaction, whatever its name."""
    for index, name in enumerate(_list_names(emoji)):
        if index:
            await call.wait_for_account_rate()
        with suppress_failures("not_found"):
            await api.request(
                "DELETE", api.build_url("users", "me", "posts", post_id, "reactions", name), object, call=call
            )


def _list_names(emoji: str) -> list[str]:
    return [name for name in map(str.lower, list_short_names(emoji)) if _VALID_NAME.fullmatch(name)]
