"""Twitch chat: Helix to send, and an EventSub websocket to receive."""

from .adapter import Twitch

__all__ = ["Twitch"]
