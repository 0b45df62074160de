"""Telegram, through the Bot API."""

from .adapter import Telegram

__all__ = ["Telegram"]
