"""Matrix, through the client-server API."""

from .adapter import Matrix

__all__ = ["Matrix"]
