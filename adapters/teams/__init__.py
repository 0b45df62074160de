"""Microsoft Teams, through the Bot Connector API."""

from .adapter import Teams

__all__ = ["Teams"]
