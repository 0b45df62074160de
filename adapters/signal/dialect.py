"""Signal's text styles and mentions, which are sent as ranges beside the plain text."""

from collections.abc import Mapping
from typing import ClassVar

from ...domain.value import Json
from ..markdown.ranges import RangesDialect, extract_ranges
from .api import USER_ID

MENTION_PLACEHOLDER = "\ufffc"

_STYLES = {"b": "BOLD", "i": "ITALIC", "s": "STRIKETHROUGH", "m": "MONOSPACE", "spoiler": "SPOILER"}


class SignalDialect(RangesDialect):
    """A mention is a tag that is named after the user's id."""

    styles: ClassVar[Mapping[str, tuple[str, str]]] = {**RangesDialect.styles, "spoiler": ("<spoiler>", "</spoiler>")}

    def mention_user(self, inner: str, user_id: str) -> str | None:
        return f"<{user_id}>{MENTION_PLACEHOLDER}</{user_id}>" if USER_ID.fullmatch(user_id) else None


def build_text_params(markup: str) -> Json:
    """Return the `message`, `textStyle` and `mention` parameters of `send`."""
    text, ranges = extract_ranges(markup)
    params: Json = {"message": text}
    for start, length, name in ranges:
        parameter = "textStyle" if name in _STYLES else "mention"
        params.setdefault(parameter, []).append(f"{start}:{length}:{_STYLES.get(name, name)}")
    return params
