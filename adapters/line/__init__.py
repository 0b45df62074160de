"""LINE, through the Messaging API."""

from .adapter import Line

__all__ = ["Line"]
