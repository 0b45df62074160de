"""Zalo Web's styles and mentions, which are ranges beside a plain text."""

import re

from ...domain.value import Json
from ..markdown.ranges import RangesDialect, extract_ranges
from ..markdown.size_limit import measure_length

USER_ID = re.compile(r"[0-9]{1,24}")
_MENTION = re.compile(r"<at ([0-9]+)>(.*?)</at>", re.DOTALL)


class ZaloDialect(RangesDialect):
    def mention_user(self, inner: str, user_id: str) -> str | None:
        return f"<at {user_id}>@{inner}</at>" if USER_ID.fullmatch(user_id) else None


def build_text_params(markup: str) -> Json:
    """Return the `text` of `markup`, and its `styles` and `mentions` if it has any."""
    text, ranges = extract_ranges(_strip_mention_tags(markup))
    styles = [{"start": start, "len": length, "st": style} for start, length, style in ranges if style != "m"]
    mentions = [
        {"uid": match[1], "pos": _measure_text(markup[: match.start()]), "len": _measure_text(match[2])}
        for match in _MENTION.finditer(markup)
    ]
    return {"text": text} | {name: value for name, value in (("styles", styles), ("mentions", mentions)) if value}


def _strip_mention_tags(markup: str) -> str:
    return _MENTION.sub(r"\2", markup)


def _measure_text(markup: str) -> int:
    return measure_length(extract_ranges(_strip_mention_tags(markup))[0], "utf16")
