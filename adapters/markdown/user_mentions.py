"""The portable mention of one user, which is a Markdown link with the scheme `mention:`."""

import re
from urllib.parse import quote, unquote

from ...domain.content import Body
from ...domain.errors import InvalidMessage
from ...domain.message import Sender
from ...domain.strings import normalize_strings
from .dialect import Dialect
from .preprocessor import escape

_SCHEME = "mention:"
_LABEL = r"(?<!\\)\[((?:\\.|[^\\\[\]])*+)\]"
_LINK = re.compile(rf"{_LABEL}\([^\s()]*+\)")
MENTION_LINK = re.compile(rf"{_LABEL}\(({_SCHEME}[\w%.~-]+)\)")
"""Matches the result of `mention`. The groups are the escaped name and the URL."""


def mention(user: Sender | str | int, name: str | None = None) -> str:
    """Return Markdown that notifies `user`, a `Sender` or a sender's id. It does not need `mentions=True`.

    `name` is literal text, and defaults to the sender's name, username or id. A channel without mentions shows `@name`
    and notifies nobody. Raise `InvalidMessage` if `user` is empty or has another type.
    """
    if isinstance(user, Sender):
        return mention(user.id, name or user.name or user.username)
    if isinstance(user, bool) or not isinstance(user, str | int) or not (user_id := str(normalize_strings(user))):
        raise InvalidMessage(f"user must be a Sender or a non-empty user id, not {user!r}")
    label = " ".join(str(normalize_strings(name or "")).split()) or user_id
    return f"[{escape(label)}]({_SCHEME}{quote(user_id, safe='', errors='replace')})"


def has_user_mention(body: Body, dialect: Dialect) -> bool:
    """Return whether `body` may notify a user in `dialect`, by a `mention` or by the platform's own syntax."""
    if body.plain:
        return False
    if dialect.user_mention and dialect.user_mention.search(body.text):
        return True
    return "](mention:" in body.text and any(_is_supported(link, dialect) for link in MENTION_LINK.finditer(body.text))


def disable_user_mentions(text: str, dialect: Dialect) -> str:
    """Return the Markdown `text` without the mentions that `has_user_mention` finds.

    A `mention` becomes the literal `@name`, a platform's link its label, and other syntax gets a zero-width space.
    """
    text = MENTION_LINK.sub(lambda link: f"\\@{link[1]}" if _is_supported(link, dialect) else link[0], text)
    if (pattern := dialect.user_mention) is None or not pattern.search(text):
        return text
    text = _LINK.sub(lambda link: link[1] if pattern.match(link.string, link.end(1)) else link[0], text)
    return pattern.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)


def _is_supported(link: re.Match[str], dialect: Dialect) -> bool:
    return dialect.mention_user(link[1].replace("\\", ""), parse_mention_url(link[2]) or "") is not None


def parse_mention_url(url: str) -> str | None:
    """Return the user id in a link's `url`, or None if the link is not a mention."""
    return unquote(url.removeprefix(_SCHEME)) if url.startswith(_SCHEME) else None
