"""Plain text with mentions. A mention is marked in the text, and becomes a substitution of a `textV2` message."""

import re

from ...domain.value import Json
from ..markdown import Dialect

USER_ID = re.compile(r"U[0-9a-f]{32}")
_MAX_MENTIONS = 20
# The delimiters are Unicode's interlinear annotation characters, which are reserved for such internal use.
_MENTION = re.compile(f"\ufff9({USER_ID.pattern})\ufffa([^\ufffb]*)\ufffb")


class LineDialect(Dialect):
    mention = re.compile(f"\ufff9(?={USER_ID.pattern})")

    def mention_user(self, inner: str, user_id: str) -> str | None:
        return f"\ufff9{user_id}\ufffa{inner}\ufffb" if USER_ID.fullmatch(user_id) else None


def remove_mentions(markup: str) -> str:
    return _MENTION.sub(r"@\2", markup)


def build_text_message(markup: str, *, is_group: bool) -> Json:
    """LINE rejects a mention in a direct chat, and more than 20 in a message. Those are sent as `@name`."""
    if not (is_group and _MENTION.search(markup)):
        return {"type": "text", "text": remove_mentions(markup)}
    substitutions: Json = {}

    def add_substitution(match: re.Match[str]) -> str:
        key = f"user{len(substitutions)}"
        substitutions[key] = {"type": "mention", "mentionee": {"type": "user", "userId": match[1]}}
        return f"{{{key}}}"

    text = _MENTION.sub(add_substitution, markup.replace("{", "{{").replace("}", "}}"), _MAX_MENTIONS)
    return {"type": "textV2", "text": remove_mentions(text), "substitution": substitutions}
