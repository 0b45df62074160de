"""Reactions. Feishu has its own set of emoji, of which the common ones are mapped to Unicode."""

import re

from ...domain.receipt import ReceiptPart
from ..call import Call, refused
from ..support.emoji_names import remove_modifiers
from .api import MESSAGE_GONE_CODES, OpenApi

_TYPE_BY_EMOJI = {
    "👍": "THUMBSUP",
    "👎": "ThumbsDown",
    "👌": "OK",
    "👏": "APPLAUSE",
    "🙏": "THANKS",
    "💪": "MUSCLE",
    "👋": "WAVE",
    "🤝": "SHAKE",
    "🙌": "HIGHFIVE",
    "🫡": "SALUTE",
    "👀": "GLANCE",
    "⌨️": "Typing",
    "⏳": "OneSecond",
    "✅": "DONE",
    "✔️": "CheckMark",
    "❌": "CrossMark",
    "💯": "Hundred",
    "📌": "Pin",
    "⏰": "Alarm",
    "🙂": "SMILE",
    "😊": "BLUSH",
    "😄": "LAUGH",
    "😂": "LOL",
    "😉": "WINK",
    "😍": "LOVE",
    "🤔": "THINKING",
    "😮": "WOW",
    "😱": "TERROR",
    "😢": "CRY",
    "😭": "SOB",
    "😡": "ANGRY",
    "😴": "SLEEP",
    "🤦": "FACEPALM",
    "❤️": "HEART",
    "💔": "HEARTBROKEN",
    "🔥": "Fire",
    "🎉": "PARTY",
    "🏆": "Trophy",
    "🎁": "GIFT",
    "🌹": "ROSE",
    "☕": "Coffee",
    "🍺": "BEER",
    "🎂": "CAKE",
    "💣": "BOMB",
    "💩": "POOP",
    "💀": "SKULL",
    "📢": "Loudspeaker",
}
_EMOJI_BY_TYPE = {emoji_type: emoji for emoji, emoji_type in _TYPE_BY_EMOJI.items()}


def format_emoji(emoji_type: str) -> str:
    """Return the Unicode emoji for `emoji_type`, or `:emoji_type:` if there is none."""
    return _EMOJI_BY_TYPE.get(emoji_type, f":{emoji_type}:")


async def add_reaction(api: OpenApi, call: Call, subject: ReceiptPart, emoji: str) -> None:
    fields = {"reaction_type": {"emoji_type": _get_emoji_type(emoji)}}
    await api.request("POST", _build_path(subject), call, json=fields)


async def remove_reaction(api: OpenApi, call: Call, subject: ReceiptPart, emoji: str) -> None:
    """A reaction is deleted by its id, so this searches the message's reactions for the app's own."""
    path, params = _build_path(subject), {"reaction_type": _get_emoji_type(emoji), "page_size": "50"}
    while True:
        page = (await api.request("GET", path, params=params, allowed_codes=MESSAGE_GONE_CODES)).data or {}
        for item in page.get("items") or ():
            if item["operator"]["operator_id"] == api.app_id:
                await api.request("DELETE", f"{path}/{item['reaction_id']}", call, allowed_codes=MESSAGE_GONE_CODES)
                return
        if not page.get("has_more"):
            return
        params["page_token"] = page["page_token"]


def _build_path(subject: ReceiptPart) -> str:
    return f"im/v1/messages/{subject.platform_id}/reactions"


def _get_emoji_type(emoji: str) -> str:
    if name := re.fullmatch(r":?(\w+):?", emoji, re.ASCII):
        return name[1]
    unmodified = remove_modifiers(emoji)
    if emoji_type := _TYPE_BY_EMOJI.get(unmodified) or _TYPE_BY_EMOJI.get(f"{unmodified}\ufe0f"):
        return emoji_type
    raise refused("invalid_payload", f"Feishu has no reaction for {emoji!r}: pass an emoji_type such as ':LGTM:'")
