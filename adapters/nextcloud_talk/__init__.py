"""Nextcloud Talk. It receives through a bot webhook, and sends as the bot or as a user."""

from .adapter import NextcloudTalk

__all__ = ["NextcloudTalk"]
