"""The ledger's primary tables and its format version. Projections declare their own tables."""

from typing import cast

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    ScalarSelect,
    Table,
    Text,
    func,
    literal_column,
    select,
)

from ..domain.errors import IncompatibleStore, StoreUnavailable
from .sql import CompiledStatement, Position, SqlSession

FORMAT_VERSION = 2

_metadata = MetaData()

meta = Table(
    "sendledger_meta",
    _metadata,
    Column("format_version", Integer, nullable=False),
    Column("projections_version", Integer, nullable=False),
    # The name of the database that `copy` moved this ledger to. A ledger that has one accepts no writes.
    Column("moved_to", Text),
    # A `RestorePoint` as JSON, in a backup and in a ledger that was restored from one.
    Column("restore_point", Text),
    # The end of the hash chain: the last position that was appended, and the digest of the log up to it.
    Column("chain_position", BigInteger),
    Column("chain_digest", LargeBinary),
)

# One row for each segment, with the position and version of its last event. Read it through `segments`.
events = Table(
    "sendledger_events",
    _metadata,
    Column("position", Position, primary_key=True, autoincrement=False),
    Column("stream", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("topic", Text, nullable=False),
    Column("state", Text, nullable=False),
    # The commit id, by which a writer can tell whether an uncertain commit took effect.
    Column("token", BigInteger, nullable=False),
    # The segment's salt, then its digest. See `hash_chain`.
    Column("seal", LargeBinary),
    Index("sendledger_events_stream", "stream", "version", unique=True),
)

# For each erased segment: its position, stream and version, and its digest without the salt.
redactions = Table(
    "sendledger_redactions",
    _metadata,
    Column("position", Position, primary_key=True, autoincrement=False),
    Column("stream", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("digest", LargeBinary, nullable=False),
)

blobs = Table(
    "sendledger_blobs", _metadata, Column("digest", Text, primary_key=True), Column("data", LargeBinary, nullable=False)
)

workers = Table(
    "sendledger_workers",
    _metadata,
    Column("id", Text, primary_key=True),
    Column("expires_at", Double, nullable=False),
    # The names of the services that it offers, one on each line.
    Column("duties", Text, nullable=False),
    # The names of its hooks, separated by spaces.
    Column("hooks", Text),
)

leases = Table(
    "sendledger_leases",
    _metadata,
    Column("name", Text, primary_key=True),
    Column("worker", Text),
    Column("epoch", BigInteger, nullable=False),
    # JSON state that an owner saves for the next one.
    Column("handover", Text),
)
leases_by_epoch = Index("sendledger_leases_epoch", leases.c.epoch)

staged = Table(
    "sendledger_staged",
    _metadata,
    Column("number", Position, primary_key=True),
    Column("stream", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("contents", LargeBinary),
    Index("sendledger_staged_stream", "stream"),
)

head_position = select(func.coalesce(func.max(events.c.position), 0)).scalar_subquery()
has_staged_rows = select(staged.c.number).exists()

_VERSIONS = CompiledStatement(select(meta.c.format_version, meta.c.projections_version))
_MOVED_TO = CompiledStatement(select(meta.c.moved_to))


def select_first_position(stream: ColumnElement[str]) -> ScalarSelect[int]:
    """Return the subquery for the position of the first event of `stream`, which must not be erased."""
    rows = select(events.c.position - events.c.version + 1).where(events.c.stream == stream)
    return rows.order_by(events.c.version).limit(literal_column("1")).scalar_subquery()


def check_versions(session: SqlSession, supported: int) -> int | None:
    """Return the stored projections version, or None without a ledger. Raises `IncompatibleStore` if it is newer."""
    if meta.name not in session.backend.list_tables(session):
        return None
    if len(versions := session.run(_VERSIONS)) != 1:
        raise StoreUnavailable(f"{session.backend.name} is damaged: {meta.name} has {len(versions)} rows, expected 1")
    [(format_version, projections_version)] = versions
    if not (isinstance(format_version, int) and isinstance(projections_version, int)):
        raise StoreUnavailable(f"{session.backend.name} is damaged: {meta.name} has the versions {versions[0]!r}")
    reject_newer(session, format_version, projections_version, supported)
    return int(projections_version)


def reject_newer(session: SqlSession, format_version: int, projections_version: int, supported: int | None) -> None:
    """`supported` is this release's projections version, or None for a write that updates no projection."""
    supported = projections_version if supported is None else supported
    if format_version > FORMAT_VERSION or projections_version > supported:
        raise IncompatibleStore(
            f"{session.backend.name} was written by a newer sendledger (format {format_version}."
            f"{projections_version}; this one reads up to {FORMAT_VERSION}.{supported}): upgrade sendledger"
        )


def get_moved_to(session: SqlSession) -> str | None:
    """Return the name of the database that this ledger was moved to, if any."""
    return cast(str | None, session.run(_MOVED_TO)[0][0])


def reject_moved(session: SqlSession, moved_to: str | None) -> None:
    if moved_to is not None:
        raise IncompatibleStore(
            f"{session.backend.name} was copied to {moved_to} and is read-only, since both would send the same "
            "messages: use the new database"
        )


def check_writable(session: SqlSession) -> None:
    reject_moved(session, get_moved_to(session))


def needs_migration(session: SqlSession) -> bool:
    return bool(session.run(_VERSIONS)[0][0] < FORMAT_VERSION)


def create_tables(session: SqlSession, projections_version: int) -> None:
    for table in _metadata.sorted_tables:
        session.create_table(table)
    session.run_once(meta.insert().values(format_version=FORMAT_VERSION, projections_version=projections_version))
