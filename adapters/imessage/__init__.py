"""iMessage, through `imsg rpc` on a Mac."""

from .adapter import IMessage

__all__ = ["IMessage"]
