"""The HTML subset of `formatted_body`."""

import html
import re
from collections.abc import Mapping
from typing import ClassVar
from urllib.parse import quote, unquote

from ..markdown import HtmlDialect
from .targets import USER_ID

_LINE_END = re.compile(r"<br>|</(?:li|pre|blockquote|h\d)>|<(?:ul|ol|pre|blockquote|h\d)\b[^>]*>")
_TAG = re.compile(r"<[^>]*>")
_LINK = re.compile(r'<a\s[^<>]{0,200}?href="([^"<>]*)"[^<>]{0,200}>([^<]*)')
_SPOILER = re.compile(r"<span data-mx-spoiler>.*?</span>", re.DOTALL)
_PERMALINK_PREFIX = "https://matrix.to/#/"


class MatrixHtml(HtmlDialect):
    # A control character is six bytes in JSON, so it must count as six towards the limit.
    escapes: ClassVar[Mapping[str, str]] = {
        **HtmlDialect.escapes,
        **{chr(code): f"&#{code:03};" for code in range(32) if chr(code) not in "\t\n\r"},
    }
    mention = re.compile(r"(?<![A-Za-z0-9])@(?=room)|@(?=[!-9;-~]{1,255}:[\w-])")
    user_mention = re.compile(rf"\]\({re.escape(_PERMALINK_PREFIX)}(?:@|%40)")
    mentions_in_urls = True
    styles: ClassVar[Mapping[str, tuple[str, str]]] = {
        **HtmlDialect.styles,
        "spoiler": ("<span data-mx-spoiler>", "</span>"),
    }

    def mention_user(self, inner: str, user_id: str) -> str | None:
        return self.link(inner, _PERMALINK_PREFIX + quote(user_id, safe="@:")) if USER_ID.fullmatch(user_id) else None

    def is_mention_link(self, url: str) -> bool:
        return parse_user_link(url) is not None


def parse_user_link(url: str) -> str | None:
    """Return the user id in a permalink to a user, or None for any other `url`."""
    user_id = unquote(url.removeprefix(_PERMALINK_PREFIX).partition("?")[0])
    return user_id if url.startswith(_PERMALINK_PREFIX) and USER_ID.fullmatch(user_id) else None


def list_labelled_urls(markup: str) -> list[str]:
    """Return the URL of each link in `markup` whose label is not that URL."""
    return [html.unescape(url) for url, label in _LINK.findall(markup) if url != label]


def list_mentioned_users(markup: str) -> list[str]:
    """Return the users to whom `markup` has a labelled link, which clients display as a mention."""
    return [user_id for url in list_labelled_urls(markup) if (user_id := parse_user_link(url))]


def hide_spoilers(markup: str) -> str | None:
    """Return the plain text of `markup` without its spoilers, or None if it has none."""
    redacted, spoiler_count = _SPOILER.subn("[Spoiler]", markup)
    return strip_html(redacted) if spoiler_count else None


def strip_html(markup: str) -> str:
    """Return the plain text of `markup`. The ledger stores only the markup of a preview."""
    if "<" not in markup and "&" not in markup:
        return markup
    return html.unescape(_TAG.sub("", _LINE_END.sub("\n", markup))).strip()
