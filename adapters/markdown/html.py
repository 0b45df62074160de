"""Dialects that produce HTML."""

import re
from collections.abc import Mapping
from typing import ClassVar

from .dialect import AT_NAME, Dialect


class HtmlDialect(Dialect):
    escapes: ClassVar[Mapping[str, str]] = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
    styles: ClassVar[Mapping[str, tuple[str, str]]] = {
        "bold": ("<strong>", "</strong>"),
        "italic": ("<em>", "</em>"),
        "strike": ("<del>", "</del>"),
        "code": ("<code>", "</code>"),
    }
    line_break = "<br>"
    links = True
    headings = True
    block_tags = True

    def code_block(self, text: str, language: str) -> str:
        attribute = f' class="language-{language}"' if language else ""
        return f"<pre><code{attribute}>{self.text(text)}</code></pre>"

    def link(self, inner: str, url: str) -> str:
        target = self.text(url).replace('"', "&quot;")
        return f'<a href="{target}">{inner}</a>'

    def heading(self, inner: str, level: int) -> str:
        return f"<h{level}>{inner}</h{level}>"

    def quote(self, inner: str) -> str:
        return f"<blockquote>{inner}</blockquote>"

    def list_block(self, inner: str, start: int | None) -> str:
        if start is None:
            return f"<ul>{inner}</ul>"
        return f"<ol>{inner}</ol>" if start == 1 else f'<ol start="{start}">{inner}</ol>'

    def item(self, inner: str) -> str:
        return f"<li>{inner}</li>"


_TELEGRAM_LINK = re.compile(r"tg://\w[!-~]*", re.IGNORECASE)
_TELEGRAM_MENTION = re.compile(r"[tT](?<!\w.)(?i:g:(?://)?user\b)")
_TELEGRAM_SCHEME_END = re.compile(r":(?<=[tT][gG]:)")
_AT_NAME = re.compile(AT_NAME)


class TelegramHtml(HtmlDialect):
    """The Bot API's `HTML` parse mode."""

    styles: ClassVar[Mapping[str, tuple[str, str]]] = {
        "bold": ("<b>", "</b>"),
        "italic": ("<i>", "</i>"),
        "strike": ("<s>", "</s>"),
        "spoiler": ("<tg-spoiler>", "</tg-spoiler>"),
        "code": ("<code>", "</code>"),
    }
    line_break = "\n"
    headings = False
    block_tags = False
    nested_quotes = False
    styled_code = False
    always_marks_code = True
    counts_markup = False
    max_bytes = 32768
    max_entities = 100
    mention = re.compile(f"{AT_NAME}|{_TELEGRAM_MENTION.pattern}")
    user_mention = re.compile(r"\]\(tg://user\?id=", re.IGNORECASE)

    def mention_user(self, inner: str, user_id: str) -> str | None:
        return self.link(inner, f"tg://user?id={user_id}") if user_id.isascii() and user_id.isdigit() else None

    def code_block(self, text: str, language: str) -> str:
        return super().code_block(text, language) if language else f"<pre>{self.text(text)}</pre>"

    def allows_link(self, url: str) -> bool:
        if url.startswith(("h", "H")):
            return super().allows_link(url)
        return _TELEGRAM_LINK.fullmatch(url) is not None

    def select_mention_pattern(self, text: str) -> re.Pattern[str] | None:
        # A search for `mention` is slow, because it tries to match at each `t`.
        if _TELEGRAM_SCHEME_END.search(text):
            return self.mention
        return _AT_NAME if "@" in text else None

    def is_mention_link(self, url: str) -> bool:
        return _TELEGRAM_MENTION.match(url) is not None


HTML = HtmlDialect()
TELEGRAM_HTML = TelegramHtml()
