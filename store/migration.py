"""Upgrades a ledger of format 1. Its events keep their content, and are upcast as they are read."""

from sqlalchemy.schema import CreateIndex

from . import hash_chain, schema
from .schema import events, meta, workers
from .sql import SqlSession

_NEW_COLUMNS = (
    meta.c.moved_to,
    meta.c.restore_point,
    meta.c.chain_position,
    meta.c.chain_digest,
    workers.c.hooks,
    events.c.seal,
)


def migrate(session: SqlSession) -> None:
    """Runs in the caller's transaction, so a crash leaves the ledger in format 1."""
    if not schema.needs_migration(session):
        return
    for column in _NEW_COLUMNS:
        column_type = column.type.compile(session.backend.engine.dialect)
        session.run_text(f"ALTER TABLE {column.table.name} ADD COLUMN {column.name} {column_type}")
    session.create_table(schema.redactions)
    session.run_once(CreateIndex(schema.leases_by_epoch))
    hash_chain.seal_existing_events(session)
    session.run_once(meta.update().values(format_version=schema.FORMAT_VERSION))
