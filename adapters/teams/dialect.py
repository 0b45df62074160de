"""The Markdown subset of Teams messages."""

import re

from ..markdown import MarkdownDialect

_ESCAPE = re.compile(r"\\.")
# A Bot Framework id, an Entra object id or a principal name. An id that starts with `19:` would notify a channel.
USER_ID = re.compile(r"(?:29|28|8):[\w.:=+-]{1,400}|[0-9a-fA-F-]{36}|[\w.+-]{1,64}@[\w.-]{1,255}", re.ASCII)
MENTION_TAG = re.compile(rf'<at user="({USER_ID.pattern})">(.*?)</at>', re.ASCII)
"""The stored form of a mention. A request has the id in an entity instead."""


class TeamsMarkdown(MarkdownDialect):
    line_break = "  \n"
    headings = False
    crowd = None  # type: ignore[assignment]
    """A mention also requires an entity, so text alone cannot notify anyone."""
    mention = re.compile(r"<at\b", re.IGNORECASE)
    tokens = re.compile(r"<at>[^<>`\n]+</at>")

    def text(self, text: str) -> str:
        # Teams parses HTML in Markdown, where an entity is more reliable than a backslash.
        return _ESCAPE.sub(lambda escaped: "&lt;" if escaped[0] == "\\<" else escaped[0], super().text(text))

    def heading(self, inner: str, level: int) -> str:
        return inner

    def code(self, text: str) -> str:
        return super().code(_neutralize_mention_tags(text))

    def code_block(self, text: str, language: str) -> str:
        return super().code_block(_neutralize_mention_tags(text), language)

    def mention_user(self, inner: str, user_id: str) -> str | None:
        return f'<at user="{user_id}">{" ".join(inner.split())}</at>' if USER_ID.fullmatch(user_id) else None


def _neutralize_mention_tags(code: str) -> str:
    return code.replace('<at user="', '<\u200bat user="')


DIALECT = TeamsMarkdown()
