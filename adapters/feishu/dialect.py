"""The Markdown dialects of the three `render_as` formats."""

import re

from ..markdown import Dialect, MarkdownDialect

OPEN_ID = re.compile(r"ou_[\w-]+", re.ASCII)
_USER_TAG = rf'<at (?:id={OPEN_ID.pattern}|user_id="{OPEN_ID.pattern}")>'
_ESCAPED_MENTION = re.compile(r"&#60;at id=([\w-]+)>&#60;/at>")


class TextDialect(Dialect):
    crowd = re.compile(rf"(?!{_USER_TAG})<(?=(?i:at)\s)")
    user_mention = re.compile(_USER_TAG)
    tokens = re.compile(rf'<at user_id="{OPEN_ID.pattern}">[^<>`\n]*</at>')
    mention = re.compile(r"<at\b(?:\s+\w+=)?", re.IGNORECASE)

    def mention_user(self, inner: str, user_id: str) -> str | None:
        return f'<at user_id="{user_id}"></at>' if OPEN_ID.fullmatch(user_id) else None


class RawDialect(TextDialect):
    parses_markdown = False


class CardDialect(MarkdownDialect):
    crowd, mention, user_mention = TextDialect.crowd, TextDialect.mention, TextDialect.user_mention
    tokens = re.compile(rf"<at id={OPEN_ID.pattern}></at>")

    def text(self, text: str) -> str:
        """Escape with HTML entities, as the card documentation specifies. Cards also parse their own tags."""
        return re.sub(r"\\(.)", lambda escaped: f"&#{ord(escaped[1])};", super().text(text))

    def mention_user(self, inner: str, user_id: str) -> str | None:
        return f"<at id={user_id}></at>" if OPEN_ID.fullmatch(user_id) else None

    def enable_mentions(self, markup: str) -> str:
        return _ESCAPED_MENTION.sub(r"<at id=\1></at>", markup)
