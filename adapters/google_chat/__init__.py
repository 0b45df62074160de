"""Google Chat, as a Chat app with a service account."""

from .adapter import GoogleChat

__all__ = ["GoogleChat"]
