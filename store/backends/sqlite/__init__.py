"""SQLite, the default: one file on one machine."""

from .backend import SQLite

__all__ = ["SQLite"]
