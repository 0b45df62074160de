"""Discord, through its REST API and gateway."""

from .adapter import Discord

__all__ = ["Discord"]
