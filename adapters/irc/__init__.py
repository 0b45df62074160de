"""IRC, with IRCv3 message tags and SASL where the server supports them."""

from .adapter import IRC

__all__ = ["IRC"]
