"""Mattermost's Markdown, in which `@name` mentions a user or a group and `~name` a channel."""

import re

from ..markdown import AT_NAME, MarkdownDialect
from ..support.emoji_names import SHORT_NAME_START

ID_PATTERN = "[a-z0-9]{26}"
MENTION_PLACEHOLDER = re.compile(rf"@_user_({ID_PATTERN})")
"""Only a username notifies, so the adapter replaces this with the user's current one when it sends."""


class MattermostMarkdown(MarkdownDialect):
    mention = re.compile(rf"{AT_NAME}|(?<![\w/])~(?=[A-Za-z0-9_-])|{SHORT_NAME_START}")
    # It is matched against Markdown source, so it skips an escaped `@` and one in a URL's path.
    user_mention = re.compile(rf"(?<![\\/]){AT_NAME}")

    def mention_user(self, inner: str, user_id: str) -> str | None:
        return f"@_user_{user_id}" if re.fullmatch(ID_PATTERN, user_id) else None


DIALECT = MattermostMarkdown()
