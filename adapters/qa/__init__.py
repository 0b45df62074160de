"""A channel that needs no account, for tests and demonstrations."""

from .adapter import QA
from .options import QAOptions
from .platform import PostedMessage, QAPlatform
from .updates import Update

__all__ = ["QA", "PostedMessage", "QAOptions", "QAPlatform", "Update"]
