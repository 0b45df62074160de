"""IRC formatting codes."""

import re
from collections.abc import Mapping
from typing import ClassVar

from ..markdown import Dialect
from .lines import ACCOUNT_PREFIX, NICK


class IrcDialect(Dialect):
    styles: ClassVar[Mapping[str, tuple[str, str]]] = {"bold": ("\x02", "\x02"), "italic": ("\x1d", "\x1d")}
    max_lines = 1

    def mention_user(self, inner: str, user_id: str) -> str | None:
        """Return the nick, which clients highlight. An account's current nick is its sender's name."""
        nick = inner if user_id.startswith(ACCOUNT_PREFIX) else user_id
        return nick if NICK.fullmatch(nick) else None

    def text(self, text: str) -> str:
        """Replace control characters, because they are formatting codes and cannot be escaped."""
        return re.sub(r"[\x00-\x08\x0b-\x1f]", " ", text)
