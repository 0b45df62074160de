"""Mattermost, through API v4 and its WebSocket."""

from .adapter import Mattermost

__all__ = ["Mattermost"]
