"""The `/me` action, which IRC and Twitch encode as a CTCP request."""

import re

from .inbound_text import format_action

_ACTION = re.compile("\x01ACTION (.*?)\x01?")


def decode_action(text: str, sender_name: str) -> str:
    """Return the text form of an action by `sender_name`, or `text` itself if it is not an action."""
    return format_action(sender_name, action[1]) if (action := _ACTION.fullmatch(text)) else text
