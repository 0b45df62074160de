"""`Messages`, and the configuration and contexts around it."""

from .client import Messages

__all__ = ["Messages"]
