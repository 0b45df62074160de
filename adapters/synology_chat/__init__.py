"""Synology Chat, as a bot or an incoming webhook."""

from .adapter import SynologyChat

__all__ = ["SynologyChat"]
