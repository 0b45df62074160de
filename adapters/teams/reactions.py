"""Converts between Unicode emoji and Teams' reaction ids."""

import re
import unicodedata

from ..support.emoji_names import SKIN_TONES

_IRREGULAR_IDS = {
    "👍": "like", "👎": "no", "👌": "ok", "👏": "clappinghands", "🙌": "handsinair", "🙏": "praying", "💪": "muscle",
    "🤝": "handshake", "🤞": "crossedfingers", "✌": "victory", "🤷": "shrug", "🫡": "salute", "❤": "heart",
    "💔": "brokenheart", "😆": "laugh", "😂": "cwl", "🤣": "rofl", "😄": "grinningfacewithsmilingeyes", "🙂": "smile",
    "😊": "smileeyes", "😉": "wink", "😍": "hearteyes", "🤩": "stareyes", "😎": "cool", "🥳": "party", "🤔": "think",
    "😐": "speechless", "😕": "confused", "😮": "surprised", "😱": "screamingfear", "🙁": "sad", "😢": "cry",
    "😭": "loudlycrying", "😠": "angry", "😡": "angryface", "😴": "sleepingface", "🤖": "smilerobot", "👻": "ghost",
    "💀": "skull", "💩": "poop", "🔥": "fire", "🚀": "launch", "⭐": "star", "🏆": "trophy", "🎯": "target",
    "🎁": "gift", "🎂": "cake", "☕": "coffee", "🐛": "bug", "🔔": "bell", "💬": "speechbubble", "🛑": "stopsign",
    "👋": "hi", "⌛": "231b_hourglassdone", "🔄": "1f504_refresh", "🔍": "1f50d_magnifiertiltedleft",
    "🔒": "1f512_locked", "🟢": "1f7e2_greencircle", "🟡": "1f7e1_yellowcircle", "🟠": "1f7e0_orangecircle",
}  # fmt: skip
"""Common emoji whose id is not their code point followed by their Unicode name."""
_EMOJI_BY_ID = {id: emoji for emoji, id in _IRREGULAR_IDS.items()} | {"heart": "❤️", "yes": "👍"}
_REACTION_ID = re.compile(r"(?P<base>(?:(?P<code_point>1f[0-9a-f]{3}|[23][0-9a-f]{3})_)?\w+)(?:-tone(?P<tone>[1-5]))?")


def format_reaction_id(emoji: str) -> str | None:
    """Return the id of `emoji`, which may itself be an id, or None if it has none that can be derived."""
    if emoji.isascii():
        return emoji if _REACTION_ID.fullmatch(emoji) else None
    base, suffix = emoji.replace("\ufe0f", ""), ""
    if len(base) == 2 and base[1] in SKIN_TONES:
        base, suffix = base[0], f"-tone{SKIN_TONES.index(base[1]) + 1}"
    if len(base) != 1:
        return None
    if base == "👍" and suffix:  # `like` has no skin tones.
        return f"yes{suffix}"
    name = re.sub(r"\W", "", unicodedata.name(base, "").lower())
    return _IRREGULAR_IDS.get(base, f"{ord(base):04x}_{name}") + suffix


def parse_reaction_id(reaction_id: str) -> str:
    """Return the emoji of `reaction_id`, or the id itself if its emoji is unknown."""
    if (match := _REACTION_ID.fullmatch(reaction_id)) is None:
        return reaction_id
    emoji = chr(int(match["code_point"], 16)) if match["code_point"] else _EMOJI_BY_ID.get(match["base"])
    if emoji is None:
        return reaction_id
    return emoji + (SKIN_TONES[int(match["tone"]) - 1] if match["tone"] else "")
