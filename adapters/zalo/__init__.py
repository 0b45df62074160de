"""Zalo, through its Bot API."""

from .adapter import Zalo

__all__ = ["Zalo"]
