"""PostgreSQL, for workers on several machines. Imported only when a URL asks for it."""

from .backend import Postgres

__all__ = ["Postgres"]
