"""Checks that a database holds a ledger, for operations that must not create one."""

from ..domain.errors import InvalidConfig
from .database import Database
from .schema import meta


def ledger_exists(database: Database) -> bool:
    """Blocks, and creates no file, schema or table."""
    return database.backend.exists() and meta.name in database.read(database.backend.list_tables)


def require_ledger(database: Database) -> None:
    if not ledger_exists(database):
        raise InvalidConfig(
            f"the database {database.backend.name} holds no ledger: check the `database` URL. "
            "The first `send` or `run` creates a ledger"
        )
