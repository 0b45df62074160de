"""Slack's mrkdwn, and its conversion to the Markdown that the streaming API accepts."""

import re
from collections.abc import Mapping
from typing import ClassVar
from urllib.parse import quote

from ..markdown import MARKDOWN, Dialect
from ..support.emoji_names import SHORT_NAME_START

TEXT_LIMIT_BYTES = 4000
"""Slack accepts longer posts, but cannot edit them."""
SOFT_HYPHEN = "\xad"
"""mrkdwn has no escape character, but parses a marker only at a word boundary. A soft hyphen hides the boundary."""

_MARKERS = tuple("*_~`")
_URL_MENTION_OR_MARKER = re.compile(
    r"(https?://[^\s*~`]+)|&lt;([@#][A-Z0-9]{2,})&gt;|[*~`]|_(?:(?<![^\W_]_)|(?![^\W_]))"
)
_MASS_MENTION = re.compile(
    r"&lt;!(here|channel|everyone|subteam\^[A-Z0-9]+)(?:\|[^&\n]*)?&gt;|(?<![\w/])@(here|channel|everyone)\b"
)
USER_ID = re.compile(r"[UW][A-Z0-9]{1,30}")
_BARE_AMPERSAND = re.compile(r"&(?!(?:amp|lt|gt);)")
_TOKEN = re.compile(
    rf"{SOFT_HYPHEN}(?P<literal>[*_~`]){SOFT_HYPHEN}"
    r"|```\n?(?P<block>.*?)\n?```"
    r"|`(?P<code>[^`\n]+)`"
    r"|<(?P<url>[a-zA-Z][^|>]*)(?:\|(?P<label>[^>]*))?>"
    r"|(?P<quote>^&gt; ?)"
    r"|https?://(?:[^\s*~`!]|!(?![\[<]))+"
    r"|(?P<doubled>[*~])"
    r"|(?P<syntax>[\\\[\]]|^[#+-])",
    re.DOTALL | re.MULTILINE,
)


def unescape(text: str) -> str:
    return text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")


def _escape_marker(match: re.Match[str]) -> str:
    # URLs, user mentions and channel mentions are preserved.
    return match[1] or (f"<{match[2]}>" if match[2] else f"{SOFT_HYPHEN}{match[0]}{SOFT_HYPHEN}")


class Mrkdwn(Dialect):
    escapes: ClassVar[Mapping[str, str]] = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
    styles: ClassVar[Mapping[str, tuple[str, str]]] = {
        "bold": ("*", "*"),
        "italic": ("_", "_"),
        "strike": ("~", "~"),
        "code": ("`", "`"),
    }
    links = True
    nested_quotes = False
    styled_code = False
    crowd = re.compile(r"(?:<|&lt;)(?=!(?:here|channel|everyone|group|subteam))|@(?=(?:here|channel|everyone)\b)", re.I)
    mention = re.compile(
        rf"<[@#](?=[A-Z0-9])|<!(?=[a-z])|(?<![A-Za-z0-9])@(?=here|channel|everyone)|{SHORT_NAME_START}", re.IGNORECASE
    )
    user_mention = re.compile(r"<@[UW][A-Z0-9]+[|>]")
    tokens = re.compile(
        r"<(?:(?:https?://|slack://|mailto:|tel:)[^\s<>|`]+|[@#][A-Z0-9]{2,})\|[^<>`\n]*>|<!date\^\d+\^[^<>`\n]+>"
    )

    def token(self, text: str) -> str:
        return _BARE_AMPERSAND.sub("&amp;", text)

    def mention_user(self, inner: str, user_id: str) -> str | None:
        return f"<@{user_id}>" if USER_ID.fullmatch(user_id) else None

    def prose(self, text: str, starts_line: bool) -> str:
        return _URL_MENTION_OR_MARKER.sub(_escape_marker, self.text(text))

    def style(self, kind: str, inner: str) -> str:
        """A style cannot span lines."""
        return "\n".join([Dialect.style(self, kind, line) for line in inner.split("\n")])

    def code(self, text: str) -> str:
        return self.prose(text, False) if "`" in text else self.style("code", self.text(text))

    def code_block(self, text: str, language: str) -> str:
        return "```\n" + self.text(text).replace("```", SOFT_HYPHEN.join("```") + SOFT_HYPHEN) + "\n```"

    def link(self, inner: str, url: str) -> str:
        target = self.text(re.sub(r"[\s|]", lambda unsafe: quote(unsafe[0]), url))
        label = " ".join(inner.replace("<", "&lt;").replace(">", "&gt;").splitlines())
        return f"<{target}>" if label == target else f"<{target}|{label}>"

    def quote(self, inner: str) -> str:
        return "&gt; " + inner.replace("\n", "\n&gt; ")

    def join(self, pieces: list[str]) -> str:
        """Insert a zero-width space as the word boundary for a style inside a word."""
        for index in range(1, len(pieces)):
            last, first = pieces[index - 1][-1:], pieces[index][:1]
            if (last in _MARKERS and first.isalnum()) or (first in _MARKERS and (last.isalnum() or last in _MARKERS)):
                pieces[index] = "\u200b" + pieces[index]
        return "".join(pieces)

    def enable_mentions(self, markup: str) -> str:
        return _MASS_MENTION.sub(lambda match: f"<!{match[1] or match[2]}>", markup)


MRKDWN = Mrkdwn()


def to_markdown(markup: str) -> str:
    """Convert `Mrkdwn` output, in which every unescaped marker opens or closes a style."""
    return _TOKEN.sub(_translate_token, markup)


def _translate_token(token: re.Match[str]) -> str:
    if literal := token["literal"] or token["syntax"]:
        return "\\" + literal
    if token["block"] is not None:
        return MARKDOWN.code_block(unescape(token["block"]), "")
    if token["code"]:
        return MARKDOWN.code(unescape(token["code"]))
    if token["url"]:
        # A link after "!" is an image. The "!" may have been streamed already, so it cannot be escaped.
        separator = "\u200b" if token.string.endswith("!", 0, token.start()) else ""
        return separator + MARKDOWN.link(to_markdown(token["label"] or token["url"]), unescape(token["url"]))
    return "> " if token["quote"] else token[0] * (2 if token["doubled"] else 1)
