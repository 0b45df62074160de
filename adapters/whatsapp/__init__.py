"""WhatsApp, through the Cloud API."""

from .adapter import WhatsApp

__all__ = ["WhatsApp"]
