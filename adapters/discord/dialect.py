"""Discord's Markdown: three heading levels, one quote level, three-backtick fences and no HTML entities."""

import re
from collections.abc import Mapping
from typing import ClassVar

from ..markdown import MarkdownDialect
from ..support.emoji_names import SHORT_NAME_START
from .payloads import is_snowflake

_SECOND_BACKTICK = re.compile(r"(?<=`)(?=`)")
_BACKTICK_RUN = re.compile(r"`{3,}")


def _separate_backticks(backticks: str) -> str:
    return _SECOND_BACKTICK.sub("\u200b", backticks)


class DiscordMarkdown(MarkdownDialect):
    styles: ClassVar[Mapping[str, tuple[str, str]]] = {**MarkdownDialect.styles, "spoiler": ("||", "||")}
    tokens = re.compile(
        r"<(?:t:-?\d+(?::[A-Za-z])?|a?:\w+:\d+|/[-\w]+(?: [-\w]+){0,2}:\d+|(?:@[!&$]?|#)\d+"
        r"|id:(?:customize|browse|guide|linked-roles(?::\d+)?))>"
    )
    user_mention = re.compile(r"<@!?\d+>")
    nested_quotes = False
    crowd = re.compile(r"@(?=everyone|here|&\d)")
    mention = re.compile(rf"<[@#](?=[!&]?\d)|@(?=everyone|here)|{SHORT_NAME_START}")
    mentions_in_urls = True

    def code(self, text: str) -> str:
        return super().code(_separate_backticks(text))

    def code_block(self, text: str, language: str) -> str:
        # Three backticks end a block at any column, even inside a longer fence.
        return super().code_block(_BACKTICK_RUN.sub(lambda run: _separate_backticks(run[0]), text), language)

    def link(self, inner: str, url: str) -> str:
        label, separator, target = super().link(inner, url).rpartition("](")
        return label + separator + (target.replace("&amp;", "&") if separator else target)

    def mention_user(self, inner: str, user_id: str) -> str | None:
        return f"<@{user_id}>" if is_snowflake(user_id) else None

    def heading(self, inner: str, level: int) -> str:
        return super().heading(inner, min(level, 3))

    def allows_link(self, url: str) -> bool:
        return url.startswith(("https://", "http://")) and super().allows_link(url)
