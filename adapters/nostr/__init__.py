"""Nostr's encrypted direct messages (NIP-17)."""

from .adapter import Nostr

__all__ = ["Nostr"]
