"""Google Chat's Markdown."""

import re

from ..markdown import MarkdownDialect

_MENTION_TAG = '<chat-user data-user="{}"></chat-user>'
_USER_NAME = re.compile(r"users/[0-9]+")


class ChatMarkdown(MarkdownDialect):
    line_break = "  \n"
    crowd = re.compile(r'<(?=users/all|chat-user(?! data-user="users/\d+"></chat-user>))', re.IGNORECASE)
    mention = re.compile(r"<(?:users/|chat-user)", re.IGNORECASE)
    user_mention = re.compile(r"<users/[0-9]+>")
    tokens = re.compile(r"<users/(?:all|[0-9]+)>|<https?://[^\s<>|`]+\|[^<>`\n]+>")

    def mention_user(self, inner: str, user_id: str) -> str | None:
        return _MENTION_TAG.format(user_id) if _USER_NAME.fullmatch(user_id) else None

    def token(self, text: str) -> str:
        """Convert Chat's own syntax, which a Markdown message does not support."""
        target, _, label = text[1:-1].partition("|")
        return self.link(self.text(label), target) if label else _MENTION_TAG.format(target)


DIALECT = ChatMarkdown()
