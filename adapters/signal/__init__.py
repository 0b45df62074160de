"""Signal, through signal-cli's HTTP daemon."""

from .adapter import Signal

__all__ = ["Signal"]
