"""The record that marks a ledger as a backup, or as restored from one."""

from msgspec import json
from sqlalchemy import select, update

from ..domain.outbound.events import Restored
from ..domain.public_positions import Epoch, PositionMap
from ..domain.value import Value
from .recorder import get_head_position
from .schema import meta
from .sql import CompiledStatement, SqlSession

_READ = CompiledStatement(select(meta.c.restore_point))


class RestorePoint(Value, frozen=True):
    backup_at: float
    """The ledger has no record of what happened after this time."""
    position: int
    """The log's head in the backup. Messages with a later first event were accepted after the restore."""
    event: Restored | None = None
    """Appended to each unfinished message. None until the backup is put into service."""
    is_complete: bool = False
    """Every unfinished message has `event`."""
    shared_position: int = 0
    """The last position that has the same event in the original ledger. Staged rows are appended after it."""
    epochs: tuple[Epoch, ...] = ()
    """One for each restore, oldest first. This restore's is added with `event`."""


def read_restore_point(session: SqlSession) -> RestorePoint | None:
    [(payload,)] = session.run(_READ)
    return None if payload is None else json.decode(payload, type=RestorePoint)


def read_position_map(session: SqlSession) -> PositionMap:
    # In this order, a concurrent restore cannot put `head` in an epoch that is not read.
    head, point = get_head_position(session), read_restore_point(session)
    if point is None:
        return PositionMap(head)
    # The epoch's offset is not known until the restored ledger is put into service.
    return PositionMap(min(head, point.shared_position) if point.event is None else head, point.epochs)


def write_restore_point(session: SqlSession, point: RestorePoint | None) -> None:
    session.run_once(update(meta).values(restore_point=point and json.encode(point).decode()))


def begin_restore_point(session: SqlSession, backup_at: float, position: int, shared_position: int) -> None:
    """Record a new restore point. An earlier one that is not complete is merged into it."""
    if (previous := read_restore_point(session)) is not None and not previous.is_complete:
        backup_at = min(backup_at, previous.backup_at)
        if previous.event is None:
            shared_position = min(shared_position, previous.shared_position)
    epochs = () if previous is None else previous.epochs
    write_restore_point(session, RestorePoint(backup_at, position, shared_position=shared_position, epochs=epochs))
