"""QQ's official bot API, for direct chats and groups."""

from .adapter import QQ

__all__ = ["QQ"]
