"""Slack, through the Web API, and the Events API or Socket Mode."""

from .adapter import Slack

__all__ = ["Slack"]
